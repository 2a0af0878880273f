"""Reads a user's text file, compressed or not, and splits delimited text into columns.

Rows that are not data, or are not whole, are refused.
"""

import csv
import io
import json
import lzma
import re
import zlib
from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import contextmanager, suppress
from itertools import chain, islice, product
from pathlib import Path
from statistics import mode
from typing import Any, BinaryIO
from zipfile import BadZipFile, ZipFile

from fsspec.compression import compr
from fsspec.utils import infer_compression
from msgspec.structs import replace

from throughput.data.cells import decimal_mark, is_number
from throughput.data.columns import RawTable
from throughput.data.dataset import require_memory
from throughput.data.remedies import Setting, UnclearData
from throughput.errors import InputError
from throughput.records.experiment import DataSpec

SAMPLE_REMEDY = "use a sample of its rows"
# The typed columns, the matrix and its shuffled copy are all held for a moment.
PEAK_BYTES_PER_CELL = 20
MAX_LINE_CHARACTERS = 2**21
_PIECE_CHARACTERS = 2**20

MAX_COLUMNS = 20_000
# In order of preference: decimal commas make "," look right in a file that uses ";".
_SEPARATORS = "\t;|, "
_SAMPLED_LINES, _MAX_TITLE_LINES, _BATCH_CELLS = 500, 100, 100_000


def read_text(path: Path, spec: DataSpec, available_bytes: float) -> Iterator[str]:
    """Yield the text after `skip_rows` lines. Stop as soon as it is sure to be too large."""
    try:
        with path.open("rb") as stored, _unpacked(stored, path.name) as content:
            # This gives the encoding of a byte-order mark, and otherwise UTF-8.
            text = io.TextIOWrapper(content, spec.encoding or json.detect_encoding(content.peek(4)))
            for _ in range(spec.skip_rows):
                text.readline(MAX_LINE_CHARACTERS)
            held_bytes = 0
            while piece := text.read(_PIECE_CHARACTERS):
                last_line_start = piece.rfind("\n") + 1
                piece += text.readline(MAX_LINE_CHARACTERS)
                if "\0" in piece:
                    raise UnicodeError("it holds NUL characters")
                if len(piece) - last_line_start > MAX_LINE_CHARACTERS:
                    raise InputError("a line is longer than 2 MB; check that this is a table")
                held_bytes += len(piece) + PEAK_BYTES_PER_CELL * max(map(piece.count, ",;\t|\n"))
                whole_bytes = held_bytes * path.stat().st_size / stored.tell()
                require_memory("the file", whole_bytes, available_bytes, SAMPLE_REMEDY)
                yield piece.removeprefix("\ufeff")
    except UnicodeError as error:
        western = Setting("encoding", "cp1252")
        raise UnclearData(
            f"this is not text in {spec.encoding or 'UTF-8'} ({error}); save it as CSV in UTF-8, "
            f"or name its encoding, as in {western} for Western European Windows; if it is "
            "compressed, its name must end in .gz, .bz2, .xz or .zip",
            [western],
        ) from None
    except LookupError:
        raise InputError(f'encoding: "{spec.encoding}" is not known; try "cp1252"') from None
    except (OSError, EOFError, RuntimeError, lzma.LZMAError, zlib.error, BadZipFile) as error:
        raise InputError(
            f"the file can't be read to its end ({error}); check that it is whole, and that its "
            "name says how it is compressed"
        ) from None


def _unpacked(stored: BinaryIO, name: str) -> Any:
    if (compression := infer_compression(name)) != "zip":
        return compr[compression](stored, mode="rb")
    # fsspec would take an archive's first member in silence. macOS adds hidden ones.
    members = [entry for entry in ZipFile(stored).namelist() if not re.search(r"/$|(^|/)\.", entry)]
    if len(members) != 1:
        raise InputError(f"the archive holds {len(members)} files; unpack it, and name one of them")
    return compr["zip"](stored, mode="rb", filename=members[0])


