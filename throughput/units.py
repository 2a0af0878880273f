"""Durations, sizes and counts, read from what users type and written for people to read."""

import math
import re
from collections.abc import Callable, Iterable, Sequence

from throughput.errors import InputError

_SECONDS = {"ms": 1e-3, "s": 1, "sec": 1, "m": 60, "min": 60, "h": 3600, "d": 86400}
_BYTES = {
    "b": 1,
    "kb": 10**3,
    "mb": 10**6,
    "gb": 10**9,
    "tb": 10**12,
    "kib": 2**10,
    "mib": 2**20,
    "gib": 2**30,
    "tib": 2**40,
}
# A number and its unit, as two groups.
_QUANTITY = r"(\d+(?:\.\d*)?|\.\d+)\s*([a-z]+)\s*"


def _parse_quantity(
    value: str | float, units: dict[str, float] | dict[str, int], expected: str
) -> float:
    """Read a positive amount: a bare number, or numbers with `units` that add up, as in "1h30m".

    `expected` ends the error message for anything else.
    """
    text = str(value).strip().lower()
    try:
        if re.fullmatch(f"(?:{_QUANTITY})+", text):
            parts = re.findall(_QUANTITY, text)
            amount = sum(float(number) * units[unit] for number, unit in parts)
        else:
            amount = float(text)
    except (KeyError, ValueError):
        amount = math.nan

    if not 0 < amount < math.inf:
        raise InputError(f'"{value}" is not {expected}')
    return float(amount)


def parse_seconds(value: str | float) -> float:
    """Read a duration such as 90, "1.5s" or "1h30m"."""
    return _parse_quantity(
        value, _SECONDS, 'a duration above zero; write one like "90s", "30m" or "2h"'
    )


def parse_bytes(value: str | float) -> int:
    """Read a size such as "64MiB" or "2 GB"."""
    count = _parse_quantity(value, _BYTES, 'a size above zero; write one like "512KiB" or "64MiB"')
    return max(1, round(count))


def figure(value: float, digits: int = 3) -> str:
    """Write a number to a few significant digits, never with an exponent."""
    rounded = float(f"{value:.{digits}g}")
    whole_digits = math.floor(math.log10(abs(rounded))) + 1 if rounded else 1
    decimals = max(0, digits - whole_digits)
    return f"{value:,.{decimals}f}"


def time_unit(seconds: float) -> tuple[float, str]:
    """Return the unit that suits a duration: its length in seconds, and its name."""
    if seconds < 0.1:
        return 1e-3, "ms"
    if seconds < 2 * 60:
        return 1, "s"
    if seconds < 2 * 3600:
        return 60, "min"
    return 3600, "h"


def duration(seconds: float, digits: int = 2) -> str:
    """Write a duration in the unit that suits it, such as "45 ms" or "2.5 h"."""
    length, name = time_unit(seconds)
    return f"{figure(seconds / length, digits)} {name}"


def size(count_bytes: float) -> str:
    """Write an amount of memory in decimal units."""
    for unit, factor in (("TB", 1e12), ("GB", 1e9), ("MB", 1e6), ("kB", 1e3)):
        if count_bytes >= factor:
            return f"{figure(count_bytes / factor, 2)} {unit}"
    return f"{count_bytes:.0f} B"


def binary_size(count_bytes: float) -> str:
    """Write a cache or working-set size in binary units."""
    for unit, factor in (("GiB", 2**30), ("MiB", 2**20), ("KiB", 2**10)):
        if count_bytes >= factor:
            return f"{count_bytes / factor:.4g} {unit}"
    return f"{count_bytes:.0f} B"


def plural(count: float, noun: str) -> str:
    """Write "1 worker", "8 workers" or "2 processes"."""
    if count != 1:
        noun += "es" if noun.endswith("s") else "s"
    return f"{round(count, 2):,.12g} {noun}"


def ranges(numbers: Iterable[int]) -> str:
    """Write CPU ids as the kernel does: "0-3,8"."""
    runs: list[list[int]] = []
    for number in sorted(numbers):
        if runs and number == runs[-1][-1] + 1:
            runs[-1].append(number)
        else:
            runs.append([number])
    return ",".join(f"{run[0]}-{run[-1]}" if len(run) > 1 else str(run[0]) for run in runs)


def natural_order(name: object) -> list[object]:
    """Return a sort key that puts "run-2" before "run-10"."""
    parts = re.split(r"([0-9]{1,100})", str(name))
    # The split puts the digits at the odd positions.
    return [int(part) if position % 2 else part for position, part in enumerate(parts)]


def bandwidth(bytes_per_second: float) -> str:
    """Write a bandwidth, such as "12.3 GB/s"."""
    return f"{figure(bytes_per_second / 1e9)} GB/s"


def listing(names: Sequence[str], max_names: int = 5) -> str:
    """Write "a, b and c", or the first few and a count of the rest."""
    if len(names) > max_names:
        names = [*names[: max_names - 1], f"{len(names) - max_names + 1} more"]
    all_but_last = ", ".join(names[:-1])
    last = names[-1] if names else ""
    return " and ".join(part for part in (all_but_last, last) if part)


def format_if_known(
    value: float | None, write: Callable[[float], str | None] = figure
) -> str | None:
    """Format a value with `write`, or return None if the value is unknown."""
    return None if value is None else write(value)


def percent(share: float | None) -> str | None:
    """Write a share as a whole percentage, such as "85%". None stays None."""
    return format_if_known(share, "{:z.0%}".format)


def ratio_text(ratio: float | None) -> str | None:
    """Write a ratio with its sign, such as "1.50×". None stays None."""
    return format_if_known(ratio, lambda value: f"{ratio_figure(value)}×")


def ratio_figure(ratio: float) -> str:
    """Write a ratio to two decimals or, far from 1, to a few digits: "1.50", "12.3" or "0.042"."""
    if 0.095 <= ratio < 9.995:
        return f"{ratio:.2f}"
    return figure(ratio, digits=3 if ratio > 1 else 2)


def span(
    interval: tuple[float, float] | None, write: Callable[[float], str] = figure
) -> str | None:
    """Write an interval as "low–high". None stays None.

    The interval from 1 to 1 is that of a figure compared with itself, and is left blank.
    """
    if interval is None:
        return None
    if interval == (1, 1):
        return ""
    return f"{write(interval[0])}–{write(interval[1])}"


def bounded(text: str | None, sign: str, bound: bool) -> str | None:
    """Put a sign such as ">" before a figure's text, if the figure is only a `bound`.

    A bound is a limit on the true value, as from a trial that was stopped for being too slow.
    """
    if text and bound:
        return sign + text
    return text


def parse_percent(value: str | float) -> float:
    """Read a percentage such as "5%" as a share. Only 0 needs no sign."""
    match = re.fullmatch(r"\s*(?:(\d{1,4}(?:\.\d+)?|\.\d+)\s*%|0|0\.0)\s*", str(value))
    if not match:
        raise InputError(f'"{value}" is not a percentage; write one like 5%')
    return float(match[1] or 0) / 100
