"""How figures are written in tables. Each function passes an unknown through as None."""

from collections.abc import Callable

from throughput.stats import Interval
from throughput.units import figure


def known(value: float | None, write: Callable[[float], str] = figure) -> str | None:
    return None if value is None else write(value)


def percent(share: float | None) -> str | None:
    return known(share, "{:z.0%}".format)


def times(ratio: float | None) -> str | None:
    return known(ratio, lambda value: f"{ratio_figure(value)}×")


def ratio_figure(ratio: float) -> str:
    return f"{ratio:.2f}" if 0.095 <= ratio < 9.995 else figure(ratio, 3 if ratio > 1 else 2)


def span(interval: Interval | None, write: Callable[[float], str] = figure) -> str | None:
    """Write an interval. One of no width is a figure compared with itself, and is left blank."""
    if interval is None:
        return None
    return "" if interval == (1, 1) else f"{write(interval[0])}–{write(interval[1])}"


def bounded(text: str | None, sign: str, bound: bool) -> str | None:
    return text and (sign + text if bound else text)
