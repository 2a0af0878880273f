"""Counts written in terms of the machine: `cores`, `2*cpus`, `cores/2`, `gpus-1`."""

import re

from throughput.errors import InputError
from throughput.records.machine import Machine

MOST = 4096

_FORM = re.compile(r"(?:([1-9]\d{0,8})\*)?(cores|cpus|gpus)(?:/([1-9]\d{0,8})|-(\d{1,9}))?")


def resolve_count(count: int | str, machine: Machine, least: int = 1) -> int:
    """Return the number that a count stands for here. A quota limits `cores` and `cpus`."""
    text = re.sub(r" ?([*/-]) ?", r"\1", " ".join(str(count).lower().split()))
    if re.fullmatch(r"-?\d{1,30}", text):
        number = int(text)
    elif form := _FORM.fullmatch(text):
        factor, name, divisor, less = form.groups()
        have = {
            "cores": machine.usable_cores,
            "cpus": machine.usable_cpus,
            "gpus": len(machine.gpus.cards),
        }
        number = max(1, int(have[name] * int(factor or 1) / int(divisor or 1) - int(less or 0)))
    else:
        raise InputError(
            f'"{count}" is not a count; write a whole number, or cores, cpus or gpus in a form '
            'like "cores", "2*cores", "cores/2" or "cores-1"'
        )
    if not least <= number <= MOST:
        raise InputError(f"{number:,} is out of range; use a count from {least} to {MOST:,}")
    return number
