"""How long a number of models take, when each worker takes the next as soon as it is free."""

import math
from functools import cache

import numpy as np

# By this many waves the workers have fallen out of step, and each further wave adds one latency.
_WAVES = 30
_DRAWS = 100_000


def latencies_needed(models: int, workers: int, spread: float) -> float:
    """Return the time in mean latencies. `spread` is their standard deviation ÷ their mean.

    With no spread that is whole waves. With some, the last wave waits for its slowest model, but
    early finishers also start the next wave sooner, so it is simulated.
    """
    waves = -(-models // workers)
    if spread <= 0 or workers == 1:
        return waves
    steady = max(0, waves - _WAVES)
    return steady + float(_finishes(workers, spread)[models - steady * workers - 1])


@cache
def _finishes(workers: int, spread: float) -> np.ndarray:
    """Return the mean time at which the first n models to start have all ended, for each n."""
    shape = (max(4, _DRAWS // (workers * 2 * _WAVES)), workers, 2 * _WAVES)
    sigma = math.sqrt(math.log1p(spread**2))
    latencies = np.random.default_rng(0).lognormal(0, sigma, shape)
    latencies /= latencies.mean(axis=(0, 1))
    ends = latencies.cumsum(axis=2).reshape(len(latencies), -1)
    order = (ends - latencies.reshape(ends.shape)).argsort(axis=1, kind="stable")
    in_order = np.take_along_axis(ends, order[:, : workers * _WAVES], axis=1)
    return np.asarray(np.maximum.accumulate(in_order, axis=1).mean(axis=0))
