"""Simulated fold scores, of candidates whose true scores are known."""

import numpy as np

from throughput.analysis.ties import ties_with_first

NOISE = 0.01
# How far each candidate's true score is below the best, in deviations of one fold's noise.
FIELDS = {
    "2 close": [0, 0.1],
    "8 close": np.linspace(0, 0.5, 8),
    "24 spread": np.linspace(0, 6, 24),
    "200 alike": np.linspace(0, 0.01, 200),
}
CLEARLY_WORSE = 12


def kept_in_a_draw(gaps, folds, random, noise_spread=1):
    """Return whether the truly best is the winner or a tie, and whether a clearly worse one is.

    The candidates' own noises differ by a factor of up to `noise_spread`.
    """
    gaps = np.append(gaps, CLEARLY_WORSE)
    deviations = noise_spread ** random.uniform(-1, 0, size=(len(gaps), 1))
    noise = deviations * random.normal(size=(len(gaps), folds))
    difficulty = 3 * random.normal(size=folds)
    scores = 0.8 + NOISE * (difficulty + noise - gaps[:, None])
    order = np.argsort(-scores.mean(axis=1))
    kept = order[[0, *ties_with_first(scores[order])]]
    return 0 in kept, len(gaps) - 1 in kept


def shares_kept(gaps, folds, draws, noise_spread=1):
    random = np.random.default_rng(0)
    results = [kept_in_a_draw(gaps, folds, random, noise_spread) for _ in range(draws)]
    return np.mean(results, axis=0)
