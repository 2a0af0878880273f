"""The results of a sweep by groups, and whether their models beat one model of all rows.

Such a sweep trains a model for each group of rows that share a key. The model of all rows is the
fallback for groups without one, and its number is `ALL_ROWS`. In this module, `has_all_rows` says
whether the workload can have that model, and `section` is the experiment's `[sweep]` table.
"""

import math
from collections import defaultdict
from collections.abc import Mapping, Sequence
from statistics import fmean, variance
from typing import Any, Literal

from msgspec import Struct
from msgspec.structs import replace

from throughput.records.experiment import SweepSection
from throughput.records.run import ALL_ROWS, GroupFitted, SweepRecord, groups_in, latest_fits
from throughput.stats import Interval, t_critical_value

# By fold: a group's own score and that of the model of all rows, on the same test rows.
_Pairs = Mapping[int, tuple[float, float]]


class Group(Struct, frozen=True):
    """The result for one group of rows, whose `key` is a list if the sweep's `by` is.

    `score` is the cross-validated score of its `params`. `error` has a failure's traceback.
    `gain` is by how much its own model beat the model of all rows on its test rows, where that
    one scored `all_rows_score`. A "small" group has too few rows to get a model.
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
    """How the groups' own models compare with one model of all rows.

    The figures are means over the `groups` that have both scores, weighted by their rows.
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
    """The results of a sweep by groups that belong to no one group.

    The groups' searches asked for `fits` in all, of which only `trained` needed training.
    """

    columns: tuple[str, ...]
    all_rows: Group | None
    comparison: AgainstAllRows | None
    fits: int
    trained: int


def numbers_to_train(sizes: Sequence[int], section: SweepSection, has_all_rows: bool) -> list[int]:
    """Return the numbers of the groups that have enough rows for a model.

    `sizes` has each group's rows, by its number. `ALL_ROWS` comes last if the workload can have a
    model of all rows, and the sweep wants one.
    """
    numbers = [number for number, rows in enumerate(sizes) if rows >= section.min_rows]
    if has_all_rows and section.fallback:
        numbers.append(ALL_ROWS)
    return numbers


def summarise_groups(
    section: SweepSection, has_all_rows: bool, records: Sequence[SweepRecord]
) -> tuple[list[Group], GroupsSummary] | None:
    """Return the result of each of a sweep's groups, and the summary of them all.

    Return None if the sweep has no groups, or was ended before it had recorded them.
    """
    groups = groups_in(records)
    if not groups:
        return None
    fits = latest_fits(records)
    wanted = set(numbers_to_train(groups.rows, section, has_all_rows))

    results = []
    compared = []
    for number, (key, size) in enumerate(zip(groups.keys, groups.rows, strict=True)):
        group = Group(key if isinstance(section.by, tuple) else key[0], size, "small")
        fit = fits.get(number)
        if number in wanted:
            group = _with_fit(group, fit)

        all_rows_scores = _all_rows_scores(fits.get(ALL_ROWS), number)
        pairs = _paired_scores(fit, all_rows_scores)
        if pairs:
            group_scores, other_scores = zip(*pairs.values(), strict=True)
            all_rows_score = fmean(other_scores)
            gain = _gain(fmean(group_scores), all_rows_score)
            group = replace(group, all_rows_score=all_rows_score, gain=gain)
            compared.append((group, pairs))
        elif all_rows_scores:
            group = replace(group, all_rows_score=fmean(all_rows_scores.values()))
        results.append(group)

    all_rows = _with_fit(Group(None, sum(groups.rows), "small"), fits.get(ALL_ROWS))
    return results, GroupsSummary(
        columns=groups.columns,
        all_rows=all_rows if ALL_ROWS in wanted else None,
        comparison=_against_all_rows(compared, section.folds) if compared else None,
        fits=sum(fit.fits for fit in fits.values()),
        trained=sum(fit.trained for fit in fits.values()),
    )


def _all_rows_scores(all_rows_fit: GroupFitted | None, group_number: int) -> dict[int, float]:
    """Return the scores of the model of all rows on one group's test rows, by fold."""
    if not all_rows_fit:
        return {}
    by_fold = {}
    for fold, scores in enumerate(all_rows_fit.by_group):
        score = scores[group_number] if scores else None
        if score is not None:
            by_fold[fold] = score
    return by_fold


def _paired_scores(fit: GroupFitted | None, all_rows_scores: dict[int, float]) -> _Pairs:
    """Pair a group's scores with those of the model of all rows, on the folds that have both.

    A fold's `held_out` score is that of the parameters which the other folds would choose, so that
    luck in the choice does not flatter the group.
    """
    if not fit:
        return {}
    scores = {fold: score for fold, score in enumerate(fit.held_out) if score is not None}
    folds = scores.keys() & all_rows_scores.keys()
    return {fold: (scores[fold], all_rows_scores[fold]) for fold in folds}


def _gain(score: float, all_rows_score: float) -> float:
    """Return the difference of two scores, or 0 if it is only rounding in the last digits."""
    if math.isclose(score, all_rows_score, rel_tol=1e-12):
        return 0.0
    return score - all_rows_score


def _with_fit(group: Group, fit: GroupFitted | None) -> Group:
    """Return a group with the outcome of its fit. With no fit yet, it is "planned"."""
    if not fit:
        return replace(group, status="planned")

    group = replace(group, seconds=fit.seconds)
    if fit.error:
        error = fit.traceback or fit.error
        return replace(group, status="failed", error=error, reason=fit.error, cause=fit.cause)
    return replace(
        group, status="ok", score=fit.score, params=fit.params, rounds=fit.rounds, note=fit.note
    )


def _against_all_rows(compared: Sequence[tuple[Group, _Pairs]], folds: int) -> AgainstAllRows:
    """Judge whether the groups' own models beat the model of all rows.

    The interval is Student's over the folds, with Nadeau and Bengio's correction: folds share most
    of their training rows, so their scores vary less than new data's would.
    """
    weights = [group.rows for group, _ in compared]
    gains = [group.gain or 0 for group, _ in compared]
    mean_gain = fmean(gains, weights)

    gains_by_fold = defaultdict(list)
    weights_by_fold = defaultdict(list)
    for group, pairs in compared:
        for fold, (score, all_rows_score) in pairs.items():
            gains_by_fold[fold].append(_gain(score, all_rows_score))
            weights_by_fold[fold].append(group.rows)
    fold_gains = [fmean(gains_by_fold[fold], weights_by_fold[fold]) for fold in gains_by_fold]

    interval = None
    verdict: Literal["better", "worse", "unclear"] = "unclear"
    count = len(fold_gains)
    if count > 1:
        error = math.sqrt(variance(fold_gains) * (1 / count + 1 / (folds - 1)))
        margin = t_critical_value(count - 1) * error
        interval = (mean_gain - margin, mean_gain + margin)
        if interval[0] > 0:
            verdict = "better"
        elif interval[1] < 0:
            verdict = "worse"

    return AgainstAllRows(
        verdict=verdict,
        groups=len(compared),
        better=sum(gain > 0 for gain in gains),
        worse=sum(gain < 0 for gain in gains),
        all_rows_score=fmean([group.all_rows_score or 0 for group, _ in compared], weights),
        gain=mean_gain,
        gain_interval=interval,
    )