def read_delimited(
    pieces: Iterable[str], spec: DataSpec, is_known_name: Callable[[str], bool], keep_empty: bool
) -> Iterator[RawTable]:
    """Yield the rows in batches. The header is the first line that has a known column's name.

    With `keep_empty`, a row of nothing but separators is a row of missing values.
    """
    csv.field_size_limit(max(csv.field_size_limit(), MAX_LINE_CHARACTERS))
    lines = chain.from_iterable(map(io.StringIO, pieces))
    sample = list(islice(lines, _SAMPLED_LINES))
    if sample and (hint := re.fullmatch(r'"?sep=(.)"?\n', sample[0])):  # Excel's own convention.
        sample[0], spec = "\n", replace(spec, separator=spec.separator or hint[1])
    start, separator = _find_header(sample, spec, is_known_name)
    rows = _sample_rows(sample[start:], separator)
    names = _names(rows, spec, is_known_name, line=spec.skip_rows + start + 1)
    if separator == " " and not spec.separator and not all(all(row[:-1]) for row in rows):
        raise InputError(
            "the columns seem to be lined up with spaces; save the file with commas or tabs or, "
            'if two spaces enclose an empty cell, set separator = " "'
        )
    cells = [cell for row in rows[spec.header is not False :] for cell in row]
    spec = replace(spec, separator=separator, decimal=decimal_mark(cells, separator, spec))
    numbered = _split(chain(sample[start:], lines), separator, spec.skip_rows + start)
    for batch in _batches(numbered, names, spec.header is not False, keep_empty):
        yield RawTable(names, [["\0".join(column)] for column in zip(*batch, strict=True)], spec)


def _find_header(
    sample: Sequence[str], spec: DataSpec, is_known_name: Callable[[str], bool]
) -> tuple[int, str]:
    """Return how many lines stand above the table, and its separator."""
    given = "\t" if spec.separator in ("tab", "\\t") else spec.separator
    given = "\t" if given is None and spec.format == "tsv" else given
    filled = [number for number, line in enumerate(sample) if line.strip(_SEPARATORS + "\n")]
    if not filled:
        raise InputError("the file is empty")
    starts = filled[:_MAX_TITLE_LINES] if spec.header is not False else []
    for separator, start in product(given or _SEPARATORS, starts):
        with _closed_quotes():
            names = next(csv.reader(sample[start:], delimiter=separator, skipinitialspace=True))
        if any(map(is_known_name, names)):
            names, *rows = _sample_rows(sample[start:], separator)
            # A title, or a row of data, may happen to hold a known name too.
            fits = rows and mode(map(len, rows)) > 1 and _width(names) >= mode(map(_width, rows))
            if fits and any(is_known_name(n) and not _is_value(n, names, rows) for n in names):
                above = _sample_rows(sample[:start], separator)
                if any(_width(row) >= _width(names) and any(map(is_number, row)) for row in above):
                    raise InputError("rows of data stand above the header; move it, or skip_rows")
                return start, separator
    sniffer, first = csv.Sniffer(), filled[0]
    sniffer.preferred = list(_SEPARATORS)
    top = "".join(sample[first : first + (20 if spec.header is False else 1)])
    if not given and not is_known_name(top):
        with suppress(csv.Error):  # There is one column.
            given = sniffer.sniff(re.sub(r'"[^"]*"|["\']', "x", top), _SEPARATORS).delimiter
    return first, given or ","


def _is_value(cell: str, first: list[str], rows: Sequence[list[str]]) -> bool:
    """Whether a cell of the first row is a number, or recurs in its column."""
    column = first.index(cell)
    recurs = any(row[column : column + 1] == [cell] and row != first for row in rows)
    return bool(cell) and (recurs or is_number(cell))


def _sample_rows(lines: Sequence[str], separator: str) -> list[list[str]]:
    reader = csv.reader(lines, delimiter=separator, skipinitialspace=separator != " ")
    with _closed_quotes():
        return [row for cells in reader if any(row := [cell.strip() for cell in cells])]


@contextmanager
def _closed_quotes() -> Iterator[None]:
    try:
        yield
    except csv.Error as error:
        raise InputError(f"a quote near the top is never closed ({error})") from None


