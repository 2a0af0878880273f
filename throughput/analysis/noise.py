"""How noisy each layout's boost is, judged from its own repeats and from the other layouts'.

A layout is one way to divide a machine among models. Its boost is its speed ÷ the baseline
layout's, and each repeat measures that once.

Three repeats say little of their own spread, and a layout stops when they happen to agree. So each
variance is moderated towards the usual one, by Smyth's empirical Bayes method (2004). The more
alike the layouts' variances are, the more each borrows from the rest.
"""

import math
from collections.abc import Mapping, Sequence
from statistics import fmean, variance
from typing import NamedTuple, TypeVar

from throughput.stats import t_critical_value

K = TypeVar("K")

# Boosts share baseline trials, with the next repeat and with each other. Simulations set the three
# constants that allow for that. A mean is less certain than its spread suggests, by this share.
_WIDENING = 0.08
# That is most so in a small grid, whose repeats have one baseline trial each. This share is added
# for one layout, and falls with the square root of their number.
_WIDENING_IF_ALONE = 0.18
# The other layouts are worth only this share of their degrees of freedom.
_INDEPENDENT_SHARE = 0.3
# A few variances may look alike by chance, and on real machines threads are noisier than workers.
# So the usual variance never counts for more degrees of freedom than this.
_MAX_WEIGHT = 6
# The least variance that counts. Its logarithm must exist.
_TINY = 1e-18


class Noise(NamedTuple):
    """The standard deviation of one repeat's logarithm, and its degrees of freedom."""

    deviation: float
    freedom: float

    def half_width(self, repeats: int) -> float:
        """Return the half-width of the 95% interval of a mean of repeats, on the log scale."""
        return t_critical_value(self.freedom) * self.deviation / math.sqrt(repeats)


def moderated(logs: Mapping[K, Sequence[float]]) -> dict[K, Noise]:
    """Return each sample's noise, with its variance drawn towards the usual one of all samples.

    `logs` has the logarithms of each sample's values. A sample with only one is left out.
    """
    variances = {
        key: max(_TINY, variance(sample)) for key, sample in logs.items() if len(sample) > 1
    }
    freedoms = {key: len(logs[key]) - 1 for key in variances}
    total_freedom = sum(freedoms.values())
    usual_variance, prior_freedom = _prior(list(variances.values()), list(freedoms.values()))
    prior_freedom = min(prior_freedom, _MAX_WEIGHT)

    noises = {}
    for key, sample_variance in variances.items():
        freedom = freedoms[key]
        share = freedom / (freedom + prior_freedom)
        deviation = math.sqrt(share * sample_variance + (1 - share) * usual_variance)
        widening = 1 + _WIDENING + _WIDENING_IF_ALONE / math.sqrt(len(variances))
        borrowed_freedom = min(prior_freedom, _INDEPENDENT_SHARE * (total_freedom - freedom))
        noises[key] = Noise(widening * deviation, freedom + borrowed_freedom)
    return noises


def _prior(variances: Sequence[float], freedoms: Sequence[int]) -> tuple[float, float]:
    """Return the usual variance of some samples, and the degrees of freedom that it is worth.

    This is Smyth's estimate, which matches the mean and the variance of the variances' logs.
    """
    from scipy.optimize import brentq
    from scipy.special import digamma, polygamma

    if len(variances) < 2:
        return 0, 0
    unbiased_logs = [
        math.log(sample_variance) - digamma(freedom / 2) + math.log(freedom / 2)
        for sample_variance, freedom in zip(variances, freedoms, strict=True)
    ]

    # How much more the variances differ than chance would have them.
    by_chance = fmean(float(polygamma(1, freedom / 2)) for freedom in freedoms)
    excess = variance(unbiased_logs) - by_chance
    if excess < 1e-3:
        return fmean(variances, freedoms), math.inf

    half_freedom = brentq(lambda value: polygamma(1, value) - excess, 1e-3, 1e4)
    usual_log = fmean(unbiased_logs) + digamma(half_freedom) - math.log(half_freedom)
    return math.exp(usual_log), 2 * half_freedom
