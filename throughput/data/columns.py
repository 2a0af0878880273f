"""A parsed column, and the matching of the names that users type against a table's."""

import re
import unicodedata
from collections.abc import Sequence
from dataclasses import dataclass, replace
from typing import Self

import numpy as np

from throughput.errors import InputError, suggest
from throughput.records.manifest import ColumnType


@dataclass(frozen=True)
class Values:
    """Floats with NaN for missing or, if categorical, codes into sorted `levels` with -1."""

    name: str
    type: ColumnType
    array: np.ndarray
    levels: Sequence[str] = ()

    @property
    def missing(self) -> np.ndarray:
        return self.array < 0 if self.type == "categorical" else np.isnan(self.array)

    def where(self, keep: np.ndarray) -> Self:
        """Keep some rows, and only the levels that occur in them."""
        array = self.array[keep]
        if self.type != "categorical":
            return replace(self, array=array)
        used = np.bincount(array + 1, minlength=len(self.levels) + 1)[1:] > 0
        codes = np.append(np.cumsum(used) - 1, -1).astype(np.int32)
        levels = [level for level, occurs in zip(self.levels, used, strict=True) if occurs]
        return replace(self, array=codes[array], levels=levels)


def folded(name: str) -> str:
    """Reduce a name to what people mean by it: any case, spacing or Unicode composition."""
    return " ".join(unicodedata.normalize("NFKC", name).casefold().replace("_", " ").split())


def find_column(names: Sequence[str], wanted: str | int, key: str) -> int:
    """Return the position of a column given by name, or by its number from 1."""
    text = str(wanted).strip()
    matches = [at for at, name in enumerate(names) if name == text] or [
        at for at, name in enumerate(names) if folded(name) == folded(text)
    ]
    if isinstance(wanted, int) or (not matches and re.fullmatch(r"[0-9]{1,9}", text)):
        if not 1 <= int(text) <= len(names):
            raise InputError(f"{key}: there is no column {text}; they run from 1 to {len(names)}")
        return int(text) - 1
    if not matches:
        raise InputError(f'{key}: there is no column "{text}"; {suggest(text, names)}')
    if len(matches) > 1:
        numbers = " and ".join(str(at + 1) for at in matches)
        raise InputError(f'{key}: columns {numbers} are all called "{text}"; give its number')
    return matches[0]
