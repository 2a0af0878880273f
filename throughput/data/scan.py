"""Reads the rows of a large delimited file with DuckDB, a chunk on each of several threads.

It takes only what it reads just as Python's `csv` would. From the first chunk with anything unusual
in it, the text is handed back, for that reader to take or to refuse with a line's number. A plain
number is one that a float keeps as it was meant, unlike a code such as 007. A `Scanned` is one
chunk of a column: its row count, its numbers if all are plain, and a function that gives its text.
A `Distinct` is the distinct texts, with each row's position among them.
"""

import io
import os
import threading
from collections import deque
from collections.abc import Iterator, Sequence
from concurrent.futures import Future, ThreadPoolExecutor
from contextlib import suppress
from functools import partial
from itertools import chain
from typing import Any, NamedTuple

import numpy as np
import pandas as pd

from throughput.data.cells import is_number
from throughput.data.text_columns import Distinct, Scanned

# Each column costs some time in each chunk, so a wide table has larger chunks.
MIN_CHUNK_CHARACTERS = 2**22
MAX_CHUNK_CHARACTERS = 2**25
_CHUNK_CHARACTERS_PER_COLUMN = 2**14
# Less than this is read sooner than DuckDB is imported.
MIN_SCANNED_CHARACTERS = 2**20
# At least this much of the end is handed back, since the last row may be a footer.
TAIL_CHARACTERS = 2**16
# The caller's thread decodes the text, and can't keep more busy.
_MAX_THREADS = 8
# With more digits than this, a number is a code that a float would change.
_MAX_PLAIN = 1e15

# A cell's number, NaN if it is missing, or infinity if it is no plain number. Texts from "00" to
# "09" are codes, and those that sort before "-" begin with a space or a plus.
_NUMBER = """
    CASE WHEN cell IS NULL OR cell = 'NA' THEN 'nan'::DOUBLE
    WHEN cell < '-' OR cell >= ':' OR (cell >= '00' AND cell < '0:') {doubts} THEN 'inf'::DOUBLE
    ELSE coalesce(try_cast({with_point} AS DOUBLE), 'inf'::DOUBLE) END
"""

_this_thread = threading.local()


class TableForm(NamedTuple):
    """The form of a delimited table, as the top of its file has shown it.

    `cells` is how many a row has, which is more than the `names` if lines end with a separator.
    `number_columns` are the positions of the columns that began with numbers. `decimal` is the
    decimal mark, or None if that is in doubt.
    """

    names: Sequence[str]
    cells: int
    separator: str
    decimal: str | None
    number_columns: Sequence[int]


class Scanner:
    """Reads as much of a table's text as it can with DuckDB, and hands back the rest.

    Each of the `pieces` of text ends with a line. `lines` counts the lines read so far.
    """

    def __init__(self, pieces: Iterator[str], form: TableForm) -> None:
        self._pieces = pieces
        self._form = form
        characters = max(MIN_CHUNK_CHARACTERS, _CHUNK_CHARACTERS_PER_COLUMN * form.cells)
        self._chunk_characters = min(characters, MAX_CHUNK_CHARACTERS)
        # The chunks that have been given to threads, and are yet to be yielded.
        self._started: deque[tuple[bytes, Future[list[Scanned] | None]]] = deque()
        # The pieces that have been read, and are in no chunk yet.
        self._held: list[str] = []
        self.lines = 0

    def chunks(self) -> Iterator[list[Scanned]]:
        """Yield the columns of each chunk in order, up to the first with anything unusual in it."""
        threads = min(_MAX_THREADS, os.cpu_count() or 1)
        with ThreadPoolExecutor(threads, "scan") as pool:
            while True:
                # One spare chunk waits for the first thread that is free.
                self._start_chunks(pool, threads + 1)
                if not self._started:
                    return
                content, reading = self._started[0]
                columns = reading.result()
                if not columns:  # The chunk stays in the queue, for `rest`.
                    return
                self._started.popleft()
                self.lines += content.count(b"\n")
                yield columns

    def rest(self) -> Iterator[str]:
        """Return the text that `chunks` has not yielded, in pieces."""
        unread = (content.decode(errors="surrogatepass") for content, _ in self._started)
        return chain(unread, self._held, self._pieces)

    def _start_chunks(self, pool: ThreadPoolExecutor, wanted: int) -> None:
        """Give chunks to the threads until `wanted` are under way, or no more can be cut."""
        while len(self._started) < wanted:
            content = self._cut_chunk()
            if not content:
                return
            self._started.append((content, pool.submit(_read_chunk, content, self._form)))

    def _cut_chunk(self) -> bytes | None:
        """Take the next chunk of whole rows off the text, or return None if too little is left."""
        held = self._held
        while sum(map(len, held)) < self._chunk_characters + TAIL_CHARACTERS:
            piece = next(self._pieces, "")
            if not piece:
                break
            held.append(piece)

        # The chunk is the first `count` pieces. Some are left, since they may be the file's end.
        count = len(held)
        while count and sum(map(len, held[count:])) < TAIL_CHARACTERS:
            count -= 1
        # After an odd number of quotes, a line's end is inside a cell.
        quotes = [piece.count('"') if '"' in piece else 0 for piece in held[:count]]
        while sum(quotes[:count]) % 2:
            count -= 1

        if sum(map(len, held[:count])) < MIN_SCANNED_CHARACTERS:
            return None
        self._held = held[count:]
        return "".join(held[:count]).encode(errors="surrogatepass")


