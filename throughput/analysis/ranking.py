"""Compares layouts with each other: which is best, which tie with it, and which have lost."""

from collections.abc import Mapping, Sequence
from statistics import geometric_mean

from throughput.analysis.ledger import Ledger
from throughput.analysis.results import Best, Row
from throughput.records.layout import Cell
from throughput.stats import FEWEST_FOR_INTERVAL, Interval, estimate

LOSING_RATIO = 1.25
# Noise can hide any difference, so a tie must also be close.
TIE_RATIO = 1.15
TIE_RATIO_WITHOUT_INTERVAL = 1.05
# A tuning has so few repeats that most finalists tie, and its purpose is the rate.
TUNED_RATIO = 1.03


def best_of(ledger: Ledger, rows: Mapping[Cell, Row], baseline: Cell, tuned: bool) -> Best | None:
    """Of the layouts that tie with the fastest, prefer the one that asks least of the machine."""
    speeds = {cell: _speeds(ledger, cell, baseline) for cell, row in rows.items() if row.timed}
    if not speeds:
        return None
    leader = max(speeds.values(), key=lambda each: geometric_mean(each.values()))
    tied = [cell for cell, each in speeds.items() if _ties(each, leader)]
    floor = geometric_mean(leader.values()) / TUNED_RATIO if tuned else 0
    chosen, *others = sorted(
        tied, key=lambda cell: (geometric_mean(speeds[cell].values()) < floor, rows[cell].burden)
    )
    return Best(chosen.layout.id, rows[chosen].variant, tuple(cell.layout.id for cell in others))


def is_tie(behind: float, interval: Interval | None) -> bool:
    """`behind` is a layout's time ÷ the leader's."""
    if interval is None:
        return behind <= TIE_RATIO_WITHOUT_INTERVAL
    return interval[0] <= 1 and behind <= TIE_RATIO


def clear_losers(ledger: Ledger, cells: Sequence[Cell]) -> set[Cell]:
    """Return the cells that were far behind the leader in each of the first three repeats."""
    first = range(FEWEST_FOR_INTERVAL)
    timed = {cell: ledger.seconds(cell) for cell in cells}
    times = {
        c: [each[at] for at in first] for c, each in timed.items() if each.keys() >= set(first)
    }
    leader = min(times.values(), key=geometric_mean, default=[])
    return {
        cell
        for cell, own in times.items()
        if all(mine >= LOSING_RATIO * theirs for mine, theirs in zip(own, leader, strict=True))
    }


def _speeds(ledger: Ledger, cell: Cell, baseline: Cell) -> dict[int, float]:
    """Boosts have the drift taken out. Without a baseline, plain rates must do."""
    return ledger.boosts(cell, baseline) or {at: 1 / s for at, s in ledger.seconds(cell).items()}


def _ties(own: Mapping[int, float], leader: Mapping[int, float]) -> bool:
    behind = geometric_mean(leader.values()) / geometric_mean(own.values())
    ratios = [leader[at] / own[at] for at in own if at in leader]
    return is_tie(behind, estimate(ratios).interval if ratios else None)
