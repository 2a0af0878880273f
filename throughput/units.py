"""Durations, sizes and counts, read from what users type and written for people to read."""

import math
import re
from collections.abc import Callable, Iterable, Sequence
from itertools import groupby

from throughput.errors import InputError

_SECONDS = {"ms": 1e-3, "s": 1, "sec": 1, "m": 60, "min": 60, "h": 3600, "d": 86400}
_BYTES = {"b": 1} | {
    prefix + suffix: base**power
    for power, prefix in enumerate("kmgt", start=1)
    for suffix, base in (("b", 1000), ("ib", 1024))
}
_QUANTITY = r"(\d+(?:\.\d*)?|\.\d+)\s*([a-z]+)\s*"


def _parse(value: str | float, units: dict[str, float] | dict[str, int], hint: str) -> float:
    text = str(value).strip().lower()
    parts = re.findall(_QUANTITY, text) if re.fullmatch(f"(?:{_QUANTITY})+", text) else []
    try:
        amount = sum(float(n) * units[unit] for n, unit in parts) if parts else float(text)
    except (KeyError, ValueError):
        amount = math.nan
    if not 0 < amount < math.inf:
        raise InputError(f'"{value}" is not {hint}')
    return float(amount)


def parse_seconds(value: str | float) -> float:
    """Read a duration such as 90, "1.5s" or "1h30m"."""
    return _parse(value, _SECONDS, 'a duration above zero; write one like "90s", "30m" or "2h"')


def parse_bytes(value: str | float) -> int:
    """Read a size such as "64MiB" or "2 GB"."""
    count = _parse(value, _BYTES, 'a size above zero; write one like "512KiB" or "64MiB"')
    return max(1, round(count))


def figure(value: float, digits: int = 3) -> str:
    """Write a number to a few significant digits, never with an exponent."""
    rounded = float(f"{value:.{digits}g}")
    whole_digits = math.floor(math.log10(abs(rounded))) + 1 if rounded else 1
    return f"{value:,.{max(0, digits - whole_digits)}f}"


def time_unit(seconds: float) -> tuple[float, str]:
    """Return the unit that suits a duration: its length in seconds, and its name."""
    for limit, length, name in ((0.1, 1e-3, "ms"), (120, 1, "s"), (7200, 60, "min")):
        if seconds < limit:
            return length, name
    return 3600, "h"


def duration(seconds: float, digits: int = 2) -> str:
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
    ending = "" if count == 1 else "es" if noun.endswith("s") else "s"
    return f"{round(count, 2):,.12g} {noun}{ending}"


def ranges(numbers: Iterable[int]) -> str:
    """Write CPU ids as the kernel does: "0-3,8"."""
    runs = groupby(enumerate(sorted(numbers)), key=lambda pair: pair[1] - pair[0])
    spans = [[number for _, number in run] for _, run in runs]
    return ",".join(f"{span[0]}-{span[-1]}" if span[1:] else str(span[0]) for span in spans)


def natural_order(name: object) -> list[object]:
    """Return a sort key that puts "run-2" before "run-10"."""
    parts = re.split(r"([0-9]{1,100})", str(name))
    return [int(part) if number % 2 else part for number, part in enumerate(parts)]


def bandwidth(bytes_per_second: float) -> str:
    return f"{figure(bytes_per_second / 1e9)} GB/s"


def listing(names: Sequence[str], max_names: int = 5) -> str:
    """Write "a, b and c", or the first few and a count of the rest."""
    if len(names) > max_names:
        names = [*names[: max_names - 1], f"{len(names) - max_names + 1} more"]
    return " and ".join(filter(None, [", ".join(names[:-1]), *names[-1:]]))


def known(value: float | None, write: Callable[[float], str | None] = figure) -> str | None:
    return None if value is None else write(value)


def percent(share: float | None) -> str | None:
    return known(share, "{:z.0%}".format)


def times(ratio: float | None) -> str | None:
    return known(ratio, lambda value: f"{ratio_figure(value)}×")


def ratio_figure(ratio: float) -> str:
    return f"{ratio:.2f}" if 0.095 <= ratio < 9.995 else figure(ratio, 3 if ratio > 1 else 2)


def span(
    interval: tuple[float, float] | None, write: Callable[[float], str] = figure
) -> str | None:
    """Write an interval. One of no width is a figure compared with itself, and is left blank."""
    if interval is None:
        return None
    return "" if interval == (1, 1) else f"{write(interval[0])}–{write(interval[1])}"


def bounded(text: str | None, sign: str, bound: bool) -> str | None:
    return text and (sign + text if bound else text)


def parse_percent(value: str | float) -> float:
    """Read a percentage such as "5%" as a share. Only 0 needs no sign."""
    if not (found := re.fullmatch(r"\s*(?:(\d{1,4}(?:\.\d+)?|\.\d+)\s*%|0|0\.0)\s*", str(value))):
        raise InputError(f'"{value}" is not a percentage; write one like 5%')
    return float(found[1] or 0) / 100
