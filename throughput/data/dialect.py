"""Works out a delimited file's separator, header and decimal mark from its first rows.

What the rows settle is used. What they leave open is refused, with the option that settles it.
"""

import csv
import re
from collections import Counter
from collections.abc import Sequence
from typing import Literal, NamedTuple

from msgspec.structs import replace

from throughput.data.columns import folded
from throughput.errors import InputError
from throughput.records.experiment import DataSpec

# In order of preference: decimal commas make "," look consistent in a file that uses ";".
_SEPARATORS = ("\t", ";", "|", ",")
_NUMBER = re.compile(r"[-+]?(\d+[.,]?\d*|[.,]\d+)([eE][-+]?\d+)?")


class _Row(NamedTuple):
    end_line: int
    cells: list[str]


class Dialect(NamedTuple):
    """`spec` has the separator and the decimal mark filled in. Data begins after `skip_lines`."""

    spec: DataSpec
    names: list[str]
    skip_lines: int


def sniff(lines: Sequence[str], spec: DataSpec) -> Dialect:
    hint = re.fullmatch(r'"?sep=(.)"?\n', lines[0]) if lines else None  # Excel's own convention.
    if hint:
        lines = ["\n", *lines[1:]]
    separator = _given_separator(spec) or (hint[1] if hint else _find_separator(lines))
    if not (rows := _split(lines, separator)):
        raise InputError("the file is empty")
    width = _usual_width(rows)
    if separator == " " and not spec.separator and not all(all(r.cells[:-1]) for r in rows):
        raise InputError(
            "the columns seem to be lined up with spaces; save the file with commas or tabs or, "
            'if two spaces enclose an empty cell, set separator = " "'
        )
    if width == 1:
        raise InputError(
            "the file has one column, and a model needs a target and a feature; "
            'if it has more, set separator, as in separator = ";"'
        )

    if spec.header is False:
        names, skip_lines = [str(number) for number in range(1, width + 1)], int(bool(hint))
    else:
        _check_header(rows, spec)
        header, *rows = rows
        names, skip_lines = header.cells + [""] * (width - len(header.cells)), header.end_line
    if not rows:
        raise InputError("the file has a header, but no rows")
    spec = replace(spec, separator=separator)
    return Dialect(replace(spec, decimal=_find_decimal(rows, spec)), names, skip_lines)


def _given_separator(spec: DataSpec) -> str | None:
    separator = "\t" if spec.separator in ("tab", "\\t") else spec.separator
    if separator is not None and (len(separator) != 1 or separator in '"\n\r'):
        raise InputError(f'separator: "{separator}" is not one character; write one like ";"')
    return separator or ("\t" if spec.format == "tsv" else None)


def _split(lines: Sequence[str], separator: str) -> list[_Row]:
    reader = csv.reader(lines, delimiter=separator, skipinitialspace=separator != " ")
    try:
        rows = [_Row(reader.line_num, [cell.strip() for cell in cells]) for cells in reader]
    except csv.Error as error:
        raise InputError(f"line {reader.line_num}: {error}; is a quote left open?") from None
    return [row for row in rows if any(row.cells)]


def _usual_width(rows: Sequence[_Row]) -> int:
    counts = Counter(len(row.cells) for row in rows)
    return max(counts, key=lambda width: (counts[width], width))


def _find_separator(lines: Sequence[str]) -> str:
    def consistent_rows(separator: str) -> int:
        try:
            rows = _split(lines, separator)
        except InputError:  # With the wrong separator, a wide row is one overlong cell.
            return 0
        width = _usual_width(rows) if rows else 1
        return sum(len(row.cells) == width for row in rows) if width > 1 else 0

    best = max(_SEPARATORS, key=consistent_rows)
    return best if consistent_rows(best) else " "


def _check_header(rows: Sequence[_Row], spec: DataSpec) -> None:
    first = rows[0]
    rest = [row for row in rows if row.cells != first.cells]
    line = first.end_line + spec.skip_rows

    def is_value(row: _Row, at: int) -> bool:
        cell = row.cells[at]
        recurs = any(o.cells[at : at + 1] == [cell] and o.cells != row.cells for o in rows)
        return bool(cell and (recurs or _NUMBER.fullmatch(cell)))

    def names_target(row: _Row) -> bool:
        wanted = folded(spec.target) if isinstance(spec.target, str) else None
        return any(folded(c) == wanted and not is_value(row, at) for at, c in enumerate(row.cells))

    def filled(row: _Row) -> int:
        return max(at for at, cell in enumerate(row.cells, start=1) if cell)

    width = Counter(map(filled, rows)).most_common(1)[0][0]
    named = names_target(first)
    if not named or filled(first) < width:
        header = next((row for row in rest[:30] if names_target(row)), None)
        if not header and filled(first) <= width / 2:
            header = next(row for row in rest if filled(row) >= width)
        if header:
            raise InputError(
                f"line {line} looks like a title above the header; "
                f"set skip_rows = {header.end_line - 1 + spec.skip_rows}"
            )
    if filled(first) < width and len(first.cells) < width:
        raise InputError(
            f"the header on line {line} names {filled(first)} columns, but the rows have {width}; "
            "name every column or, if numbers have decimal commas, use another separator"
        )
    looks_like_data = any(is_value(first, at) for at in range(len(first.cells)))
    if spec.header is None and not named and looks_like_data:
        raise InputError(
            f"line {line} looks like data, not column names; set header = false and give the "
            "target's number, counted from 1, or set header = true"
        )


def _find_decimal(rows: Sequence[_Row], spec: DataSpec) -> Literal[".", ","] | None:
    if spec.decimal and spec.decimal == spec.thousands:
        raise InputError("decimal and thousands are the same mark; change one of them")
    if spec.decimal or spec.thousands in (".", ","):
        return spec.decimal or ("," if spec.thousands == "." else ".")
    numbers = [cell for row in rows for cell in row.cells if _NUMBER.fullmatch(cell)]
    unsure = [cell for cell in numbers if re.fullmatch(r"[-+]?[1-9]\d{0,2}[.,]\d{3}", cell)]
    marks = {mark for cell in set(numbers) - set(unsure) for mark in ".," if mark in cell}
    if marks == {","}:
        return ","
    if not marks and spec.separator == ";" and (dotted := [c for c in unsure if "." in c]):
        raise InputError(
            f'"{dotted[0]}" may be a fraction or a number in the thousands; '
            'set decimal = "." or thousands = "."'
        )
    return None
