"""Decides whether a trial is losing, from its own scores so far and those of the other trials.

A higher score is better throughout. `benchmarks/studies.py` names the studies that the constants
were chosen on.
"""

import math
from collections.abc import Mapping, Sequence
from statistics import fmean, median, variance
from typing import NamedTuple

# A sampler soon proposes only good trials, among which a screen's high rate would be most of the
# difference. So it is lower than in a search.
MAX_SCREEN_RATE = 0.15
# A screen that is below this share of the earlier ones always loses, and one above that never does.
LOSING_RANK = 0.8
SAFE_RANK = 0.95
# Between those, it stays if this many of the screens' usual errors would make it the leader.
SCREEN_STAYS_WITHIN = 1.0
# The screens' error is that of the best trials, since only such can become the leader.
_BEST_TRIALS = 10
_MIN_SCREENS = 2
_MIN_ERRORS = 3
# After real folds, a trial stays while it is within this many standard errors of the leader.
STAYS_WITHIN = 1.0
# These turn a median into the mean's equivalent: of absolute deviations, and of variances that
# each come from a few values.
_DEVIATION_PER_MEDIAN = 1.48
_VARIANCE_PER_MEDIAN = 1.5


class Standing(NamedTuple):
    """A trial's scores so far, by fold, and that of its screen if it had one."""

    scores: Mapping[int, float]
    screen: float | None = None


def estimate(trial: Standing, leader: Standing) -> float:
    """Estimate a trial's mean over all folds, allowing for how hard its own folds were."""
    return fmean(leader.scores.values()) + fmean(_gains(trial, leader))


def screen_is_losing(screen: float, leader: Standing, others: Sequence[Standing]) -> bool:
    """`others` are the trials with a screen of the same kind.

    Where screens have proved a poor guide to the real scores, more of them stay.
    """
    screens = [other.screen for other in others if other.screen is not None]
    if len(screens) < _MIN_SCREENS:
        return False
    rank = fmean(other < screen for other in screens)
    if screen >= max(screens) or rank >= SAFE_RANK:
        return False
    if rank < LOSING_RANK:
        return True
    pairs = [
        (estimate(other, leader), other.screen)
        for other in others
        if other.scores and other.screen is not None
    ]
    errors = [real - screened for real, screened in sorted(pairs)[-_BEST_TRIALS:]]
    if len(errors) < _MIN_ERRORS:
        return False
    bias = median(errors)
    deviation = _DEVIATION_PER_MEDIAN * median(abs(error - bias) for error in errors)
    return screen + bias + SCREEN_STAYS_WITHIN * deviation < fmean(leader.scores.values())


def folds_are_losing(trial: Standing, leader: Standing, others: Sequence[Standing]) -> bool:
    """Whether the folds that are left are unlikely to make up what it has lost on the others."""
    all_gains = (_gains(own, leader) for own in (trial, *others) if own is not leader)
    variances = [variance(gains) for gains in all_gains if len(gains) > 1]
    if not variances:
        return False
    share_unknown = 1 / len(trial.scores) - 1 / len(leader.scores)
    error = math.sqrt(_VARIANCE_PER_MEDIAN * median(variances) * share_unknown)
    return fmean(_gains(trial, leader)) + STAYS_WITHIN * error < 0


def _gains(trial: Standing, leader: Standing) -> list[float]:
    return [score - leader.scores[fold] for fold, score in trial.scores.items()]
