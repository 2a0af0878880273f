"""Reads the rows of a large delimited file with DuckDB, a chunk on each of several threads.

It takes only what it reads just as Python's `csv` would. From the first chunk with anything
unusual in it, the text is handed back, for that reader to take or to refuse with a line's number.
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
    """What the top of a file has shown. Rows may have more `cells` than there are `names`.

    `number_columns` are the positions of those that began with numbers.
    """

    names: Sequence[str]
    cells: int
    separator: str
    decimal: str | None
    number_columns: Sequence[int]


class Scanner:
    """Each of the `pieces` ends with a line. `lines` counts those of the chunks so far."""

    def __init__(self, pieces: Iterator[str], form: TableForm) -> None:
        self._pieces = pieces
        self._form = form
        characters = max(MIN_CHUNK_CHARACTERS, _CHUNK_CHARACTERS_PER_COLUMN * form.cells)
        self._chunk_characters = min(characters, MAX_CHUNK_CHARACTERS)
        self._started: deque[tuple[bytes, Future[list[Scanned] | None]]] = deque()
        # The pieces that have been read, and are in no chunk yet.
        self._held: list[str] = []
        self.lines = 0

    def chunks(self) -> Iterator[list[Scanned]]:
        """Yield the columns of each chunk, up to the first that can't be read quickly."""
        threads = min(_MAX_THREADS, os.cpu_count() or 1)
        started = self._started
        with ThreadPoolExecutor(threads, "scan") as pool:
            while True:
                while len(started) <= threads and (content := self._cut_chunk()):
                    started.append((content, pool.submit(_read_chunk, content, self._form)))
                columns = started[0][1].result() if started else None
                if not columns:
                    return
                content, _ = started.popleft()
                self.lines += content.count(b"\n")
                yield columns

    def rest(self) -> Iterator[str]:
        """Return the text after those chunks."""
        unread = (content.decode(errors="surrogatepass") for content, _ in self._started)
        return chain(unread, self._held, self._pieces)

    def _cut_chunk(self) -> bytes | None:
        """Take some whole rows off the text."""
        held = self._held
        while sum(map(len, held)) < self._chunk_characters + TAIL_CHARACTERS:
            if not (piece := next(self._pieces, "")):
                break
            held.append(piece)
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
    """Return None unless each of its rows is an ordinary one."""
    import duckdb

    if _has_padded_quotes(content, form.separator.encode()):
        return None
    try:
        numbers, texts = _numbers_and_texts(content, form)
    except duckdb.Error:
        return None

    if any(
        text.strip() for place in texts if place >= len(form.names) for text in texts[place].texts
    ):
        return None
    unwanted_rows = [form.names, [""] * len(form.names)]
    if any(_may_have_row(row, numbers, texts) for row in unwanted_rows):
        return None
    columns = []
    for place in range(len(form.names)):
        if place in texts:
            columns.append(_text_part(texts[place]))
        else:
            read_texts = partial(_texts_again, content, form, place)
            plain = None if np.isinf(numbers[place]).any() else numbers[place]
            columns.append(Scanned(len(numbers[place]), plain, form.decimal, read_texts))
    return columns


def _has_padded_quotes(content: bytes, separator: bytes) -> bool:
    """Whether a space may stand between a quote and the edge of its cell."""
    if b'"' not in content:
        return False
    edges = (separator, b"\n", b" ")
    paddings = chain.from_iterable((edge + b' "', b'" ' + edge) for edge in edges)
    return content.startswith(b" ") or any(padding in content for padding in paddings)


def _numbers_and_texts(
    content: bytes, form: TableForm
) -> tuple[dict[int, np.ndarray], dict[int, Distinct]]:
    """The columns that began with numbers have infinity for any cell that is no plain number."""
    import duckdb

    if not _may_have_odd_numbers(content, form):
        with suppress(duckdb.Error):  # Some cell is NA, or is no number at all.
            return _read(content, form, parses_numbers=True)
    return _read(content, form, parses_numbers=False)


def _may_have_odd_numbers(content: bytes, form: TableForm) -> bool:
    """Whether DuckDB might take a code such as 007 or 1_2 for a number, or a point in doubt."""
    if form.decimal is None and b"." in content:
        return True
    text = np.frombuffer(content, np.uint8)
    is_before_digit = text[1:] - np.uint8(ord("0")) < 10
    if b"_" in content and (is_before_digit & (text[:-1] == ord("_"))).any():
        return True
    zeros = np.flatnonzero(is_before_digit & (text[:-1] == ord("0")))
    cell_starts = list(f'{form.separator}\n\t "'.encode())
    return bool(np.isin(text[zeros - 1], cell_starts).any())


