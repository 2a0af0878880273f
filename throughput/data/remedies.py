"""The keys of `[data]` that settle a doubt about a file, in forms that can be pasted."""

import json
import shlex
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

    def as_options(self) -> str:
        """Return the same setting for a command line."""
        option = self.key.replace("_", "-")
        if isinstance(self.value, bool):
            return f"--{option}" if self.value else f"--no-{option}"
        values = self.value if isinstance(self.value, list) else [self.value]
        return " ".join(f"--{option} {_for_shell(str(value))}" for value in values)


class UnclearData(InputError):
    """A file could be misread. `needed` are the likeliest remedy, and `others` the alternatives."""

    def __init__(
        self, message: str, needed: Sequence[Setting] = (), others: Sequence[Setting] = ()
    ) -> None:
        super().__init__(message)
        self.needed, self.others = needed, others


def _for_shell(text: str) -> str:
    """A control character can't be shown, so it is written as bash and zsh escape it."""
    if text.isprintable():
        return shlex.quote(text)
    return "$'" + "".join(f"\\x{byte:02x}" for byte in text.encode(errors="replace")) + "'"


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
