"""Splits delimited text into columns. Rows that are not data, or are not whole, are refused.

`spec` is the user's `[data]` settings, which say how to read the data. A `RawTable` is a batch of
columns whose types are yet to be decided.
"""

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
_MIN_BATCH_ROWS = 100


def read_delimited(
    pieces: Iterable[str], spec: DataSpec, is_known_name: Callable[[str], bool], keep_empty: bool
) -> Iterator[RawTable]:
    """Yield a delimited file's rows in batches, from `pieces` of its text that end with a line.

    `is_known_name` says whether a cell names an expected column, such as the target. The header is
    the first line that has one. With `keep_empty`, a row of nothing but separators is a row of
    missing values, so that each row of a file gets a prediction.
    """
    csv.field_size_limit(max(csv.field_size_limit(), MAX_LINE_CHARACTERS))
    sample, pieces = _take_sample(iter(pieces))
    # By Excel's convention, a first line such as "sep=;" names the separator.
    hint = re.fullmatch(r'"?sep=(.)"?\n', sample[0]) if sample else None
    if hint:
        sample[0] = "\n"
        spec = replace(spec, separator=spec.separator or hint[1])

    start, separator = find_header(sample, spec, is_known_name)
    rows = sample_rows(sample[start:], separator)
    names = column_names(rows, spec, is_known_name, line=spec.skip_rows + start + 1)
    if separator == " " and not spec.separator and any("" in row[:-1] for row in rows):
        raise InputError(
            "the columns seem to be lined up with spaces; save the file with commas or tabs or, "
            'if two spaces enclose an empty cell, set separator = " "'
        )
    if spec.header is not False:
        del rows[0]
        _, header = next(_numbered_rows(sample[start:], separator, spec.skip_rows + start))
        start += 1 + "".join(header).count("\n")  # A quoted name may span lines.
    decimal = decimal_mark(list(chain.from_iterable(rows)), separator, spec)
    spec = replace(spec, separator=separator, decimal=decimal)

    # For speed, `Scanner` reads a large file with DuckDB, up to the first unusual part.
    pieces = chain(["".join(sample[start:])], pieces)
    pieces = (piece for piece in pieces if piece)
    scanned_lines = 0
    if len(names) > 1 and separator != " " and not _is_markdown_rule("".join(rows[0])):
        cells_per_row = max(len(names), mode(map(len, rows)))
        form = TableForm(names, cells_per_row, separator, decimal, _number_columns(names, rows))
        scanner = Scanner(pieces, form)
        for columns in scanner.chunks():
            yield RawTable(names, [[part] for part in columns], spec)
        scanned_lines = scanner.lines
        pieces = scanner.rest()

    # Python's `csv` reads the rest, and can name the line that is at fault.
    lines = chain.from_iterable(map(io.StringIO, pieces))
    numbered = _numbered_rows(lines, separator, spec.skip_rows + start + scanned_lines)
    for batch in _batches(numbered, names, spec, keep_empty, is_whole_table=not scanned_lines):
        empty_rows = sum(not "".join(row).strip() for row in batch) if keep_empty else 0
        batch_columns = [column_of(cells) for cells in zip(*batch, strict=True)]
        yield RawTable(names, batch_columns, spec, empty_rows)


def _take_sample(pieces: Iterator[str]) -> tuple[list[str], Iterator[str]]:
    """Return the first lines of a text, to find the table's form in, and the pieces after them."""
    sample: list[str] = []
    characters = 0
    is_in_quotes = False
    for piece in pieces:
        text = io.StringIO(piece)
        for line in text:
            sample.append(line)
            characters += len(line)
            is_enough = characters >= _SAMPLED_CHARACTERS and len(sample) >= _MIN_SAMPLED_LINES
            if line.count('"') % 2:
                is_in_quotes = not is_in_quotes
            if (is_enough and not is_in_quotes) or len(sample) == _SAMPLED_LINES:
                return sample, chain([text.read()], pieces)
    return sample, pieces


def _number_columns(names: Sequence[str], rows: Sequence[list[str]]) -> list[int]:
    """Return the positions of the columns that have only numbers and gaps in these rows.

    A gap is an empty cell or "NA". DuckDB tries to parse these columns as numbers.
    """
    whole_rows = [row for row in rows if len(row) >= len(names)]
    positions = []
    for position in range(len(names)):
        cells = {row[position] for row in whole_rows} - {"", "NA"}
        if all(map(is_number, cells)):
            positions.append(position)
    return positions


def _is_markdown_rule(text: str) -> bool:
    """Whether a row, with its cells joined, is the line of dashes under a Markdown header."""
    return "--" in text and not text.strip(":- ")


def _numbered_rows(
    lines: Iterable[str], separator: str, skipped: int
) -> Iterator[tuple[int, list[str]]]:
    """Split lines into rows, and yield the number of each row's first line with its cells.

    `skipped` is how many of the file's lines come before these.
    """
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
    """Gather numbered rows into batches, each row with one cell for each of the column `names`.

    Blank rows are skipped, but with `keep_empty` not those that have all their separators. A row of
    the wrong width, a repeated header and a footer are refused. `is_whole_table` says that no rows
    came before these, so at least one batch is yielded, if only of one empty row.
    """
    width = len(names)
    max_rows = max(_MIN_BATCH_ROWS, _BATCH_CELLS // width)
    # Rows may well equal a header of numbers.
    checks_repeats = spec.header is not False and not all(map(is_number, names))

    batch: list[list[str]] = []
    for line, cells in rows:
        text = "".join(cells).strip()
        if is_whole_table and not batch and _is_markdown_rule(text):
            continue
        if not text and not (keep_empty and len(cells) >= width):
            continue

        # `width_of_row` does not count the empty cells at a row's end.
        if len(cells) < width or (len(cells) > width and width_of_row(cells) > width):
            raise InputError(
                f"line {line} ({','.join(cells)[:60]}) has {len(cells)} cells, and the table has "
                f"{width} columns; give every cell, even an empty one, put quotes round any that "
                "holds the separator, or delete the line if it is not data"
            )
        del cells[width:]  # Those after a separator at the end of the line.
        may_be_header = checks_repeats and names[-1] in cells[-1]  # A quick test, for every row.
        if may_be_header and [cell.strip(" \ufeff") for cell in cells] == names:
            raise InputError(f"line {line} repeats the header; delete it")

        if len(batch) >= max_rows:
            yield batch
            batch = []
        batch.append(cells)

    if batch:
        _refuse_footer(batch, keep_empty)
        yield batch
    elif is_whole_table:
        yield [[""] * width]


def _refuse_footer(last_rows: list[list[str]], keep_empty: bool) -> None:
    """Raise if a table ends with a row of totals or, unless `keep_empty`, with a remark.

    A row whose first cell also begins another of the `last_rows` is taken for data.
    """
    label, *other_cells = last_rows[-1]
    is_total = re.fullmatch(r"(?i)\s*(grand )?(totals?|sum):?\s*", label)
    is_alone = other_cells and not any(other_cells)
    is_remark = re.search(r"\w\s+\w|```", label) and is_alone and not keep_empty
    if (is_total or is_remark) and [row[0] for row in last_rows].count(label) == 1:
        raise InputError(f'the last row, "{label[:60]}", looks like totals or a footer; delete it')
