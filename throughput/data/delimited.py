"""Splits delimited text into columns. Rows that are not data, or are not whole, are refused."""

import csv
import io
import re
from collections.abc import Callable, Iterable, Iterator, Sequence
from itertools import chain
from statistics import mode

from msgspec.structs import replace

from throughput.data.cells import decimal_mark, is_number
from throughput.data.columns import RawTable
from throughput.data.header import column_names, find_header, sample_rows, width_of_row
from throughput.data.scan import Scanner, TableForm
from throughput.data.text import MAX_LINE_CHARACTERS
from throughput.data.text_columns import column_of
from throughput.errors import InputError
from throughput.records.experiment import DataSpec

# The top of a file is this many lines or, of a wide one, this many characters and a few rows.
_SAMPLED_LINES = 500
_SAMPLED_CHARACTERS = 250_000
_MIN_SAMPLED_LINES = 20
_BATCH_CELLS = 100_000


def read_delimited(
    pieces: Iterable[str], spec: DataSpec, is_known_name: Callable[[str], bool], keep_empty: bool
) -> Iterator[RawTable]:
    """Yield the rows in batches. The header is the first line that has a known column's name.

    With `keep_empty`, a row of nothing but separators is a row of missing values.
    """
    csv.field_size_limit(max(csv.field_size_limit(), MAX_LINE_CHARACTERS))
    sample, pieces = _take_sample(iter(pieces))
    if sample and (hint := re.fullmatch(r'"?sep=(.)"?\n', sample[0])):  # Excel's own convention.
        sample[0] = "\n"
        spec = replace(spec, separator=spec.separator or hint[1])
    start, separator = find_header(sample, spec, is_known_name)
    rows = sample_rows(sample[start:], separator)
    names = column_names(rows, spec, is_known_name, line=spec.skip_rows + start + 1)
    if separator == " " and not spec.separator and not all(all(row[:-1]) for row in rows):
        raise InputError(
            "the columns seem to be lined up with spaces; save the file with commas or tabs or, "
            'if two spaces enclose an empty cell, set separator = " "'
        )
    if spec.header is not False:
        del rows[0]
        _, header = next(_split(sample[start:], separator, spec.skip_rows + start))
        start += 1 + "".join(header).count("\n")
    decimal = decimal_mark(list(chain.from_iterable(rows)), separator, spec)
    spec = replace(spec, separator=separator, decimal=decimal)

    pieces = filter(None, chain(["".join(sample[start:])], pieces))
    scanned_lines = 0
    if len(names) > 1 and separator != " " and not _is_rule("".join(rows[0])):
        cells = max(len(names), mode(map(len, rows)))
        form = TableForm(names, cells, separator, decimal, _number_columns(names, rows))
        scanner = Scanner(pieces, form)
        for columns in scanner.chunks():
            yield RawTable(names, [[part] for part in columns], spec)
        scanned_lines = scanner.lines
        pieces = scanner.rest()
    lines = chain.from_iterable(map(io.StringIO, pieces))
    numbered = _split(lines, separator, spec.skip_rows + start + scanned_lines)
    for batch in _batches(numbered, names, spec, keep_empty, is_whole_table=not scanned_lines):
        empty_rows = sum(not "".join(row).strip() for row in batch) if keep_empty else 0
        yield RawTable(names, list(map(column_of, zip(*batch, strict=True))), spec, empty_rows)


def _take_sample(pieces: Iterator[str]) -> tuple[list[str], Iterator[str]]:
    """Return the first lines, and the rest of the text."""
    sample: list[str] = []
    characters = 0
    is_in_quotes = False
    for piece in pieces:
        text = io.StringIO(piece)
        for line in text:
            sample.append(line)
            characters += len(line)
            is_enough = characters >= _SAMPLED_CHARACTERS and len(sample) >= _MIN_SAMPLED_LINES
            is_in_quotes ^= bool(line.count('"') % 2)
            if (is_enough and not is_in_quotes) or len(sample) == _SAMPLED_LINES:
                return sample, chain([text.read()], pieces)
    return sample, pieces


def _number_columns(names: Sequence[str], rows: Sequence[list[str]]) -> list[int]:
    """Return the positions of the columns that have only numbers and gaps in some rows."""
    whole_rows = (row for row in rows if len(row) >= len(names))
    columns = zip(range(len(names)), *whole_rows, strict=False)
    return [place for place, *cells in columns if all(map(is_number, {*cells} - {"", "NA"}))]


def _is_rule(text: str) -> bool:
    """Whether a row is the dashes under a Markdown header."""
    return "--" in text and not text.strip(":- ")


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
    rows: Iterator[tuple[int, list[str]]],
    names: list[str],
    spec: DataSpec,
    keep_empty: bool,
    is_whole_table: bool,
) -> Iterator[list[list[str]]]:
    width = len(names)
    max_rows = max(100, _BATCH_CELLS // width)
    batch: list[list[str]] = []
    # Rows may well equal a header of numbers.
    repeatable = spec.header is not False and not all(map(is_number, names))
    for line, cells in rows:
        text = "".join(cells).strip()
        is_rule = is_whole_table and not batch and _is_rule(text)
        if is_rule or not (text or (keep_empty and len(cells) >= width)):
            continue
        if len(cells) != width and not len(cells) > width >= width_of_row(cells):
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
    if batch or is_whole_table:
        yield batch or [[""] * width]