def _read(
    content: bytes, form: TableForm, parses_numbers: bool
) -> tuple[dict[int, np.ndarray], dict[int, Distinct]]:
    """With `parses_numbers`, DuckDB's own reader does, which takes half the time."""
    text_columns = sorted(set(range(form.cells)) - set(form.number_columns))
    numbers = {}
    with _database().cursor() as cursor:
        rows = _rows_of(cursor, content, form, form.number_columns if parses_numbers else ())
        if text_columns or not parses_numbers:
            rows.query("chunk", "CREATE TEMP TABLE cells AS FROM chunk")
            rows = cursor.table("cells")
        if form.number_columns and parses_numbers:
            numbers = _parsed_numbers(rows, form)
        elif form.number_columns:
            numbers = _checked_numbers(cursor, content, form)
        texts = {place: _texts(cursor, place) for place in text_columns}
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


def _rows_of(cursor: Any, content: bytes, form: TableForm, as_numbers: Sequence[int]) -> Any:
    types = dict.fromkeys(range(form.cells), "VARCHAR") | dict.fromkeys(as_numbers, "DOUBLE")
    return cursor.read_csv(
        io.BytesIO(content),
        auto_detect=False,
        header=False,
        delimiter=form.separator,
        quotechar='"',
        escapechar='"',
        decimal=form.decimal or ".",
        columns={f"c{place}": kind for place, kind in types.items()},
    )


def _parsed_numbers(rows: Any, form: TableForm) -> dict[int, np.ndarray]:
    if len(form.number_columns) < form.cells:
        rows = rows.project(", ".join(f"c{place}" for place in form.number_columns))
    numbers = {}
    for place, column in zip(form.number_columns, rows.fetchnumpy().values(), strict=True):
        values = np.ma.getdata(column)
        values[np.isnan(values)] = np.inf  # It was written out, as "nan".
        if np.ma.is_masked(column):
            values[column.mask] = np.nan
        numbers[place] = values
    return numbers


def _checked_numbers(cursor: Any, content: bytes, form: TableForm) -> dict[int, np.ndarray]:
    """Parse the columns' texts, all in one expression, since a wide table has thousands."""
    # DuckDB takes a point in any file, an underscore between digits, and "-nan".
    marks = [mark for mark in "._" if mark != form.decimal] + ["-n", "-N"]
    doubts = "".join(f"OR contains(cell, '{mark}') " for mark in marks if mark.encode() in content)
    with_point = "replace(cell, ',', '.')" if form.decimal == "," else "cell"
    number = _NUMBER.format(doubts=doubts, with_point=with_point)
    cell = f"unnest([{', '.join(f'c{place}' for place in form.number_columns)}])"
    if f"{form.separator} ".encode() in content:
        cell = f"ltrim({cell})"
    query = f"SELECT {number} AS number FROM (SELECT {cell} AS cell FROM cells)"
    values = cursor.execute(query).fetchnumpy()["number"]
    by_column = np.ascontiguousarray(values.reshape(-1, len(form.number_columns)).T)
    return dict(zip(form.number_columns, by_column, strict=True))


def _texts(cursor: Any, place: int) -> Distinct:
    cell = f"coalesce(c{place}, '')"
    cursor.execute(f"CREATE TEMP TYPE t{place} AS ENUM (SELECT DISTINCT {cell} FROM cells)")
    ((levels,),) = cursor.execute(f"SELECT enum_range(NULL::t{place})").fetchall()
    query = f"SELECT enum_code({cell}::t{place}) AS code FROM cells"
    codes, used = pd.factorize(cursor.execute(query).fetchnumpy()["code"])
    texts = [levels[code].lstrip(" ") for code in used.tolist()]
    return Distinct(codes.astype(np.min_scalar_type(len(texts))), texts)


def _texts_again(content: bytes, form: TableForm, place: int) -> Distinct:
    with _database().cursor() as cursor:
        rows = _rows_of(cursor, content, form, as_numbers=())
        rows.query("chunk", f"CREATE TEMP TABLE cells AS SELECT c{place} FROM chunk")
        return _texts(cursor, place)


def _text_part(texts: Distinct) -> Scanned:
    return Scanned(len(texts.codes), None, None, lambda: texts)


def _may_have_row(
    cells: Sequence[str], numbers: dict[int, np.ndarray], texts: dict[int, Distinct]
) -> bool:
    """Whether some row may be these cells, as a blank row or a repeated header is."""
    is_match: Any = True
    for place, cell in enumerate(cells):
        if place in texts:
            codes, own = texts[place]
            is_match &= np.array([text.strip("\ufeff").strip() == cell for text in own])[codes]
        elif not is_number(cell):
            is_match &= ~np.isfinite(numbers[place])
        if not np.any(is_match):
            return False
    return is_match is not True  # Rows may well equal a header of numbers.
