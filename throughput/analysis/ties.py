"""Finds the candidates that can't be told from the best, by comparing them fold by fold.

This is a subset selection in Gupta's sense: the truly best candidate is kept with 95% confidence,
however many there are. The folds are taken to be independent.
"""

from collections.abc import Sequence

import numpy as np

from throughput.stats import t_critical_value

_RISK = 0.05
# A candidate is left out at once if it is behind by this many times the best one's own spread over
# the folds. The variance of a model that diverged would otherwise hide every difference.
_FAR_BEHIND = 20


def ties_with_first(fold_scores: Sequence[Sequence[float]]) -> list[int]:
    """Return the positions of the rows that tie with the first, which has the best mean.

    Each row holds one candidate's score on each of two or more folds. A higher score is better.
    """
    scores = np.array(fold_scores, float)
    # Parameters with no effect give equal rows, which would make the noise look smaller than it is.
    distinct, row_of_candidate = np.unique(scores, axis=0, return_inverse=True)
    gaps = scores[0] - distinct
    stays = gaps.mean(axis=1) <= _FAR_BEHIND * _usual_spread(scores)

    # The noise among the close candidates may be less than among all, so the test is repeated.
    while stays.sum() > 1:
        is_worse = _are_worse(gaps[stays])
        if not is_worse.any():
            break
        stays[stays] = ~is_worse
    positions = np.flatnonzero(stays[row_of_candidate.ravel()])
    return [int(position) for position in positions if position]


def _usual_spread(scores: np.ndarray) -> float:
    """Return the standard deviation over the folds of the first candidate's scores.

    If those are all equal, return the least of any candidate whose scores vary, or else 0.
    """
    varies = np.ptp(scores, axis=1) > 0
    if varies[0]:
        return float(scores[0].std(ddof=1))
    if not varies.any():
        return 0
    return float(scores[varies].std(axis=1, ddof=1).min())


def _are_worse(gaps: np.ndarray) -> np.ndarray:
    """Return, for each candidate, whether it is significantly worse than the best.

    `gaps` has how far each candidate is behind the best on each fold, the best included.
    """
    count, folds = gaps.shape
    mean_gaps = gaps.mean(axis=1)
    # What is left when each candidate's level and each fold's difficulty are taken out.
    residuals = gaps - mean_gaps[:, None] - gaps.mean(axis=0) + gaps.mean()
    freedom = (count - 1) * (folds - 1)
    pooled_variance = 2 * (residuals**2).sum() / freedom
    # A few folds can make one pair look steady by luck, and the pool may be of steadier models.
    variances = np.maximum(gaps.var(axis=1, ddof=1), pooled_variance)

    # Bonferroni's bound, since every other candidate is compared with the best.
    critical_value = t_critical_value(freedom, _RISK / (count - 1))
    return np.asarray(mean_gaps > critical_value * np.sqrt(variances / folds))
