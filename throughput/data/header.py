"""Finds a delimited file's header and its separator, from the first lines.

`spec` is the user's `[data]` settings, in which `header` is True, False, or None to detect one.
`is_known_name` says whether a cell names a column that is expected, such as the target.
"""

import csv
import re
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from itertools import pairwise, product
from statistics import mode

from throughput.data.cells import is_number
from throughput.data.remedies import Setting, UnclearData
from throughput.errors import InputError
from throughput.records.experiment import DataSpec

MAX_COLUMNS = 20_000
# In order of preference: decimal commas make "," look right in a file that uses ";".
_SEPARATORS = "\t;|, "
_MAX_TITLE_LINES = 100
_MIN_YEARS = 3
_YEAR = re.compile(r"(1[89]|2[01])\d\d")
# With no header to show the separator, it is guessed from this many lines.
_SNIFFED_LINES = 20


def find_header(
    sample: Sequence[str], spec: DataSpec, is_known_name: Callable[[str], bool]
) -> tuple[int, str]:
    """Return how many of a file's first lines stand above the table, and the table's separator.

    The header is a line with the name of an expected column, which `is_known_name` recognises. If
    there is none, the table starts at the first line that is not blank.
    """
    users_separator = _users_separator(spec)
    non_blank = [number for number, line in enumerate(sample) if line.strip(_SEPARATORS + "\n")]
    if not non_blank:
        raise InputError("the file is empty")

    possible_starts = non_blank[:_MAX_TITLE_LINES] if spec.header is not False else []
    for separator, start in product(users_separator or _SEPARATORS, possible_starts):
        header = _header_of(sample[start:], separator, is_known_name)
        if header:
            _refuse_data_above(header, sample_rows(sample[:start], separator))
            return start, separator

    start = non_blank[0]
    line_count = _SNIFFED_LINES if spec.header is False else 1
    top = "".join(sample[start : start + line_count])
    if users_separator or is_known_name(top):  # A line that is one name has no separator to find.
        return start, users_separator or ","
    return start, _sniff_separator(top)


def _users_separator(spec: DataSpec) -> str | None:
    """Return the separator that the user's options name, if any."""
    if spec.separator in ("tab", "\\t") or (spec.separator is None and spec.format == "tsv"):
        return "\t"
    return spec.separator


def _header_of(
    lines: Sequence[str], separator: str, is_known_name: Callable[[str], bool]
) -> list[str] | None:
    """Return the cells of the first line if it names an expected column and heads the rest."""
    with _closed_quotes():
        names = next(csv.reader(lines, delimiter=separator, skipinitialspace=True))
    if not any(map(is_known_name, names)):
        return None

    # A title, or a row of data, may happen to hold a known name too.
    names, *rows = sample_rows(lines, separator)
    if not rows or mode(map(len, rows)) <= 1:
        return None
    if width_of_row(names) < mode(map(width_of_row, rows)):
        return None
    is_header = any(_is_heading(name, names, rows) for name in names if is_known_name(name))
    return names if is_header else None


def _refuse_data_above(header: list[str], rows_above: Sequence[list[str]]) -> None:
    """Raise if a row above the header looks like data: it is as wide, and has a number."""
    for row in rows_above:
        if width_of_row(row) >= width_of_row(header) and any(map(is_number, row)):
            raise InputError("rows of data stand above the header; move it, or skip_rows")


def _sniff_separator(text: str) -> str:
    """Guess the separator of some lines. It is a comma if they show none."""
    sniffer = csv.Sniffer()
    sniffer.preferred = list(_SEPARATORS)
    # Quoted text is masked, so that a separator inside it does not count.
    without_quotes = re.sub(r'"[^"]*"|["\']', "x", text)
    try:
        return sniffer.sniff(without_quotes, _SEPARATORS).delimiter or ","
    except csv.Error:  # There is one column.
        return ","


def _is_heading(cell: str, first_row: list[str], rows: Sequence[list[str]]) -> bool:
    """Whether a cell of the first row looks like a column's name, given the `rows` below it."""
    return cell in _years_in(first_row) or not _is_value(cell, first_row, rows)


def _years_in(row: Sequence[str]) -> list[str]:
    """Return a row's numbers if they are evenly spaced years, as the names of columns may be."""
    numbers = [cell for cell in row if is_number(cell)]
    if len(numbers) < _MIN_YEARS or not all(map(_YEAR.fullmatch, numbers)):
        return []
    steps = {int(later) - int(earlier) for earlier, later in pairwise(numbers)}
    return numbers if len(steps) == 1 and 0 not in steps else []


def _is_value(cell: str, first_row: list[str], rows: Sequence[list[str]]) -> bool:
    """Whether a cell of the first row looks like data: it is a number, or recurs in its column."""
    column = first_row.index(cell)
    recurs = any(column < len(row) and row[column] == cell and row != first_row for row in rows)
    return bool(cell) and (recurs or is_number(cell))


def sample_rows(lines: Sequence[str], separator: str) -> list[list[str]]:
    """Split a file's first lines into rows of stripped cells, and leave out the blank rows."""
    reader = csv.reader(lines, delimiter=separator, skipinitialspace=separator != " ")
    rows = []
    with _closed_quotes():
        for cells in reader:
            row = [cell.strip() for cell in cells]
            if any(row):
                rows.append(row)
    return rows


@contextmanager
def _closed_quotes() -> Iterator[None]:
    """Report an error of `csv` in the block as its likely cause, a quote that is left open."""
    try:
        yield
    except csv.Error as error:
        raise InputError(f"a quote near the top is never closed ({error})") from None


def width_of_row(row: Sequence[str]) -> int:
    """Count the cells up to the last that is not empty."""
    for width in range(len(row), 0, -1):
        if row[width - 1].strip():
            return width
    return 0


def column_names(
    rows: Sequence[list[str]], spec: DataSpec, is_known_name: Callable[[str], bool], line: int
) -> list[str]:
    """Return the names of a table's columns, from its first rows. With no header, they are numbers.

    A header that is too short, or that looks like data, is refused. `line` is its number in the
    file, and `is_known_name` recognises the name of an expected column.
    """
    width = mode(map(len, rows)) if rows else 0
    if width > MAX_COLUMNS:
        raise InputError(f"{width:,} columns, and the limit is {MAX_COLUMNS:,}; save it as libsvm")
    if spec.header is False:
        return [str(number) for number in range(1, width + 1)]
    if len(rows) < 2:
        raise InputError("the file has a header, but no rows")

    names, *rows = rows
    filled = mode(map(width_of_row, rows))
    if len(names) < filled:
        raise InputError(
            f"line {line} names {width_of_row(names)} columns, but the rows have {filled}; name "
            "every column or, if it is a title, set skip_rows; if numbers have decimal commas, use "
            "another separator"
        )

    known_names = (name for name in names if is_known_name(name))
    is_named = any(not is_number(name) or name in _years_in(names) for name in known_names)
    if spec.header is None and not is_named and any(_is_value(name, names, rows) for name in names):
        no_header = Setting("header", False)
        has_header = Setting("header", True)
        remedy = (
            f"set {no_header} and give the target's number, counted from 1, or set {has_header}"
        )
        raise UnclearData(
            f"line {line} looks like data, not column names; {remedy}", [no_header], [has_header]
        )

    # Separators at the ends of the lines make further columns, with no name and no values.
    used_width = max(width_of_row(names), *map(width_of_row, rows))
    return names[:used_width]
