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
    """`numbers` is None unless each cell is empty, NA, or a number with the mark `decimal`."""

    rows: int
    numbers: np.ndarray | None
    decimal: str | None
    read_texts: Callable[[], Distinct]


Part = str | Scanned


def column_of(cells: Iterable[str]) -> list[Part]:
    return ["\0".join(cells)]


def count_cells(parts: Sequence[Part]) -> int:
    return sum(part.count("\0") + 1 if isinstance(part, str) else part.rows for part in parts)


def cells_of(parts: Sequence[Part]) -> list[str]:
    codes, texts = distinct_texts(parts)
    return [texts[code] for code in codes.tolist()]


def distinct_texts(parts: Sequence[Part]) -> Distinct:
    positions: dict[str, int] = defaultdict(count().__next__)  # A new text gets the next number.

    def positions_of(texts: Iterable[str]) -> np.ndarray:
        return np.fromiter(map(positions.__getitem__, texts), np.int32)

    codes = []
    for part in parts:
        if isinstance(part, str):
            codes.append(positions_of(part.split("\0")))
        else:
            own = part.read_texts()
            codes.append(positions_of(own.texts)[own.codes])
    return Distinct(np.concatenate(codes), list(positions))


def plain_numbers(parts: Sequence[Part], decimal: str | None) -> np.ndarray | None:
    """Read a column that leaves no doubt without listing its distinct values, or return None."""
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
    fraction = rf"(?:[{decimal}][0-9]++)?(?:[eE][-+]?[0-9]++)?" if decimal else ""
    plain = rf"(?:(?:-?(?:0|[1-9][0-9]{{0,14}}+){fraction}|NA|)\0)*+"
    if not re.fullmatch(plain, joined + "\0"):
        return None
    cells = joined.replace(",", ".").replace("NA", "").split("\0")
    return np.array([float(cell or "nan") for cell in cells])
