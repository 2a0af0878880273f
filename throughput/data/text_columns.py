"""A column of a delimited file before it is typed: a list of parts, each with some rows' cells.

A part is either one text with NUL between its cells, which takes a tenth of the memory of a
string for each, or what DuckDB has made of a chunk of the file.
"""

import re
from collections import defaultdict
from collections.abc import Callable, Iterable, Sequence
from itertools import count
from typing import NamedTuple

import numpy as np


class Distinct(NamedTuple):
    """The distinct texts in the order of their first rows, and each row's position among them."""

    codes: np.ndarray
    texts: Sequence[str]


class Scanned(NamedTuple):
    """A part of a column: what DuckDB has read of it in one chunk of the file.

    `numbers` is None unless each cell is empty, NA, or a number with the mark `decimal`.
    `read_texts` returns the cells as text, for which it may read the chunk again.
    """

    rows: int
    numbers: np.ndarray | None
    decimal: str | None
    read_texts: Callable[[], Distinct]


Part = str | Scanned


def column_of(cells: Iterable[str]) -> list[Part]:
    """Return a column of one part, which holds these cells."""
    return ["\0".join(cells)]


def count_cells(parts: Sequence[Part]) -> int:
    return sum(part.count("\0") + 1 if isinstance(part, str) else part.rows for part in parts)


def cells_of(parts: Sequence[Part]) -> list[str]:
    """Return the text of each row of a column."""
    codes, texts = distinct_texts(parts)
    return [texts[code] for code in codes.tolist()]


def distinct_texts(parts: Sequence[Part]) -> Distinct:
    """Return a column's distinct texts over all its parts, and each row's position among them."""
    positions: dict[str, int] = defaultdict(count().__next__)  # A new text gets the next number.

    def positions_of(texts: Iterable[str]) -> np.ndarray:
        return np.fromiter(map(positions.__getitem__, texts), np.int32)

    codes = []
    for part in parts:
        if isinstance(part, str):
            codes.append(positions_of(part.split("\0")))
        else:
            in_part = part.read_texts()
            codes.append(positions_of(in_part.texts)[in_part.codes])
    return Distinct(np.concatenate(codes), list(positions))


def plain_numbers(parts: Sequence[Part], decimal: str | None) -> np.ndarray | None:
    """Return a column as floats if every cell is a plain number or missing, and otherwise None.

    This is the quick way to read a column, since it does not list the distinct values.
    """
    arrays = []
    for part in parts:
        if isinstance(part, str):
            numbers = _numbers_in(part, decimal)
        else:
            numbers = part.numbers if part.decimal in (None, decimal) else None
        if numbers is None:
            return None
        arrays.append(numbers)
    return np.concatenate(arrays)


def _numbers_in(joined: str, decimal: str | None) -> np.ndarray | None:
    """Parse cells that are joined by NUL, or return None unless each is empty, NA or a number.

    A leading zero, or over 15 whole digits, makes a cell a code and not a number. If the `decimal`
    mark is None, and so in doubt, only integers count.
    """
    integer = r"-?(?:0|[1-9][0-9]{0,14}+)"
    fraction = rf"(?:[{decimal}][0-9]++)?(?:[eE][-+]?[0-9]++)?" if decimal else ""
    plain_cells = rf"(?:(?:{integer}{fraction}|NA|)\0)*+"
    if not re.fullmatch(plain_cells, joined + "\0"):
        return None
    cells = joined.replace(",", ".").replace("NA", "").split("\0")
    return np.array([float(cell or "nan") for cell in cells])
