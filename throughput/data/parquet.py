"""Reads a Parquet file, or a folder of them, through DuckDB."""

import base64
import glob
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import duckdb
import nanoarrow
import pandas as pd

from throughput.data.columns import RawTable
from throughput.data.dataset import require_memory
from throughput.data.text import PEAK_BYTES_PER_CELL, SAMPLE_REMEDY
from throughput.errors import InputError
from throughput.records.experiment import DataSpec
from throughput.units import natural_order

_UNITS_PER_SECOND = {"SECOND": 1, "MILLI": 1e3, "MICRO": 1e6, "NANO": 1e9}
_SUFFIXES = (".parquet", ".parq", ".pq", "")
_BATCH_CELLS = 2_000_000
# DuckDB hands out rows in "vectors" of this many.
_VECTOR_ROWS = 2048


def read_parquet(path: Path, spec: DataSpec, available_bytes: float) -> Iterator[RawTable]:
    """Yield the rows of a Parquet file, or of a folder of them, in batches.

    The names of subfolders, as in `year=2024`, are columns too. Durations become seconds. A file
    too large for `available_bytes` of memory is refused. `spec`, the user's settings, is only
    passed on with each batch.
    """
    names = _data_files_in(path) if path.is_dir() else []
    files = [path / name for name in names] or [path]
    # DuckDB takes a path for a pattern.
    patterns = [glob.escape(str(file.absolute())) for file in files]
    is_partitioned = any("=" in str(name.parent) for name in names)
    source = f"read_parquet(?, hive_partitioning = {is_partitioned}, union_by_name = true)"

    try:
        with duckdb.connect(config={"autoinstall_known_extensions": "false"}) as database:
            database.execute("SET enable_progress_bar = false")
            units_per_second = _duration_units(database, patterns[0])
            ((rows,),) = database.execute(f"SELECT count(*) FROM {source}", [patterns]).fetchall()
            # The batches below are fetched from this query.
            width = len(database.execute(f"FROM {source}", [patterns]).description)

            needed_bytes = rows * width * PEAK_BYTES_PER_CELL
            require_memory("the file", needed_bytes, available_bytes, SAMPLE_REMEDY)
            if not rows:
                raise InputError("the file has no rows")

            vectors_per_batch = 1 + _BATCH_CELLS // width // _VECTOR_ROWS
            while len(frame := database.fetch_df_chunk(vectors_per_batch)):
                _convert_durations(frame, units_per_second)
                yield RawTable.of_frame(frame, spec)
    except (duckdb.Error, RuntimeError) as error:
        # DuckDB turns Ctrl-C into an error of its own.
        if isinstance(error.__cause__ or error.__context__, KeyboardInterrupt):
            raise KeyboardInterrupt from None
        reason = str(error).splitlines()[0][:300]
        raise InputError(f"the file can't be read ({reason}); check that it is whole") from None


def _data_files_in(folder: Path) -> list[Path]:
    """Return the Parquet files under a folder, relative to it. Refuse one with none, or others."""
    names = [file.relative_to(folder) for file in folder.rglob("*") if file.is_file()]
    # Writers keep their own notes under names that start with a dot or an underscore.
    names = [name for name in names if not any(part[0] in "._" for part in name.parts)]
    names.sort(key=natural_order)

    strays = [name for name in names if name.suffix.lower() not in _SUFFIXES]
    if strays or not names:
        content = f"{strays[0]}, which is not named as Parquet" if strays else "no Parquet file"
        raise InputError(
            f"this folder holds {content}; leave only the data in it, or name one file"
        )
    return names


def _convert_durations(frame: Any, units_per_second: dict[str, float]) -> None:
    """Turn a frame's durations into seconds, in place.

    `units_per_second` names the columns that hold durations as integers, with each one's scale.
    """
    for name, column in frame.items():
        if pd.api.types.is_timedelta64_dtype(column):
            frame[name] = column.dt.total_seconds()
        elif name in units_per_second:
            frame[name] = column / units_per_second[name]


def _duration_units(database: duckdb.DuckDBPyConnection, pattern: str) -> dict[str, float]:
    """Return how many of its units make a second, for each column of durations in a file.

    Arrow writes a duration as a bare integer, and its unit in a schema that DuckDB ignores.
    """
    query = "SELECT value FROM parquet_kv_metadata(?) WHERE key = 'ARROW:schema'"
    units_per_second = {}
    for (message,) in database.execute(query, [pattern]).fetchall():
        schema = nanoarrow.ArrayStream.from_readable(base64.b64decode(message)).schema
        for field in schema.fields:
            if field.type == nanoarrow.Type.DURATION:
                units_per_second[field.name] = _UNITS_PER_SECOND[field.unit.name]
    return units_per_second
