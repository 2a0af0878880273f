"""The keys of `[data]` that settle a doubt about a file, in forms that can be pasted."""

import json
from collections.abc import Sequence
from typing import Any, NamedTuple

from throughput.errors import InputError

_MAX_PROBLEMS_SHOWN = 20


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
    values: dict[str, Any] = {}
    for key, value in (setting for error in errors for setting in error.needed):
        if isinstance(value, list):
            value = list(dict.fromkeys([*values.get(key, given.get(key, ())), *value]))
        values[key] = value
    needed = [Setting(*pair) for pair in values.items()]
    lines = [str(error) for error in errors[:_MAX_PROBLEMS_SHOWN]]
    if needed and needed != list(errors[0].needed):
        lines += ["If the first remedy for each is right, [data] needs:", *map(str, needed)]
    return UnclearData("\n".join(lines), needed, errors[0].others)
