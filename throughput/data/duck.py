"""Reads delimited and Parquet files through DuckDB.

Inside SQL the columns are c0, c1, ... and files have names of our own. Whatever the user wrote
is a bound parameter, so none of it is ever parsed as SQL or as a file pattern.
"""

import re
from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager
from dataclasses import replace
from itertools import islice
from pathlib import Path

import duckdb
import numpy as np
from msgspec.structs import replace as changed

from throughput.data.cells import MISSING, read_cells
from throughput.data.columns import Values
from throughput.data.dataset import Dataset, require_memory
from throughput.data.dialect import sniff
from throughput.data.plain_text import SAMPLE_REMEDY
from throughput.data.rows import END_MARK, QUOTE_REMEDY, WIDTH_REMEDY, check_rows
from throughput.data.table import read_table
from throughput.errors import InputError
from throughput.records.experiment import DataSpec

MOST_COLUMNS = 20_000
_SNIFFED_LINES = 500
# The parsed columns, the matrix and its shuffled copy are all held for a moment.
_PEAK_BYTES_PER_CELL = 20
_NUMERIC_TYPE = re.compile(r"u?(tiny|small|big|huge)?int(eger)?|float|double|decimal")
_NESTED_TYPES = ("list", "array", "struct", "map", "union", "blob")


def read_delimited(text: Path, spec: DataSpec, available_bytes: int) -> Dataset:
    """Read a file that `copy_as_utf8` wrote into a temporary folder."""
    with text.open(encoding="utf-8") as file:
        head = list(islice(file, _SNIFFED_LINES))
    spec, names, skip_lines = sniff(head, spec)
    rows = text.stat().st_size * len(head) / sum(map(len, head))
    _check_size(rows, len(names), available_bytes)

    with text.open("a", encoding="utf-8") as file:
        file.write(f"\n{END_MARK}\n")

    # One spare column takes the empty cell after a separator at the end of a line.
    columns = [f"c{at}" for at in range(len(names) + 1)]
    with _database(text.parent) as database:
        try:
            # With a null string that no cell holds, NULL means that the row was short.
            database.execute(
                f"""CREATE TABLE cells AS FROM read_csv(
                        $path, auto_detect = false, header = false, skip = $skip, sep = $separator,
                        quote = '"', escape = '"', columns = $columns, null_padding = true,
                        nullstr = $null, strict_mode = true, parallel = false)
                    WHERE trim(concat({", ".join(columns)}), $spaces) <> ''""",
                {
                    "path": str(text),
                    "skip": skip_lines,
                    "separator": spec.separator,
                    "columns": dict.fromkeys(columns, "VARCHAR"),
                    "null": "\x04",
                    "spaces": " \t\xa0",
                },
            )
        except duckdb.InvalidInputException as error:
            raise InputError(_explain(str(error), spec.skip_rows)) from None
        notes = check_rows(database, names, header=spec.header is not False)
        data = _read(database, names, spec, types={})
    return replace(data, summary=changed(data.summary, notes=(*notes, *data.summary.notes)))


def read_parquet(path: Path, scratch: Path, spec: DataSpec, available_bytes: int) -> Dataset:
    link = scratch / "data.parquet"
    link.symlink_to(path.resolve())
    with _database(scratch) as database:
        source = database.read_parquet(str(link))
        _check_size(len(source), len(source.columns), available_bytes)
        names: list[str] = []
        types, selected = {}, []
        for number, (name, kind) in enumerate(zip(source.columns, source.types, strict=True), 1):
            if not re.fullmatch(r"__index_level_\d+__", name):  # What pandas calls its index.
                at, is_duration = len(names), kind.id == "interval"
                names.append(name)
                types[at] = "double" if is_duration else kind.id
                selected.append(f"epoch(#{number}) c{at}" if is_duration else f"#{number} c{at}")
        source.select(", ".join(selected)).create_view("cells")
        return _read(database, names, spec, types)


