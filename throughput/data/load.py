"""Loads whatever a `[data]` section names: a file, the bundled flights, or a synthetic matrix."""

import io
import math
import re
from collections.abc import Callable, Iterable, Iterator, Sequence
from functools import partial
from itertools import chain
from pathlib import Path
from typing import Any, Literal, TypeVar

import numpy as np
import pandas as pd
from msgspec import to_builtins
from msgspec.structs import replace
from scipy import sparse

from throughput.data.columns import RawTable, Values, folded
from throughput.data.dataset import require_memory
from throughput.data.delimited import read_delimited
from throughput.data.table import LARGEST, KeyedFrame, Table, read_frame, read_table
from throughput.data.text import read_text
from throughput.errors import InputError, located
from throughput.records.experiment import DataSpec, Synthetic, Task

T = TypeVar("T")

_SOURCES = ("builtin", "path", "synthetic")
_ANY_KEYS = {"task", "categorical", "positive"}
_TABLE_KEYS = _ANY_KEYS | {"target", "drop", "text", "keep", "weight"}
_CELL_KEYS = _TABLE_KEYS | {"path", "missing", "thousands", "date_format"}
# What each source takes.
_KEYS = {
    "builtin": _TABLE_KEYS | {"builtin"},
    "synthetic": _ANY_KEYS | {"synthetic"},
    "libsvm": _ANY_KEYS | {"path", "format", "target", "skip_rows", "encoding"},
    "Parquet": _CELL_KEYS | {"format", "decimal"},
    "workbook": _CELL_KEYS | {"sheet", "header", "skip_rows"},
    "delimited": _CELL_KEYS | {"format", "decimal", "header", "skip_rows", "separator", "encoding"},
}
_WORKBOOK_SUFFIXES = (".ods", ".xls", ".xlsb", ".xlsm", ".xlsx")

_SYNTHETIC_CLASSES = {"binary": 2, "multiclass": 5, "regression": None}

MAX_FEATURES = 50_000_000


def load_table(
    spec: DataSpec,
    folder: Path,
    available_bytes: int,
    split_by: str | int | None = None,
    by: Sequence[str | int] = (),
) -> Table:
    """Read the data, with paths relative to `folder`. With no source named, it is the flights."""
    return _load(spec, folder, available_bytes, by, partial(read_table, split_by=split_by, by=by))


def load_frame(
    spec: DataSpec, folder: Path, available_bytes: int, by: Sequence[str | int]
) -> KeyedFrame:
    keyed = _load(spec, folder, available_bytes, by, partial(read_frame, by=by))
    assert isinstance(keyed, KeyedFrame)
    return keyed


def _load(
    spec: DataSpec,
    folder: Path,
    available_bytes: int,
    by: Sequence[str | int],
    read: Callable[[RawTable], T],
) -> T | Table:
    """Data with named columns goes through `read`, and a matrix becomes a table."""
    source, *others = [key for key in _SOURCES if getattr(spec, key) is not None] or ["builtin"]
    if others:
        raise InputError(f"data: {source} and {others[0]} are both set; keep one of them")
    if spec.path is None:
        _check_keys(spec, source)
        with located(f"data.{source}"):
            if spec.synthetic:
                _refuse_keys(by)
                return _synthetic(spec.synthetic, spec.task or "binary", available_bytes)
            return read(_flights(spec))
    with located(spec.path):
        path = folder / Path(spec.path).expanduser()
        known = {folded(str(name)) for name in (spec.target, *by)}
        _check_keys(spec, kind := format_of(path, spec))
        if kind == "libsvm":
            _refuse_keys(by)
            return read_libsvm(read_text(path, spec, available_bytes))
        batches = read_batches(path, spec, lambda name: folded(name) in known, available_bytes)
        return read(joined(batches))


def _refuse_keys(by: Sequence[str | int]) -> None:
    if by:
        raise InputError("sweep.by: this data has no named columns to group by")


def format_of(path: Path, spec: DataSpec) -> Literal["Parquet", "workbook", "libsvm", "delimited"]:
    try:
        if path.stat() and path.is_dir():
            return "Parquet"
        if not path.is_file():
            raise ValueError("this is not a regular file")
        with path.open("rb") as file:
            magic = file.read(4)
    except (OSError, ValueError) as error:
        reason = getattr(error, "strerror", None) or error
        raise InputError(f"{reason} (looked for {path.absolute()})") from None
    if spec.format is None and path.suffix.lower() in _WORKBOOK_SUFFIXES:
        return "workbook"
    if spec.format == "parquet" or (spec.format is None and magic == b"PAR1"):
        return "Parquet"
    if spec.format is None and looks_like_libsvm(next(read_text(path, spec, math.inf), "")):
        return "libsvm"
    return "libsvm" if spec.format == "libsvm" else "delimited"


