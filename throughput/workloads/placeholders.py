"""The placeholders in a command's arguments, such as {index} and {workers}.

A command with {workers} starts its own pool of that many processes, so one run of it may train many
models.
"""

import json
import re
from collections.abc import Iterable, Mapping, Sequence
from typing import Any

from throughput.errors import InputError, suggest
from throughput.records.experiment import CommandSpec
from throughput.records.layout import Variant

# The first group is an escaped {{name}}, and the second a placeholder's {name}. Other braces are
# left alone, so JSON, R code and a shell's ${NAME} need no escaping.
_PLACEHOLDER = re.compile(r"\{\{([A-Za-z_][\w.-]*)\}\}|(?<!\$)\{([A-Za-z_][\w.-]*)\}")


def fill_placeholders(argv: Sequence[str], values: Mapping[str, Any]) -> list[str]:
    """Return a command's arguments with each {name} replaced by its value.

    A value that is not text is written as JSON, and {{name}} becomes a literal {name}.
    """

    def fill(match: re.Match[str]) -> str:
        escaped, name = match.groups()
        if escaped:
            return "{" + escaped + "}"
        if name not in values:
            raise InputError(
                f"argv: {{{name}}} is not a placeholder; {suggest(name, values)} "
                f"(write {{{{{name}}}}} for the braces themselves)"
            )
        value = values[name]
        return value if isinstance(value, str) else json.dumps(value)

    return [_PLACEHOLDER.sub(fill, argument) for argument in argv]


def names_workers(argv: Iterable[object]) -> bool:
    """Whether a command has the placeholder {workers}."""
    names = (match[2] for word in argv for match in _PLACEHOLDER.finditer(str(word)))
    return "workers" in names


def models_per_run(spec: CommandSpec, variants: Iterable[Variant]) -> int:
    """Return how many models one run trains if the command starts its own pool, and otherwise 0.

    `variants` are the sets of parameters that the experiment times. A parameter that the user has
    called `workers` is an ordinary one.
    """
    all_params = [spec.params, *(variant.params for variant in variants)]
    is_parameter = any("workers" in params for params in all_params)
    if names_workers(spec.argv) and not is_parameter:
        return spec.models_per_run or 1
    if spec.models_per_run:
        raise InputError(
            "workload.models_per_run: this is for a program that starts its own pool; give it the "
            "pool's size as {workers} in argv, and no parameter of that name"
        )
    return 0