def _width(row: Sequence[str]) -> int:
    """Count the cells up to the last that is not empty."""
    return max((number for number, cell in enumerate(row, start=1) if cell.strip()), default=0)


def _names(
    rows: Sequence[list[str]], spec: DataSpec, is_known_name: Callable[[str], bool], line: int
) -> list[str]:
    if (width := mode(map(len, rows or [[]]))) > MAX_COLUMNS:
        raise InputError(f"{width:,} columns, and the limit is {MAX_COLUMNS:,}; save it as libsvm")
    if spec.header is False:
        return [str(number) for number in range(1, width + 1)]
    if len(rows) < 2:
        raise InputError("the file has a header, but no rows")
    names, *rows = rows
    if len(names) < (filled := mode(map(_width, rows))):
        raise InputError(
            f"line {line} names {_width(names)} columns, but the rows have {filled}; name every "
            "column or, if it is a title, set skip_rows; if numbers have decimal commas, use "
            "another separator"
        )
    is_named = any(is_known_name(name) and not is_number(name) for name in names)
    if spec.header is None and not is_named and any(_is_value(n, names, rows) for n in names):
        no, yes = Setting("header", False), Setting("header", True)
        remedy = f"set {no} and give the target's number, counted from 1, or set {yes}"
        raise UnclearData(f"line {line} looks like data, not column names; {remedy}", [no], [yes])
    return names[: max(_width(names), *map(_width, rows))]


def _split(lines: Iterable[str], separator: str, skipped: int) -> Iterator[tuple[int, list[str]]]:
    """Yield each row with the number of the line on which it starts."""
    # A strict reader finds stray quotes, but would also refuse spaces after a closing one.
    padding = re.compile(rf'(?<!")((?:"")*") +(?={re.escape(separator)}|$)')
    lines = (padding.sub(r"\1", line) if '" ' in line else line for line in lines)
    reader = csv.reader(lines, delimiter=separator, skipinitialspace=separator != " ", strict=True)
    line = skipped + 1
    try:
        for cells in reader:
            yield line, cells
            line = skipped + reader.line_num + 1
    except csv.Error as error:
        raise InputError(
            f"line {line} has a quote out of place, or one that is never closed ({error}); close "
            'it, and write a quote inside a quoted cell as ""'
        ) from None


def _batches(
    rows: Iterator[tuple[int, list[str]]], names: list[str], has_header: bool, keep_empty: bool
) -> Iterator[list[list[str]]]:
    width, batch, max_rows = len(names), list[list[str]](), max(100, _BATCH_CELLS // len(names))
    if has_header:
        next(rows)
    # Rows may well equal a header of numbers.
    repeatable = has_header and not all(map(is_number, names))
    for line, cells in rows:
        text = "".join(cells).strip()
        is_rule = not batch and "--" in text and not text.strip(":- ")  # Under a Markdown header.
        if is_rule or not (text or (keep_empty and len(cells) >= width)):
            continue
        if len(cells) != width and not len(cells) > width >= _width(cells):
            raise InputError(
                f"line {line} ({','.join(cells)[:60]}) has {len(cells)} cells, and the table has "
                f"{width} columns; give every cell, even an empty one, put quotes round any that "
                "holds the separator, or delete the line if it is not data"
            )
        del cells[width:]  # Those after a separator at the end of the line.
        if repeatable and names[-1] in cells[-1] and [c.strip(" \ufeff") for c in cells] == names:
            raise InputError(f"line {line} repeats the header; delete it")
        if len(batch) >= max_rows:
            yield batch
            batch = []
        batch.append(cells)
    label, *others = batch[-1] if batch else [""]
    is_total = re.fullmatch(r"(?i)\s*(grand )?(totals?|sum):?\s*", label)
    is_footer = re.search(r"\w\s+\w|```", label) and others and not any(others) and not keep_empty
    if (is_total or is_footer) and [row[0] for row in batch].count(label) == 1:
        raise InputError(f'the last row, "{label[:60]}", looks like totals or a footer; delete it')
    yield batch or [[""] * width]
