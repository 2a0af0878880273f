"""Reads delimited and Parquet files through DuckDB.

Inside SQL the columns are c0, c1, ... and files have names of our own. Whatever the user wrote
is a bound parameter, so none of it is ever parsed as SQL or as a file pattern.
"""

import re
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from itertools import islice
from pathlib import Path

import duckdb
import numpy as np

from throughput.data.cells import MISSING, read_cells
from throughput.data.columns import Values
from throughput.data.dataset import Dataset, require_memory
from throughput.data.dialect import sniff
from throughput.data.plain_text import SAMPLE_REMEDY
from throughput.data.table import read_table
from throughput.errors import InputError
from throughput.records.experiment import DataSpec

MOST_COLUMNS = 20_000
_SNIFFED_LINES = 500
# The parsed columns, the matrix and its shuffled copy are all held for a moment.
_PEAK_BYTES_PER_CELL = 20
_NUMERIC_TYPE = re.compile(r"U?(TINY|SMALL|BIG|HUGE)?INT(EGER)?|FLOAT|DOUBLE|DECIMAL\(.*\)")


def read_delimited(text: Path, spec: DataSpec, available_bytes: int) -> Dataset:
    """Read a file that `copy_as_utf8` wrote into a temporary folder."""
    with text.open(encoding="utf-8") as file:
        head = list(islice(file, _SNIFFED_LINES))
    spec, names, skip_lines = sniff(head, spec)
    rows = text.stat().st_size * len(head) / sum(map(len, head))
    _check_size(rows, len(names), available_bytes)

    # One spare column catches a row with too many cells, which DuckDB would otherwise trim.
    columns = [f"c{at}" for at in range(len(names) + 1)]
    with _database(text.parent) as database:
        database.execute(
            f"""CREATE TABLE cells AS FROM read_csv(
                    $path, auto_detect = false, header = false, skip = $skip, sep = $separator,
                    quote = '"', escape = '"', columns = $columns, null_padding = true,
                    strict_mode = false, parallel = false)
                WHERE trim(concat({", ".join(columns)}), $spaces) <> ''""",
            {
                "path": str(text),
                "skip": skip_lines,
                "separator": spec.separator,
                "columns": dict.fromkeys(columns, "VARCHAR"),
                "spaces": " \t\xa0",
            },
        )
        _check_rows(database, columns)
        return _read(database, names, spec)


def read_parquet(path: Path, scratch: Path, spec: DataSpec, available_bytes: int) -> Dataset:
    link = scratch / "data.parquet"
    link.symlink_to(path.resolve())
    with _database(scratch) as database:
        source = database.read_parquet(str(link))
        _check_size(len(source), len(source.columns), available_bytes)
        casts = [
            f"#{at + 1}::{'DOUBLE' if _NUMERIC_TYPE.fullmatch(str(kind)) else 'VARCHAR'} AS c{at}"
            for at, kind in enumerate(source.types)
        ]
        source.select(", ".join(casts)).create_view("cells")
        nested = {
            name
            for name, kind in zip(source.columns, source.types, strict=True)
            if kind.id in ("list", "array", "struct", "map", "blob")
        }
        return _read(database, source.columns, spec, nested)


@contextmanager
def _database(scratch: Path) -> Iterator[duckdb.DuckDBPyConnection]:
    """Open a database on disk, so that the cells of a large file are not all in memory as text."""
    settings = {"autoinstall_known_extensions": False, "memory_limit": "1GB", "threads": 2}
    try:
        with duckdb.connect(scratch / "cells.duckdb", config=dict(settings)) as database:
            database.execute("SET enable_progress_bar = false")
            yield database
    except duckdb.Error as error:
        lines = [line for line in str(error).splitlines() if line.strip()]
        raise InputError("the file can't be read: " + " ".join(lines[:3])[:400]) from None


def _check_size(rows: float, columns: int, available_bytes: int) -> None:
    if columns > MOST_COLUMNS:
        raise InputError(
            f"{columns:,} columns, and the limit is {MOST_COLUMNS:,}; save it as libsvm"
        )
    needed_bytes = rows * columns * _PEAK_BYTES_PER_CELL
    require_memory("the file", needed_bytes, available_bytes, SAMPLE_REMEDY)


def _check_rows(database: duckdb.DuckDBPyConnection, columns: list[str]) -> None:
    query = f"SELECT min(rowid) + 1 FROM cells WHERE trim({columns[-1]}) <> ''"
    if row := database.execute(query).fetchall()[0][0]:
        raise InputError(
            f"data row {row} has more than {len(columns) - 1} cells; "
            "put quotes round any cell that holds the separator"
        )
    last = database.execute("FROM cells WHERE rowid = (SELECT max(rowid) FROM cells)").fetchall()
    label = (last[0][0] or "").strip() if last else ""
    if re.fullmatch(r"(grand )?(totals?|sum):?", label, re.IGNORECASE):
        query = "SELECT count(*) FROM cells WHERE trim(c0) = $label"
        if database.execute(query, {"label": label}).fetchall()[0][0] == 1:
            raise InputError(f'the last row, "{label}", looks like a row of totals; delete it')


def _read(
    database: duckdb.DuckDBPyConnection,
    names: Sequence[str],
    spec: DataSpec,
    nested: frozenset[str] | set[str] = frozenset(),
) -> Dataset:
    def read(at: int, as_text: bool) -> Values:
        if names[at] in nested:
            raise InputError(
                f'column "{names[at]}" holds lists or records; set drop = ["{names[at]}"]'
            )
        if not as_text and (numbers := _plain_numbers(database, f"c{at}", spec)) is not None:
            return Values(names[at], "number", numbers)
        database.execute(
            f"CREATE TYPE e{at} AS ENUM (SELECT DISTINCT coalesce(c{at}::VARCHAR, '') FROM cells)"
        )
        cells = database.execute(f"SELECT c{at}::VARCHAR::e{at} AS cell FROM cells").df()["cell"]
        database.execute(f"DROP TYPE e{at}")
        return read_cells(names[at], cells.astype("category").array, spec, as_text)

    return read_table(names, read, spec, spec.target)


def _plain_numbers(
    database: duckdb.DuckDBPyConnection, column: str, spec: DataSpec
) -> np.ndarray | None:
    """Return a column of plain numbers without making a Python string of each, or else None."""
    if spec.missing or spec.thousands:
        return None
    # With decimal commas the two marks swap, so that a point is not read as one.
    cell = f"translate({column}::VARCHAR, ',.', '.,')" if spec.decimal == "," else column
    number = f"try_cast({cell} AS DOUBLE)"
    stray = database.execute(
        f"""SELECT 1 FROM cells WHERE {number} IS NULL
            AND NOT list_contains($missing, lower(trim({column}::VARCHAR))) LIMIT 1""",
        {"missing": list(MISSING)},
    )
    if stray.fetchall():
        return None
    query = f"SELECT CASE WHEN isnan({number}) THEN NULL ELSE {number} END AS number FROM cells"
    return np.asarray(np.ma.filled(database.execute(query).fetchnumpy()["number"], np.nan))
