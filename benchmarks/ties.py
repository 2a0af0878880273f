"""How often the truly best candidate is a sweep's winner or among its ties.

The first part is simulated. The second trains real trees on small samples of the flights, and takes
the best on average over all samples as the truth.
"""

import sys

import everyday
import numpy as np
from common import HERE
from sklearn.model_selection import GridSearchCV, KFold
from sklearn.tree import DecisionTreeClassifier

sys.path.append(str(HERE.parent / "tests"))
from support.ties import FIELDS, shares_kept

from throughput.analysis.ties import ties_with_first

DRAWS = 4000
SAMPLES, ROWS = 200, 3000
GRID = {"max_depth": [1, 3, 5, 8], "min_samples_leaf": [1, 20, 60]}


def real_fold_scores(folds):
    """Yield each sample's scores, with a row for each candidate."""
    X, y = map(np.asarray, everyday.flights(None, "codes"))
    for seed in range(SAMPLES):
        rows = np.random.default_rng(seed).choice(len(y), ROWS, replace=False)
        tree = DecisionTreeClassifier(random_state=0)
        search = GridSearchCV(tree, GRID, scoring="roc_auc", cv=KFold(folds), refit=False)
        results = search.fit(X[rows], y[rows]).cv_results_
        yield np.transpose([results[f"split{fold}_test_score"] for fold in range(folds)])


def with_real_models(folds):
    samples = list(real_fold_scores(folds))
    truth = np.mean(samples, axis=(0, 2))
    kept = np.zeros(len(truth))
    for scores in samples:
        order = np.argsort(-scores.mean(axis=1))
        kept[order[[0, *ties_with_first(scores[order])]]] += 1 / SAMPLES
    print(
        f"Real trees, {folds} folds: the best was kept in {kept[truth.argmax()]:.1%}, and the "
        f"worst, {np.ptp(truth):.3f} behind, in {kept[truth.argmin()]:.1%}"
    )


if __name__ == "__main__":
    for name, gaps in FIELDS.items():
        for folds in (3, 5, 10):
            for noise_spread in (1, 3):
                best, worse = shares_kept(gaps, folds, DRAWS, noise_spread)
                print(
                    f"Simulated, {name}, {folds} folds, noises within {noise_spread}×: the best "
                    f"was kept in {best:.1%}, and a clearly worse one in {worse:.1%}"
                )
    for folds in (3, 5):
        with_real_models(folds)