def _read_chunk(content: bytes, form: TableForm) -> list[Scanned] | None:
    """Return the columns of a chunk of text, or None if it must be left to Python's `csv`.

    That is so if any row is malformed, too wide or blank, or may repeat the header.
    """
    import duckdb

    if _has_padded_quotes(content, form.separator.encode()):
        return None
    try:
        numbers, texts = _numbers_and_texts(content, form)
    except duckdb.Error:
        return None

    width = len(form.names)
    unnamed_columns = [column for position, column in texts.items() if position >= width]
    if any(text.strip() for column in unnamed_columns for text in column.texts):
        return None
    blank_row = [""] * width
    if _may_have_row(form.names, numbers, texts) or _may_have_row(blank_row, numbers, texts):
        return None

    columns = []
    for position in range(width):
        if position in texts:
            columns.append(_text_part(texts[position]))
        else:
            values = numbers[position]
            plain_numbers = None if np.isinf(values).any() else values
            read_texts = partial(_reread_as_text, content, form, position)
            columns.append(Scanned(len(values), plain_numbers, form.decimal, read_texts))
    return columns


def _has_padded_quotes(content: bytes, separator: bytes) -> bool:
    """Whether a space may stand between a quote and the edge of its cell.

    DuckDB and Python's `csv` may read such a cell differently.
    """
    if b'"' not in content:
        return False
    if content.startswith(b" "):
        return True
    edges = (separator, b"\n", b" ")
    return any(edge + b' "' in content or b'" ' + edge in content for edge in edges)


def _numbers_and_texts(
    content: bytes, form: TableForm
) -> tuple[dict[int, np.ndarray], dict[int, Distinct]]:
    """Read a chunk, and return its columns of numbers and its columns of text, each by position.

    The columns that began with numbers have infinity for any cell that is no plain number.
    """
    import duckdb

    if not _may_have_odd_numbers(content, form):
        with suppress(duckdb.Error):  # Some cell is NA, or is no number at all.
            return _read_columns(content, form, parses_numbers=True)
    return _read_columns(content, form, parses_numbers=False)


def _may_have_odd_numbers(content: bytes, form: TableForm) -> bool:
    """Whether DuckDB might misread some cell of a chunk as a number.

    It would take a code such as 007 or 1_2 for one, and a point for the decimal mark even where
    that is in doubt.
    """
    if form.decimal is None and b"." in content:
        return True

    text = np.frombuffer(content, np.uint8)
    is_before_digit = text[1:] - np.uint8(ord("0")) < 10  # Bytes below "0" wrap round.
    if b"_" in content and (is_before_digit & (text[:-1] == ord("_"))).any():
        return True

    zeros_before_digits = np.flatnonzero(is_before_digit & (text[:-1] == ord("0")))
    cell_openers = list(f'{form.separator}\n\t "'.encode())
    return bool(np.isin(text[zeros_before_digits - 1], cell_openers).any())


def _read_columns(
    content: bytes, form: TableForm, parses_numbers: bool
) -> tuple[dict[int, np.ndarray], dict[int, Distinct]]:
    """Read a chunk with DuckDB, and return its numbers and its texts, each by column position.

    With `parses_numbers`, DuckDB's CSV reader parses the numbers, which takes half the time.
    Otherwise they are read as text and checked first. A doubtful number becomes infinity.
    """
    text_columns = sorted(set(range(form.cells)) - set(form.number_columns))
    numbers = {}
    with _database().cursor() as cursor:
        rows = _csv_relation(cursor, content, form, form.number_columns if parses_numbers else ())
        if text_columns or not parses_numbers:  # Later queries read the table `cells`.
            rows.query("chunk", "CREATE TEMP TABLE cells AS FROM chunk")
            rows = cursor.table("cells")
        if form.number_columns and parses_numbers:
            numbers = _parsed_numbers(rows, form)
        elif form.number_columns:
            numbers = _checked_numbers(cursor, content, form)
        texts = {position: _distinct_texts(cursor, position) for position in text_columns}
    for values in numbers.values():
        values[np.abs(values) >= _MAX_PLAIN] = np.inf
    return numbers, texts


def _database() -> Any:
    """Return this thread's database. Each chunk has its own temporary table there.

    Where threads share one, DuckDB 1.3 loses some of the files that are held in memory.
    """
    import duckdb

    if not hasattr(_this_thread, "database"):
        # With one thread it starts none of its own, which would keep this process from forking.
        config: Any = {"threads": 1, "autoinstall_known_extensions": False, "temp_directory": ""}
        _this_thread.database = duckdb.connect(config=config)
    return _this_thread.database


