"""The keys of `[data]` that settle a doubt about a file, in forms that can be pasted.

`[data]` is the section of the user's TOML file that says how to read the data.
"""

import json
from collections.abc import Sequence
from typing import Any, NamedTuple

from throughput.errors import InputError

_MAX_PROBLEMS_SHOWN = 5
_MAX_SETTINGS_CHARACTERS = 600


class Setting(NamedTuple):
    """A key of an experiment's `[data]` section, with the value that an error suggests for it."""

    key: str
    value: Any

    def __str__(self) -> str:
        """Return a line of TOML. JSON writes these values in the same way."""
        line = f"{self.key} = {json.dumps(self.value, ensure_ascii=False)}"
        return "".join(char if char.isprintable() else f"\\U{ord(char):08x}" for char in line)


class UnclearData(InputError):
    """The error for data that could be misread, with the settings that would remove the doubt.

    `needed` are those of the likeliest remedy, and `others` the alternatives.
    """

    def __init__(
        self, message: str, needed: Sequence[Setting] = (), others: Sequence[Setting] = ()
    ) -> None:
        super().__init__(message)
        self.needed = needed
        self.others = others


def combine_errors(errors: Sequence[UnclearData], given: dict[str, Any]) -> UnclearData:
    """Join the errors of several columns into one, which ends with the settings that they need.

    `given` has the user's present settings. A list that is offered includes what they already list,
    so that it can be pasted in its place.
    """
    needed: list[Setting] = []
    errors_covered = 0
    for error in errors:
        extended = _merged([*needed, *error.needed], {})
        characters = sum(len(str(setting)) for setting in extended)
        if errors_covered and characters > _MAX_SETTINGS_CHARACTERS:
            break
        needed = extended
        errors_covered += 1
    needed = _merged(needed, given)

    lines = [str(error) for error in errors[:_MAX_PROBLEMS_SHOWN]]
    if len(errors) > len(lines):
        lines.append(f"{len(errors):,} columns are in doubt in all.")
    if needed and needed != list(errors[0].needed):  # Otherwise the first line has said it all.
        which = "each" if errors_covered == len(errors) else f"each of the first {errors_covered}"
        lines.append(f"If the first remedy for {which} is right, [data] needs:")
        lines.extend(map(str, needed))
    return UnclearData("\n".join(lines), needed, errors[0].others)


def _merged(settings: Sequence[Setting], given: dict[str, Any]) -> list[Setting]:
    """Return one setting for each key.

    A key's lists are joined without repeats, after any list that the user has `given` for it. Of
    other values, the first counts.
    """
    values: dict[str, Any] = {}
    for key, value in settings:
        if isinstance(value, list):
            earlier = values.get(key, given.get(key, ()))
            values[key] = list(dict.fromkeys([*earlier, *value]))
        else:
            values.setdefault(key, value)
    return [Setting(key, value) for key, value in values.items()]
