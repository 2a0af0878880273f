"""Decides whether a trial is losing, from its own scores so far and those of the other trials.

A trial is one of an Optuna study's, which cross-validates one model, and is pruned if it is losing.
The leader is the finished trial with the best mean. A screen is a quick version of a trial's model,
with fewer trees or boosting rounds, that is scored on one fold before any real fold is trained.

A higher score is better throughout. `benchmarks/studies/racing_cases.py` names the studies that the
constants were chosen on.
"""

import math
from collections.abc import Mapping, Sequence
from statistics import fmean, median, variance
from typing import NamedTuple

# The limit of a screen's learning rate. A sampler soon proposes only good trials, among which a
# high rate would make most of the difference. So the limit is lower than in a search.
MAX_SCREEN_RATE = 0.15
# A screen's rank is the share of the earlier screens that it beats. Below the first of these ranks
# it always loses, and from the second it never does.
LOSING_RANK = 0.8
SAFE_RANK = 0.95
# Between those, it stays if this many of the screens' usual errors would make it the leader.
SCREEN_STAYS_WITHIN = 1.0
# The screens' error is that of the best trials, since only such can become the leader.
_BEST_TRIALS = 10
# The fewest earlier screens that give a rank, and the fewest whose errors give a spread.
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
    leader_mean = fmean(leader.scores.values())
    return leader_mean + fmean(_gains(trial, leader))


def screen_is_losing(screen: float, leader: Standing, others: Sequence[Standing]) -> bool:
    """Whether a trial whose screen scored `screen` is unlikely to beat the leader.

    `others` are the earlier trials with the same class of model. Where their screens have proved a
    poor guide to their real scores, more trials stay.
    """
    other_screens = [other.screen for other in others if other.screen is not None]
    if len(other_screens) < _MIN_SCREENS:
        return False

    rank = fmean(other_screen < screen for other_screen in other_screens)
    if screen >= max(other_screens) or rank >= SAFE_RANK:
        return False
    if rank < LOSING_RANK:
        return True

    errors = _errors_of_best_screens(leader, others)
    if len(errors) < _MIN_ERRORS:
        return False
    bias = median(errors)
    deviation = _DEVIATION_PER_MEDIAN * median(abs(error - bias) for error in errors)
    hopeful_mean = screen + bias + SCREEN_STAYS_WITHIN * deviation
    return hopeful_mean < fmean(leader.scores.values())


def _errors_of_best_screens(leader: Standing, trials: Sequence[Standing]) -> list[float]:
    """Return how far each of the best trials' estimated mean is above the score of its screen."""
    means_and_screens = [
        (estimate(trial, leader), trial.screen)
        for trial in trials
        if trial.scores and trial.screen is not None
    ]
    best = sorted(means_and_screens)[-_BEST_TRIALS:]
    return [mean - screen for mean, screen in best]


def folds_are_losing(trial: Standing, leader: Standing, others: Sequence[Standing]) -> bool:
    """Whether a trial is so far behind the leader that its other folds are unlikely to make it up.

    The earlier trials, `others`, show how much a gain over the leader varies from fold to fold.
    """
    all_gains = (
        _gains(standing, leader) for standing in (trial, *others) if standing is not leader
    )
    variances = [variance(gains) for gains in all_gains if len(gains) > 1]
    if not variances:
        return False

    fold_variance = _VARIANCE_PER_MEDIAN * median(variances)
    # The finite population correction: a mean of all of the folds would have no error.
    share_unknown = 1 / len(trial.scores) - 1 / len(leader.scores)
    standard_error = math.sqrt(fold_variance * share_unknown)
    mean_gain = fmean(_gains(trial, leader))
    return mean_gain + STAYS_WITHIN * standard_error < 0


def _gains(trial: Standing, leader: Standing) -> list[float]:
    """Return a trial's score less the leader's, on each fold that the trial has finished."""
    return [score - leader.scores[fold] for fold, score in trial.scores.items()]
