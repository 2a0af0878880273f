"""Loads whatever a `[data]` section names: a file, the bundled flights, or a synthetic matrix.

`spec` is that section of the user's TOML file. A `RawTable` has columns whose types are yet to be
decided, and a `Table` has typed ones, sorted into the features and the target.
"""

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
# The keys of `[data]` that apply to each kind of source.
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
_MAX_INFORMATIVE_FEATURES = 10
_LIBSVM_LINE = r"[-+\d.eE]+(\s+(\d+|qid):[^\s,;:]+)*"
_SNIFFED_LINES = 20

MAX_FEATURES = 50_000_000


def load_table(
    spec: DataSpec,
    folder: Path,
    available_bytes: int,
    split_by: str | int | None = None,
    by: Sequence[str | int] = (),
) -> Table:
    """Read the data that `spec` names as a typed table. With no source named, it is the flights.

    Paths are relative to `folder`, and data too large for `available_bytes` is refused. `split_by`
    names the column that a sweep's folds follow, and `by` those that divide the rows into groups.
    """
    return _load(spec, folder, available_bytes, by, partial(read_table, split_by=split_by, by=by))


def load_frame(
    spec: DataSpec, folder: Path, available_bytes: int, by: Sequence[str | int]
) -> KeyedFrame:
    """Read the data as a DataFrame, for a function that is called on each group of `by`.

    The arguments are as in `load_table`.
    """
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
    """Load the source that `spec` names, and have `read` type its raw columns.

    Synthetic and libsvm data have no named columns. They become a `Table` without `read`, and can't
    be grouped with `by`.
    """
    sources = [key for key in _SOURCES if getattr(spec, key) is not None]
    if len(sources) > 1:
        raise InputError(f"data: {sources[0]} and {sources[1]} are both set; keep one of them")

    if spec.path is None:
        source = sources[0] if sources else "builtin"
        _check_keys(spec, source)
        with located(f"data.{source}"):
            if spec.synthetic:
                _refuse_grouping(by)
                return _synthetic(spec.synthetic, spec.task or "binary", available_bytes)
            return read(_flights(spec))

    with located(spec.path):
        path = folder / Path(spec.path).expanduser()
        file_format = format_of(path, spec)
        _check_keys(spec, file_format)
        if file_format == "libsvm":
            _refuse_grouping(by)
            return read_libsvm(read_text(path, spec, available_bytes))

        # The header is found by these names, ignoring case and spacing.
        known_names = {folded(str(name)) for name in (spec.target, *by)}
        batches = read_batches(
            path, spec, lambda name: folded(name) in known_names, available_bytes
        )
        return read(joined(batches))


def _refuse_grouping(by: Sequence[str | int]) -> None:
    if by:
        raise InputError("sweep.by: this data has no named columns to group by")


def format_of(path: Path, spec: DataSpec) -> Literal["Parquet", "workbook", "libsvm", "delimited"]:
    """Return a file's format: the one that `spec` names, or else what its name or content shows.

    A folder is taken for a folder of Parquet files.
    """
    try:
        path.stat()  # Unlike the tests below, this raises with the reason.
        if path.is_dir():
            return "Parquet"
        if not path.is_file():
            raise ValueError("this is not a regular file")
        with path.open("rb") as file:
            magic = file.read(4)
    except (OSError, ValueError) as error:
        reason = getattr(error, "strerror", None) or error
        raise InputError(f"{reason} (looked for {path.absolute()})") from None

    if spec.format == "parquet":
        return "Parquet"
    if spec.format is not None:
        return "libsvm" if spec.format == "libsvm" else "delimited"

    if path.suffix.lower() in _WORKBOOK_SUFFIXES:
        return "workbook"
    if magic == b"PAR1":
        return "Parquet"
    first_piece = next(read_text(path, spec, math.inf), "")
    return "libsvm" if looks_like_libsvm(first_piece) else "delimited"


def read_batches(
    path: Path,
    spec: DataSpec,
    is_known_name: Callable[[str], bool],
    available_bytes: float = math.inf,
    keep_empty: bool = False,
) -> Iterator[Any]:
    """Yield a file's rows in batches, as `RawTable`s or, for libsvm, as sparse matrices.

    `is_known_name` recognises an expected column's name, by which the header is found. With
    `keep_empty`, a row of nothing but separators is a row of missing values.
    """
    file_format = format_of(path, spec)
    if file_format == "Parquet":
        from throughput.data.parquet import read_parquet

        return read_parquet(path, spec, available_bytes)
    if file_format == "workbook":
        from throughput.data.workbook import read_sheet

        as_csv = replace(spec, separator=",", decimal=".")
        pieces = read_sheet(path, spec, available_bytes)
        return read_delimited(pieces, as_csv, is_known_name, keep_empty)
    pieces = read_text(path, spec, available_bytes)
    if file_format == "libsvm":
        return (matrix for matrix, _ in libsvm_batches(pieces))
    return read_delimited(pieces, spec, is_known_name, keep_empty)


