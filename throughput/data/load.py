"""Loads whatever a `[data]` section names."""

import math
from collections.abc import Callable, Iterator
from itertools import chain
from pathlib import Path
from typing import Any, Literal

import pandas as pd
from msgspec import to_builtins

from throughput.data import builtin
from throughput.data.columns import RawTable, folded
from throughput.data.delimited import read_delimited
from throughput.data.libsvm import libsvm_batches, looks_like_libsvm, read_libsvm
from throughput.data.plain_text import read_text
from throughput.data.table import Table, read_table
from throughput.errors import InputError, located
from throughput.records.experiment import DataSpec

_SOURCES = ("builtin", "path", "synthetic")
_ANY_KEYS = {"task", "categorical", "positive"}
_TABLE_KEYS = _ANY_KEYS | {"target", "drop", "text", "keep", "weight"}
# What each source takes. Delimited text takes every key.
_KEYS = {
    "builtin": _TABLE_KEYS | {"builtin"},
    "synthetic": _ANY_KEYS | {"synthetic"},
    "libsvm": _ANY_KEYS | {"path", "format", "target", "skip_rows", "encoding"},
    "Parquet": _TABLE_KEYS | {"path", "format", "missing", "decimal", "thousands", "date_format"},
}


def load_table(
    spec: DataSpec, folder: Path, available_bytes: int, split_by: str | int | None = None
) -> Table:
    """Read the data, with paths relative to `folder`. With no source named, it is the flights."""
    source, *others = [key for key in _SOURCES if getattr(spec, key) is not None] or ["builtin"]
    if others:
        raise InputError(f"data: {source} and {others[0]} are both set; keep one of them")
    if spec.path is None:
        _check_keys(spec, source)
        with located(f"data.{source}"):
            if spec.synthetic:
                return builtin.synthetic(spec.synthetic, spec.task or "binary", available_bytes)
            return read_table(builtin.flights(spec), split_by)
    with located(spec.path):
        path, target = folder / Path(spec.path).expanduser(), folded(str(spec.target))
        _check_keys(spec, kind := format_of(path, spec))
        if kind == "libsvm":
            return read_libsvm(read_text(path, spec, available_bytes))
        batches = read_batches(path, spec, lambda name: folded(name) == target, available_bytes)
        return read_table(joined(batches), split_by)


def format_of(path: Path, spec: DataSpec) -> Literal["Parquet", "libsvm", "delimited"]:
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
    if path.suffix.lower() in (".xls", ".xlsx", ".ods"):
        raise InputError("spreadsheets are not read; save the sheet as CSV")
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
    pieces = read_text(path, spec, available_bytes)
    if kind == "libsvm":
        return (matrix for matrix, _ in libsvm_batches(pieces))
    return read_delimited(pieces, spec, is_known_name, keep_empty)


def joined(batches: Iterator[RawTable]) -> RawTable:
    tables = list(batches)
    columns = [
        list(chain(*parts)) if isinstance(parts[0], list) else pd.concat(parts, ignore_index=True)
        for parts in zip(*(table.columns for table in tables), strict=True)
    ]
    return tables[0]._replace(columns=columns)


def _check_keys(spec: DataSpec, source: str) -> None:
    if source in _KEYS and (stray := sorted(set(to_builtins(spec)) - _KEYS[source])):
        raise InputError(f"data.{stray[0]}: this does not apply to {source} data; remove it")
