"""Which of a sweep's parameters mattered, and whether the best value is at the edge of a range.

A sweep scores candidates, each being one combination of parameters. `section` is its `[sweep]`
table, where a parameter has a list of values or a `Range` to draw from. `sweep.ties` are the
positions of the candidates that can't be told from the best.
"""

import math
from collections import defaultdict
from collections.abc import Sequence
from typing import Any, Literal, NamedTuple

from throughput.analysis.sweep import Candidate, SweepSummary
from throughput.records.experiment import Range, SweepSection

# The values drawn from a range are compared in this many bins of equal size.
_BINS = 3
# A drawn value is at the edge of its range if it is within this share of an end.
_EDGE_SHARE = 0.1
_RISK = 0.05


class Effect(NamedTuple):
    """What one parameter does to a sweep's score. `matters` is None where the sweep can't say.

    `loss` is how far the best score at its worst value is behind the best of all. `edge` names the
    end of its values at which the best candidate lies, if it does.
    """

    name: str
    matters: bool | None
    loss: float
    edge: Literal["smallest", "largest"] | None


def effects_of(sweep: SweepSummary, section: SweepSection) -> list[Effect]:
    """Return the effect of each parameter that has several values, the largest first."""
    scored = [row for row in sweep.candidates if row.score is not None]
    varied = {
        name: values
        for name, values in section.params.items()
        if isinstance(values, Range) or len(values) > 1
    }
    if not scored:
        return []

    # If losers were pruned, or the sweep is unfinished, the scored are no fair sample of values.
    is_fair = all(row.status in ("ok", "failed") for row in sweep.candidates)
    is_grid = is_whole_grid(sweep, section)
    effects = []
    for name, values in varied.items():
        bins = _positions_by_value(scored, name, is_drawn=isinstance(values, Range))
        # The candidates are best first, so these are the positions of the best at each value.
        leaders = [positions[0] for positions in bins]
        best = scored[0]
        worst_leader = scored[max(leaders)]
        loss = abs((best.score or 0) - (worst_leader.score or 0))

        matters = None
        if is_fair and len(bins) > 1:
            some_value_loses = not set(leaders) <= {0, *sweep.ties}
            # In a whole grid, the other parameters are the same at every value, and several folds
            # have already tested the ties. Otherwise the loss may be chance.
            is_sure = is_grid and sweep.folds > 1
            matters = some_value_loses and (is_sure or _ranks_differ(scored, bins))
        effects.append(Effect(name, matters, loss, _edge(best.params[name], values)))
    return sorted(effects, key=lambda effect: -effect.loss)


def is_whole_grid(sweep: SweepSummary, section: SweepSection) -> bool:
    """Whether each value of a parameter was tried with every value of the others."""
    lists = [values for values in section.params.values() if isinstance(values, list)]
    # A sweep with `models` runs each combination that many times, each as a candidate.
    combinations = math.prod(map(len, lists)) * (section.models or 1)
    return len(lists) == len(section.params) and len(sweep.candidates) == combinations


def are_numbers(values: Sequence[Any]) -> bool:
    """Whether all values are finite ints or floats. A bool is neither."""
    return all(type(value) in (int, float) and math.isfinite(value) for value in values)


def _positions_by_value(scored: Sequence[Candidate], name: str, is_drawn: bool) -> list[list[int]]:
    """Group the candidates' positions by their value of one parameter, in order within each group.

    Numbers that were drawn from a range seldom repeat, so they are grouped into bins.
    """
    values = [row.params[name] for row in scored]
    labels: list[Any] = list(map(repr, values))
    if is_drawn and are_numbers(values):
        distinct = sorted(set(values))
        bin_of = {value: _BINS * rank // len(distinct) for rank, value in enumerate(distinct)}
        labels = [bin_of[value] for value in values]
    groups = defaultdict(list)
    for position, label in enumerate(labels):
        groups[label].append(position)
    return list(groups.values())


def _ranks_differ(scored: Sequence[Candidate], bins: Sequence[list[int]]) -> bool:
    """Whether the scores differ between groups of positions, by Kruskal and Wallis's test.

    A test is needed because the other parameters differ by chance between the groups.
    """
    from scipy.stats import kruskal

    samples = ([scored[position].score for position in positions] for positions in bins)
    return bool(kruskal(*samples).pvalue < _RISK)


def _edge(best: Any, values: list[Any] | Range) -> Literal["smallest", "largest"] | None:
    """Name the end of a parameter's values at which the best one lies, or None for neither."""
    if isinstance(values, list):
        numbers = [value for value in values if are_numbers([value])]
        if len(set(numbers)) < 2 or not are_numbers([best]):
            return None
        is_smallest = best == min(numbers)
        is_largest = best == max(numbers)
    else:
        scale = math.log if values.log else float
        low, high = map(scale, values.log or values.uniform or values.whole or (0, 0))
        if low == high:
            return None
        share = (scale(best) - low) / (high - low)
        is_smallest = share < _EDGE_SHARE
        is_largest = share > 1 - _EDGE_SHARE

    if is_smallest:
        return "smallest"
    return "largest" if is_largest else None