def joined(batches: Iterable[RawTable]) -> RawTable:
    """Put batches of rows end to end, as one table."""
    tables = list(batches)
    columns = []
    for pieces in zip(*(table.columns for table in tables), strict=True):
        # A text file's column is a list of parts, and any other is a Series.
        if isinstance(pieces[0], list):
            columns.append(list(chain.from_iterable(pieces)))
        else:
            columns.append(pd.concat(pieces, ignore_index=True))
    empty_rows = sum(table.empty_rows for table in tables)
    return tables[0]._replace(columns=columns, empty_rows=empty_rows)


def joined_up_to(rows: int, batches: Iterable[RawTable]) -> Iterator[RawTable]:
    """Join small batches into tables of at least `rows` rows. The last may have fewer.

    Each column costs some time in each table, so a few large tables are quicker to predict.
    """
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
    """Refuse any key of `[data]` that is set but does not apply to this kind of source."""
    # `to_builtins` leaves out the keys that have their default values.
    stray = sorted(set(to_builtins(spec)) - _KEYS[source])
    if stray:
        raise InputError(f"data.{stray[0]}: this does not apply to {source} data; remove it")


def _flights(spec: DataSpec) -> RawTable:
    """Read the bundled sample of flights, whose target is `delayed` unless `spec` names another."""
    path = Path(__file__).with_name("flights.csv.xz")
    # Every cell stays text, to be typed later as any file's would be.
    frame = pd.read_csv(path, dtype="category", keep_default_na=False)
    return RawTable.of_frame(frame, replace(spec, target=spec.target or "delayed"))


def _synthetic(shape: Synthetic, task: Task, available_bytes: int) -> Table:
    """Draw normal features, and a noisy target that trees and linear models can both learn."""
    needed_bytes = 8 * shape.rows * (shape.features + 4)  # The matrix, and its shuffled copy.
    require_memory("the matrix", needed_bytes, available_bytes, "use fewer rows or features")

    random = np.random.default_rng(0)
    X = random.standard_normal((shape.rows, shape.features), dtype=np.float32)
    y = X[:, 0] * X[:, -1] + random.standard_normal(shape.rows, dtype=np.float32)
    informative_features = min(shape.features, _MAX_INFORMATIVE_FEATURES)
    weights = random.standard_normal(informative_features, dtype=np.float32)
    # Column by column, because a matrix product's rounding would depend on the BLAS kernel.
    for column, weight in enumerate(weights):
        y += weight * X[:, column]

    classes = _SYNTHETIC_CLASSES[task]
    if classes:  # They are of equal size.
        y = np.digitize(y, np.quantile(y, np.arange(1, classes) / classes))
    return Table([], Values("", "number", y.astype(float)), matrix=X)


def looks_like_libsvm(text: str) -> bool:
    """Whether a text's first lines are each a label with index:value pairs, as in "1 3:0.5"."""
    first_lines = text.split("\n", _SNIFFED_LINES)[:_SNIFFED_LINES]
    lines = [line.split("#")[0].strip() for line in first_lines]  # "#" begins a comment.
    has_pairs = any(":" in line for line in lines)
    return has_pairs and all(re.fullmatch(_LIBSVM_LINE, line) for line in lines if line)


def libsvm_batches(pieces: Iterable[str]) -> Iterator[tuple[Any, np.ndarray]]:
    """Yield a sparse matrix and its labels for each piece of a libsvm file's text.

    A pair's index is its column, so column 0 is empty if the file counts from 1.
    """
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
    """Read a libsvm file's text as a table with a sparse matrix. Indices may start at 0 or 1."""
    matrices, labels = zip(*libsvm_batches(pieces), strict=True)
    width = max(matrix.shape[1] for matrix in matrices)
    for matrix in matrices:
        matrix.resize(matrix.shape[0], width)
    X = sparse.vstack(matrices, "csr")

    if X.nnz == 0:
        raise InputError("the file has no index:value pairs; check that it is libsvm")
    is_huge = np.abs(X.data) > LARGEST
    if is_huge.any():
        row = np.searchsorted(X.indptr, is_huge.argmax(), side="right")
        raise InputError(f"data row {row} has a value too large for a model; remove it")

    first_index = min(1, int(X.indices.min()))
    # SciPy makes the indices 32-bit where they fit, as most estimators need.
    X = sparse.csr_matrix((X.data, X.indices - first_index, X.indptr))
    target = Values("", "number", np.concatenate(labels))
    # `labelled` drops the rows whose label is NaN.
    return Table([], target, matrix=X, first_index=first_index).labelled()
