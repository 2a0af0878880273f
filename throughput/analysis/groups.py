"""The results of a sweep by groups, and whether their models beat one model of all rows."""

import math
from collections import defaultdict
from collections.abc import Mapping, Sequence
from statistics import fmean, variance
from typing import Any, Literal

from msgspec import Struct
from msgspec.structs import replace

from throughput.records.experiment import SweepSection
from throughput.records.run import ALL_ROWS, GroupFitted, SweepRecord, groups_in, latest_fits
from throughput.stats import Interval, student

# By fold: a group's own score and that of the model of all rows, on the same test rows.
_Pairs = Mapping[int, tuple[float, float]]


class Group(Struct, frozen=True):
    """`score` is the cross-validated score of its `params`. `error` has a failure's traceback.

    `gain` is by how much its own model beat the model of all rows on its test rows, where that
    one scored `all_rows_score`. A key is a list if `by` is.
    """

    key: Any
    rows: int
    status: Literal["ok", "small", "failed", "planned"]
    score: float | None = None
    error: str | None = None
    all_rows_score: float | None = None
    gain: float | None = None
    params: dict[str, Any] = {}
    rounds: int | None = None
    seconds: float = 0
    note: str | None = None
    # The error in one line, and the part of that which can hold no secret of the user's.
    reason: str | None = None
    cause: str | None = None


class AgainstAllRows(Struct, frozen=True):
    """Means over the `groups` that have both scores, weighted by their rows.

    In `better` of them their own model won, and in `worse` it lost.
    """

    verdict: Literal["better", "worse", "unclear"]
    groups: int
    better: int
    worse: int
    all_rows_score: float
    gain: float
    gain_interval: Interval | None


class GroupsSummary(Struct, frozen=True):
    """What concerns all groups. Their searches asked for `fits`, of which some were `trained`."""

    columns: tuple[str, ...]
    all_rows: Group | None
    comparison: AgainstAllRows | None
    fits: int
    trained: int


def numbers_to_train(sizes: Sequence[int], section: SweepSection, has_all_rows: bool) -> list[int]:
    numbers = [number for number, rows in enumerate(sizes) if rows >= section.min_rows]
    return [*numbers, ALL_ROWS] if has_all_rows and section.fallback else numbers


def summarise_groups(
    section: SweepSection, has_all_rows: bool, records: Sequence[SweepRecord]
) -> tuple[list[Group], GroupsSummary] | None:
    """Return None for a sweep that was ended before it had recorded its groups."""
    if not (groups := groups_in(records)):
        return None
    fits, wanted = latest_fits(records), {*numbers_to_train(groups.rows, section, has_all_rows)}
    by_group = fits[ALL_ROWS].by_group if ALL_ROWS in fits else ()
    rows, compared = [], []
    for number, (key, size) in enumerate(zip(groups.keys, groups.rows, strict=True)):
        row = Group(key if isinstance(section.by, tuple) else key[0], size, "small")
        fit = fits.get(number)
        row = _with_fit(row, fit) if number in wanted else row
        others = {fold: s[number] for fold, s in enumerate(by_group) if s and s[number] is not None}
        own = {f: s for f, s in enumerate(fit.held_out if fit else ()) if s is not None}
        pairs = {fold: (own[fold], others[fold] or 0.0) for fold in own.keys() & others.keys()}
        if pairs:
            score, other = map(fmean, zip(*pairs.values(), strict=True))
            row = replace(row, all_rows_score=other, gain=_gain(score, other))
            compared.append((row, pairs))
        elif others:
            row = replace(row, all_rows_score=fmean(score or 0 for score in others.values()))
        rows.append(row)
    all_rows = _with_fit(Group(None, sum(groups.rows), "small"), fits.get(ALL_ROWS))
    return rows, GroupsSummary(
        columns=groups.columns,
        all_rows=all_rows if ALL_ROWS in wanted else None,
        comparison=_comparison(compared, section.folds) if compared else None,
        fits=sum(fit.fits for fit in fits.values()),
        trained=sum(fit.trained for fit in fits.values()),
    )


def _gain(own: float, other: float) -> float:
    """A difference in the last digits is only rounding."""
    return 0.0 if math.isclose(own, other, rel_tol=1e-12) else own - other


def _with_fit(row: Group, fit: GroupFitted | None) -> Group:
    if not fit:
        return replace(row, status="planned")
    row = replace(row, seconds=fit.seconds)
    if fit.error:
        error = fit.traceback or fit.error
        return replace(row, status="failed", error=error, reason=fit.error, cause=fit.cause)
    return replace(
        row, status="ok", score=fit.score, params=fit.params, rounds=fit.rounds, note=fit.note
    )


def _comparison(compared: Sequence[tuple[Group, _Pairs]], folds: int) -> AgainstAllRows:
    """The interval is Student's over the folds, with Nadeau and Bengio's correction.

    Folds share most of their training rows, so their scores vary less than new data's would.
    """
    weights, gains = [row.rows for row, _ in compared], [row.gain or 0 for row, _ in compared]
    by_fold = defaultdict(list)
    for row, pairs in compared:
        for fold, (own, other) in pairs.items():
            by_fold[fold].append((_gain(own, other), row.rows))
    fold_gains = [fmean(*zip(*own, strict=True)) for own in by_fold.values()]
    gain, interval = fmean(gains, weights), None
    verdict: Literal["better", "worse", "unclear"] = "unclear"
    if (count := len(fold_gains)) > 1:
        error = math.sqrt(variance(fold_gains) * (1 / count + 1 / (folds - 1)))
        interval = gain - student(count - 1) * error, gain + student(count - 1) * error
        verdict = "better" if interval[0] > 0 else "worse" if interval[1] < 0 else "unclear"
    return AgainstAllRows(
        verdict=verdict,
        groups=len(compared),
        better=sum(own > 0 for own in gains),
        worse=sum(own < 0 for own in gains),
        all_rows_score=fmean([row.all_rows_score or 0 for row, _ in compared], weights),
        gain=gain,
        gain_interval=interval,
    )