@contextmanager
def _database(scratch: Path) -> Iterator[duckdb.DuckDBPyConnection]:
    """Open a database on disk, so that the cells of a large file are not all in memory as text."""
    settings = {"autoinstall_known_extensions": "false", "memory_limit": "1GB", "threads": "2"}
    try:
        with duckdb.connect(scratch / "cells.duckdb", config=dict(settings)) as database:
            database.execute("SET enable_progress_bar = false")
            yield database
    except duckdb.Error as error:
        reason = str(error).splitlines()[0].replace(f"{scratch}/", "")[:300]
        raise InputError(f"the file can't be read ({reason}); check that it is whole") from None


def _explain(error: str, skipped_lines: int) -> str:
    """Put DuckDB's complaint about a line in our words, since its remedies are not our options."""
    where = "a line"
    if found := re.search(r"on Line: (\d+)\s+Original Line: (.{0,60})", error):
        where = f"line {int(found[1]) + skipped_lines} ({found[2]})"
    if "Expected Number of Columns" in error:
        return f"{where} has more cells than the other rows; {WIDTH_REMEDY}"
    if "Maximum line size" in error:
        return f"{where} is longer than 2 MB; shorten it or, if a quote is open, close it"
    return f"{where} has a quote out of place; {QUOTE_REMEDY}"


def _check_size(rows: float, columns: int, available_bytes: int) -> None:
    if columns > MOST_COLUMNS:
        raise InputError(
            f"{columns:,} columns, and the limit is {MOST_COLUMNS:,}; save it as libsvm"
        )
    needed_bytes = rows * columns * _PEAK_BYTES_PER_CELL
    require_memory("the file", needed_bytes, available_bytes, SAMPLE_REMEDY)


def _read(
    database: duckdb.DuckDBPyConnection,
    names: Sequence[str],
    spec: DataSpec,
    types: Mapping[int, str],
) -> Dataset:
    """Read the columns of `cells`. Those with no entry in `types` hold text."""
    dates_are_digits = re.fullmatch(r"(%\w)+", spec.date_format or "")

    def read(at: int, as_text: bool) -> Values:
        name, kind = names[at], types.get(at, "varchar")
        if kind in _NESTED_TYPES:
            raise InputError(
                f'column "{name}" holds lists, records or bytes; set drop = ["{name}"]'
            )
        if not (as_text or dates_are_digits):
            if _NUMERIC_TYPE.fullmatch(kind):
                return Values(name, "number", _floats(database, f"c{at}::DOUBLE"))
            if kind == "varchar" and (numbers := _plain_numbers(database, at, spec)) is not None:
                return Values(name, "number", numbers)
        text = f"coalesce(c{at}::VARCHAR, '')"
        database.execute(f"CREATE TYPE e{at} AS ENUM (SELECT DISTINCT {text} FROM cells)")
        cells = database.execute(f"SELECT {text}::e{at} AS cell FROM cells").df()["cell"]
        database.execute(f"DROP TYPE e{at}")
        return read_cells(name, cells.astype("category").array, spec, as_text)

    return read_table(names, read, spec, spec.target)


def _plain_numbers(
    database: duckdb.DuckDBPyConnection, at: int, spec: DataSpec
) -> np.ndarray | None:
    """Return a column of plain numbers without making a Python string of each, or else None."""
    # With decimal commas the two marks swap, so that a point is not read as one.
    cell = f"translate(c{at}, ',.', '.,')" if spec.decimal == "," else f"c{at}"
    number = f"try_cast({cell} AS DOUBLE)"
    # DuckDB would read the code "1_2" as twelve.
    stray = database.execute(
        f"""SELECT 1 FROM cells WHERE ({number} IS NULL OR contains(c{at}, '_'))
            AND NOT list_contains($usual, lower(trim(c{at})))
            AND NOT list_contains($listed::VARCHAR[], trim(c{at})) LIMIT 1""",
        {"usual": list(MISSING), "listed": [text for text in spec.missing if "_" not in text]},
    )
    return None if stray.fetchall() else _floats(database, number)


def _floats(database: duckdb.DuckDBPyConnection, number: str) -> np.ndarray:
    query = f"SELECT {number} AS number FROM cells"
    return np.asarray(np.ma.filled(database.execute(query).fetchnumpy()["number"], np.nan))
