"""How noisy each layout's boost is, judged from its own repeats and from the other layouts'.

Three repeats say little of their own spread, and a layout stops when they happen to agree. So each
variance is moderated towards the usual one, by Smyth's empirical Bayes method (2004). The more
alike the layouts' variances are, the more each borrows from the rest.
"""

import math
from collections.abc import Mapping, Sequence
from statistics import fmean, variance
from typing import NamedTuple, TypeVar

from throughput.stats import student

K = TypeVar("K")

# Boosts share baseline trials, with the next repeat and with each other. So a mean is less certain
# than its spread suggests, and most so in a small grid, whose repeats have one such trial each. And
# the other layouts are worth only a share of their degrees of freedom. Simulations set all three.
_WIDENING, _WIDENING_IF_ALONE = 0.08, 0.18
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
        """Of the 95% interval of a mean, on the log scale."""
        return student(self.freedom) * self.deviation / math.sqrt(repeats)


def moderated(logs: Mapping[K, Sequence[float]]) -> dict[K, Noise]:
    """Return the noise of each sample that has at least two values."""
    variances = {key: max(_TINY, variance(own)) for key, own in logs.items() if len(own) > 1}
    freedoms = {key: len(logs[key]) - 1 for key in variances}
    usual, weight = _prior(list(variances.values()), list(freedoms.values()))
    weight = min(weight, _MAX_WEIGHT)
    noises = {}
    for key, own in variances.items():
        freedom = freedoms[key]
        borrowed = min(weight, _INDEPENDENT_SHARE * (sum(freedoms.values()) - freedom))
        share = freedom / (freedom + weight)
        deviation = math.sqrt(share * own + (1 - share) * usual)
        factor = 1 + _WIDENING + _WIDENING_IF_ALONE / math.sqrt(len(variances))
        noises[key] = Noise(factor * deviation, freedom + borrowed)
    return noises


def _prior(variances: Sequence[float], freedoms: Sequence[int]) -> tuple[float, float]:
    """Return the usual variance, and the degrees of freedom that it is worth."""
    from scipy.optimize import brentq
    from scipy.special import digamma, polygamma

    if len(variances) < 2:
        return 0, 0
    pairs = zip(variances, freedoms, strict=True)
    logs = [math.log(own) - digamma(count / 2) + math.log(count / 2) for own, count in pairs]
    # How much more the variances differ than chance would have them.
    excess = variance(logs) - fmean(float(polygamma(1, count / 2)) for count in freedoms)
    if excess < 1e-3:
        return fmean(variances, freedoms), math.inf
    half = brentq(lambda value: polygamma(1, value) - excess, 1e-3, 1e4)
    return math.exp(fmean(logs) + digamma(half) - math.log(half)), 2 * half
