"""Count how often the truly best candidate is a sweep's winner or among its ties.

The first part is simulated. The second trains real trees on small samples of the flights, and takes
the best on average over all samples as the truth.
"""

from itertools import product

import click
import numpy as np
from sklearn.model_selection import GridSearchCV, KFold
from sklearn.tree import DecisionTreeClassifier
from support.ties import FIELDS, shares_kept

from benchmarks.common.options import count_option
from benchmarks.searches import everyday_cases
from throughput.analysis.ties import ties_with_first

SAMPLE_ROWS = 3000
GRID = {"max_depth": [1, 3, 5, 8], "min_samples_leaf": [1, 20, 60]}


@click.command(help=__doc__)
@count_option("--draws", 4000, "How many times each simulated case is drawn.")
@count_option("--samples", 200, "How many samples of the flights the real trees are trained on.")
def command(draws, samples):
    for field, folds, noise_spread in product(FIELDS, (3, 5, 10), (1, 3)):
        best, worse = shares_kept(FIELDS[field], folds, draws, noise_spread)
        print(
            f"Simulated, {field}, {folds} folds, noises within {noise_spread}×: the best "
            f"was kept in {best:.1%}, and a clearly worse one in {worse:.1%}"
        )
    for folds in (3, 5):
        report_real_models(folds, samples)


def report_real_models(folds, samples):
    scores_by_sample = list(real_fold_scores(folds, samples))
    true_scores = np.mean(scores_by_sample, axis=(0, 2))
    share_kept = np.zeros(len(true_scores))
    for scores in scores_by_sample:
        ranking = np.argsort(-scores.mean(axis=1))
        winner_and_ties = ranking[[0, *ties_with_first(scores[ranking])]]
        share_kept[winner_and_ties] += 1 / samples

    print(
        f"Real trees, {folds} folds: the best was kept in {share_kept[true_scores.argmax()]:.1%}, "
        f"and the worst, {np.ptp(true_scores):.3f} behind, in "
        f"{share_kept[true_scores.argmin()]:.1%}"
    )


def real_fold_scores(folds, samples):
    """Yield each sample's scores, with a row for each candidate and a column for each fold."""
    X, y = everyday_cases.flights(None, "codes")
    for seed in range(samples):
        rows = np.random.default_rng(seed).choice(len(y), SAMPLE_ROWS, replace=False)
        tree = DecisionTreeClassifier(random_state=0)
        search = GridSearchCV(tree, GRID, scoring="roc_auc", cv=KFold(folds), refit=False)
        results = search.fit(X[rows], y[rows]).cv_results_
        yield np.transpose([results[f"split{fold}_test_score"] for fold in range(folds)])
