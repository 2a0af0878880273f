"""Reads a Parquet file, or a folder of them, through DuckDB."""

import base64
import glob
from collections.abc import Iterator
from pathlib import Path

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
_BATCH_CELLS, _VECTOR_ROWS = 2_000_000, 2048


def read_parquet(path: Path, spec: DataSpec, available_bytes: float) -> Iterator[RawTable]:
    """Yield the rows in batches. A folder's own names, as in `year=2024`, are columns too."""
    # Writers keep their own notes under names that start with a dot or an underscore.
    inside = (file.relative_to(path) for file in path.rglob("*") if file.is_file())
    names = sorted((n for n in inside if not any(p[0] in "._" for p in n.parts)), key=natural_order)
    odd = [name for name in names if name.suffix.lower() not in (".parquet", ".parq", ".pq", "")]
    if path.is_dir() and (odd or not names):
        found = f"{odd[0]}, which is not named as Parquet" if odd else "no Parquet file"
        raise InputError(f"this folder holds {found}; leave only the data in it, or name one file")
    # DuckDB takes a path for a pattern.
    patterns = [glob.escape(str((path / name).absolute())) for name in names or [Path()]]
    is_partitioned = any("=" in str(name.parent) for name in names)
    source = f"read_parquet(?, hive_partitioning = {is_partitioned}, union_by_name = true)"
    try:
        with duckdb.connect(config={"autoinstall_known_extensions": "false"}) as database:
            database.execute("SET enable_progress_bar = false")
            durations = _durations(database, patterns[0])
            ((rows,),) = database.execute(f"SELECT count(*) FROM {source}", [patterns]).fetchall()
            width = len(database.execute(f"FROM {source}", [patterns]).description)
            needed_bytes = rows * width * PEAK_BYTES_PER_CELL
            require_memory("the file", needed_bytes, available_bytes, SAMPLE_REMEDY)
            if not rows:
                raise InputError("the file has no rows")
            while len(frame := database.fetch_df_chunk(1 + _BATCH_CELLS // width // _VECTOR_ROWS)):
                for name, column in frame.items():
                    if pd.api.types.is_timedelta64_dtype(column):
                        frame[name] = column.dt.total_seconds()
                    elif name in durations:
                        frame[name] = column / durations[name]
                yield RawTable.of_frame(frame, spec)
    except (duckdb.Error, RuntimeError) as error:
        if isinstance(error.__cause__ or error.__context__, KeyboardInterrupt):
            raise KeyboardInterrupt from None
        reason = str(error).splitlines()[0][:300]
        raise InputError(f"the file can't be read ({reason}); check that it is whole") from None


def _durations(database: duckdb.DuckDBPyConnection, pattern: str) -> dict[str, float]:
    """Arrow writes a duration as a bare integer, and its unit in a schema that DuckDB ignores."""
    query = "SELECT value FROM parquet_kv_metadata(?) WHERE key = 'ARROW:schema'"
    return {
        field.name: _UNITS_PER_SECOND[field.unit.name]
        for (message,) in database.execute(query, [pattern]).fetchall()
        for field in nanoarrow.ArrayStream.from_readable(base64.b64decode(message)).schema.fields
        if field.type == nanoarrow.Type.DURATION
    }