def read_batches(
    path: Path,
    spec: DataSpec,
    is_known_name: Callable[[str], bool],
    available_bytes: float = math.inf,
    keep_empty: bool = False,
) -> Iterator[Any]:
    """Yield a file's rows as `RawTable`s or, for libsvm, as sparse matrices."""
    if (kind := format_of(path, spec)) == "Parquet":
        from throughput.data.parquet import read_parquet

        return read_parquet(path, spec, available_bytes)
    if kind == "workbook":
        from throughput.data.workbook import read_sheet

        as_csv = replace(spec, separator=",", decimal=".")
        pieces = read_sheet(path, spec, available_bytes)
        return read_delimited(pieces, as_csv, is_known_name, keep_empty)
    pieces = read_text(path, spec, available_bytes)
    if kind == "libsvm":
        return (matrix for matrix, _ in libsvm_batches(pieces))
    return read_delimited(pieces, spec, is_known_name, keep_empty)


def joined(batches: Iterable[RawTable]) -> RawTable:
    tables = list(batches)
    columns = [
        list(chain(*parts)) if isinstance(parts[0], list) else pd.concat(parts, ignore_index=True)
        for parts in zip(*(table.columns for table in tables), strict=True)
    ]
    empty_rows = sum(table.empty_rows for table in tables)
    return tables[0]._replace(columns=columns, empty_rows=empty_rows)


def joined_up_to(rows: int, batches: Iterable[RawTable]) -> Iterator[RawTable]:
    """Join batches until each has at least so many rows."""
    tables: list[RawTable] = []
    held_rows = 0
    for table in batches:
        tables.append(table)
        held_rows += table.rows
        if held_rows >= rows:
            yield joined(tables)
            tables = []
            held_rows = 0
    if tables:
        yield joined(tables)


def _check_keys(spec: DataSpec, source: str) -> None:
    if stray := sorted(set(to_builtins(spec)) - _KEYS[source]):
        raise InputError(f"data.{stray[0]}: this does not apply to {source} data; remove it")


def _flights(spec: DataSpec) -> RawTable:
    path = Path(__file__).with_name("flights.csv.xz")
    frame = pd.read_csv(path, dtype="category", keep_default_na=False)
    return RawTable.of_frame(frame, replace(spec, target=spec.target or "delayed"))


def _synthetic(shape: Synthetic, task: Task, available_bytes: int) -> Table:
    """Draw normal features, and a noisy target of the first few that trees and lines can learn."""
    needed_bytes = 8 * shape.rows * (shape.features + 4)  # The matrix, and its shuffled copy.
    require_memory("the matrix", needed_bytes, available_bytes, "use fewer rows or features")
    random = np.random.default_rng(0)
    X = random.standard_normal((shape.rows, shape.features), dtype=np.float32)
    # Column by column, because a matrix product's rounding would depend on the BLAS kernel.
    y = X[:, 0] * X[:, -1] + random.standard_normal(shape.rows, dtype=np.float32)
    for column, weight in enumerate(
        random.standard_normal(min(shape.features, 10), dtype=np.float32)
    ):
        y += weight * X[:, column]
    if classes := _SYNTHETIC_CLASSES[task]:
        y = np.digitize(y, np.quantile(y, np.arange(1, classes) / classes))
    return Table([], Values("", "number", y.astype(float)), matrix=X)


def looks_like_libsvm(text: str) -> bool:
    lines = [line.split("#")[0].strip() for line in text.split("\n", 20)[:20]]
    pattern = r"[-+\d.eE]+(\s+(\d+|qid):[^\s,;:]+)*"
    return any(":" in line for line in lines) and all(
        re.fullmatch(pattern, line) for line in lines if line
    )


def libsvm_batches(pieces: Iterable[str]) -> Iterator[tuple[Any, np.ndarray]]:
    """Yield matrices with their labels. A pair's index is its column, so column 0 may be empty."""
    from sklearn.datasets import load_svmlight_file

    for piece in pieces:
        try:
            X, y, queries = load_svmlight_file(
                io.BytesIO(piece.encode()), zero_based=True, query_id=True
            )
        except (ValueError, OverflowError) as error:
            raise InputError(
                f"this is not valid libsvm ({error}); each line needs one label, then index:value "
                "pairs in rising order"
            ) from None
        if len(queries):
            raise InputError("qid: marks data for ranking, which is not supported; remove it")
        if X.shape[1] > MAX_FEATURES + 1:
            raise InputError(f"{X.shape[1] - 1:,} features, and the limit is {MAX_FEATURES:,}")
        yield X, y


def read_libsvm(pieces: Iterable[str]) -> Table:
    matrices, labels = zip(*libsvm_batches(pieces), strict=True)
    for matrix in matrices:
        matrix.resize(matrix.shape[0], max(other.shape[1] for other in matrices))
    X = sparse.vstack(matrices, "csr")
    if X.nnz == 0:
        raise InputError("the file has no index:value pairs; check that it is libsvm")
    if (huge := np.abs(X.data) > LARGEST).any():
        row = np.searchsorted(X.indptr, huge.argmax(), side="right")
        raise InputError(f"data row {row} has a value too large for a model; remove it")
    first_index = min(1, int(X.indices.min()))
    # SciPy makes the indices 32-bit where they fit, as most estimators need.
    X = sparse.csr_matrix((X.data, X.indices - first_index, X.indptr))
    target = Values("", "number", np.concatenate(labels))
    return Table([], target, matrix=X, first_index=first_index).labelled()