def _csv_relation(cursor: Any, content: bytes, form: TableForm, as_numbers: Sequence[int]) -> Any:
    """Return a DuckDB relation of a chunk's rows, with columns named c0, c1 and so on.

    The columns at the positions `as_numbers` are floats, and the others are text.
    """
    types = dict.fromkeys(range(form.cells), "VARCHAR") | dict.fromkeys(as_numbers, "DOUBLE")
    return cursor.read_csv(
        io.BytesIO(content),
        auto_detect=False,
        header=False,
        delimiter=form.separator,
        quotechar='"',
        escapechar='"',
        decimal=form.decimal or ".",
        columns={f"c{position}": kind for position, kind in types.items()},
    )


def _parsed_numbers(rows: Any, form: TableForm) -> dict[int, np.ndarray]:
    """Fetch the columns that DuckDB has parsed as numbers, by position. An empty cell is NaN."""
    if len(form.number_columns) < form.cells:
        rows = rows.project(", ".join(f"c{position}" for position in form.number_columns))
    numbers = {}
    for position, column in zip(form.number_columns, rows.fetchnumpy().values(), strict=True):
        values = np.ma.getdata(column)
        values[np.isnan(values)] = np.inf  # A cell that spells out "nan" is no plain number.
        if np.ma.is_masked(column):
            values[column.mask] = np.nan
        numbers[position] = values
    return numbers


def _checked_numbers(cursor: Any, content: bytes, form: TableForm) -> dict[int, np.ndarray]:
    """Parse the number columns from their text in the table `cells`, and return them by position.

    A missing cell is NaN, and one that is no plain number is infinity. All the columns go through
    one SQL expression, since a wide table has thousands.
    """
    # DuckDB takes a point in any file, an underscore between digits, and "-nan".
    marks = [mark for mark in "._" if mark != form.decimal] + ["-n", "-N"]
    doubts = "".join(f"OR contains(cell, '{mark}') " for mark in marks if mark.encode() in content)
    with_point = "replace(cell, ',', '.')" if form.decimal == "," else "cell"
    number = _NUMBER.format(doubts=doubts, with_point=with_point)

    column_names = ", ".join(f"c{position}" for position in form.number_columns)
    cell = f"unnest([{column_names}])"
    if f"{form.separator} ".encode() in content:
        # As in Python's reader, spaces after a separator don't count.
        cell = f"ltrim({cell})"
    query = f"SELECT {number} AS number FROM (SELECT {cell} AS cell FROM cells)"

    row_by_row = cursor.execute(query).fetchnumpy()["number"]
    by_column = np.ascontiguousarray(row_by_row.reshape(-1, len(form.number_columns)).T)
    return dict(zip(form.number_columns, by_column, strict=True))


def _distinct_texts(cursor: Any, position: int) -> Distinct:
    """Return a column of the table `cells` as its distinct texts, and each row's code for its text.

    DuckDB numbers the texts, as an enum, so that Python needs no string for each row.
    """
    cell = f"coalesce(c{position}, '')"
    enum = f"t{position}"
    cursor.execute(f"CREATE TEMP TYPE {enum} AS ENUM (SELECT DISTINCT {cell} FROM cells)")
    ((levels,),) = cursor.execute(f"SELECT enum_range(NULL::{enum})").fetchall()
    query = f"SELECT enum_code({cell}::{enum}) AS code FROM cells"
    enum_codes = cursor.execute(query).fetchnumpy()["code"]

    codes, enum_codes_in_row_order = pd.factorize(enum_codes)
    texts = [levels[code].lstrip(" ") for code in enum_codes_in_row_order.tolist()]
    return Distinct(codes.astype(np.min_scalar_type(len(texts))), texts)


def _reread_as_text(content: bytes, form: TableForm, position: int) -> Distinct:
    """Read one column of a chunk again as text, for when it turns out not to be plain numbers."""
    with _database().cursor() as cursor:
        rows = _csv_relation(cursor, content, form, as_numbers=())
        rows.query("chunk", f"CREATE TEMP TABLE cells AS SELECT c{position} FROM chunk")
        return _distinct_texts(cursor, position)


def _text_part(texts: Distinct) -> Scanned:
    """Return a chunk's column of text as a part of the file's column."""
    return Scanned(len(texts.codes), numbers=None, decimal=None, read_texts=lambda: texts)


def _may_have_row(
    cells: Sequence[str], numbers: dict[int, np.ndarray], texts: dict[int, Distinct]
) -> bool:
    """Whether some row of a chunk may be these `cells`, as a blank row or a repeated header is.

    `numbers` and `texts` are the chunk's columns, by position.
    """
    may_match: Any = True  # It becomes a mask of the rows.
    for position, cell in enumerate(cells):
        if position in texts:
            codes, distinct = texts[position]
            is_cell = np.array([text.strip("\ufeff").strip() == cell for text in distinct])
            may_match &= is_cell[codes]
        elif not is_number(cell):
            may_match &= ~np.isfinite(numbers[position])
        if not np.any(may_match):
            return False
    # With no mask, the cells were all numbers, and rows may well equal a header of numbers.
    return may_match is not True
