"""Which candidates tie with the best, on simulated scores."""

import pytest
from support.ties import FIELDS, shares_kept

from throughput.analysis.ties import ties_with_first


@pytest.mark.parametrize("noise_spread", [1, 3])
@pytest.mark.parametrize("folds", [3, 5])
@pytest.mark.parametrize("field", FIELDS)
def test_the_truly_best_is_kept_and_a_clearly_worse_one_is_not(field, folds, noise_spread):
    best, worse = shares_kept(FIELDS[field], folds, 200, noise_spread)
    assert best >= 0.95
    assert worse <= 0.02


@pytest.mark.parametrize(
    ("scores", "ties"),
    [
        ([[0.9, 0.8, 0.7], [0.9, 0.8, 0.7]], [1]),
        ([[1, 1, 1], [1, 1, 1], [0.9, 0.9, 0.9]], [1]),
        # The folds differ far more than the candidates, but the second loses on each.
        ([[0.9, 0.8, 0.7], [0.89, 0.791, 0.689]], []),
        ([[0.9, 0.8, 0.7], [0.91, 0.78, 0.7]], [1]),
        # A model that diverged must not make the others look alike.
        ([[0.9, 0.8, 0.7], [0.89, 0.791, 0.689], [-1e9, 0, -5]], []),
    ],
)
def test_scores_are_compared_fold_by_fold(scores, ties):
    assert ties_with_first(scores) == ties
