"""The keys of `[data]` that settle a doubt about a file, in forms that can be pasted."""

import json
from collections.abc import Sequence
from typing import Any, NamedTuple

from throughput.errors import InputError

_MAX_PROBLEMS_SHOWN = 5
_MAX_SETTINGS_CHARACTERS = 600


class Setting(NamedTuple):
    key: str
    value: Any

    def __str__(self) -> str:
        """Return a line of TOML. JSON writes these values in the same way."""
        line = f"{self.key} = {json.dumps(self.value, ensure_ascii=False)}"
        return "".join(char if char.isprintable() else f"\\U{ord(char):08x}" for char in line)


class UnclearData(InputError):
    """A file could be misread. `needed` are the likeliest remedy, and `others` the alternatives."""

    def __init__(
        self, message: str, needed: Sequence[Setting] = (), others: Sequence[Setting] = ()
    ) -> None:
        super().__init__(message)
        self.needed, self.others = needed, others


def combined(errors: Sequence[UnclearData], given: dict[str, Any]) -> UnclearData:
    """Return one error for several columns. Its lists include what the user has `given`."""
    needed: list[Setting] = []
    settled = 0
    for error in errors:
        more = _merged([*needed, *error.needed], {})
        if settled and sum(len(str(setting)) for setting in more) > _MAX_SETTINGS_CHARACTERS:
            break
        needed = more
        settled += 1
    needed = _merged(needed, given)
    lines = [str(error) for error in errors[:_MAX_PROBLEMS_SHOWN]]
    if len(errors) > len(lines):
        lines.append(f"{len(errors):,} columns are in doubt in all.")
    if needed and needed != list(errors[0].needed):
        which = "each" if settled == len(errors) else f"each of the first {settled}"
        lines += [f"If the first remedy for {which} is right, [data] needs:", *map(str, needed)]
    return UnclearData("\n".join(lines), needed, errors[0].others)


def _merged(settings: Sequence[Setting], given: dict[str, Any]) -> list[Setting]:
    """Join the lists of the same key. Of other values, the first counts."""
    values: dict[str, Any] = {}
    for key, value in settings:
        if isinstance(value, list):
            values[key] = list(dict.fromkeys([*values.get(key, given.get(key, ())), *value]))
        else:
            values.setdefault(key, value)
    return [Setting(*pair) for pair in values.items()]
