"""Runs one Optuna study in one way. Its argument is a JSON list of the arguments of `main`."""

import json
import sys
import time
from statistics import fmean

from benchmarks.studies.racing_cases import STUDIES, folds


def objective_of(case, way):
    """Return the objective with which a way runs a study."""
    X, y = case.data()
    options = {"cv": folds(), "scoring": case.scoring}

    def ours(trial):
        from throughput import cross_val_score

        raced_trial = None if way == "unraced" else trial
        return cross_val_score(case.model(trial, None), X, y, trial=raced_trial, **options).mean()

    def plain(trial):
        from sklearn.model_selection import cross_val_score

        model = case.model(trial, None if way == "model's threads" else 1)
        n_jobs = -1 if way == "folds at once" else None
        return cross_val_score(model, X, y, n_jobs=n_jobs, **options).mean()

    def pruned_by_optuna(trial):
        from optuna import TrialPruned
        from sklearn.model_selection import cross_val_score

        model = case.model(trial, None)
        scores = []
        for step, split in enumerate(folds().split(X)):
            scores.extend(cross_val_score(model, X, y, cv=[split], scoring=case.scoring))
            trial.report(scores[-1] if way == "wilcoxon" else fmean(scores), step)
            if len(scores) < folds().n_splits and trial.should_prune():
                raise TrialPruned
        return fmean(scores)

    if way in ("median", "wilcoxon"):
        return pruned_by_optuna
    return ours if way in ("raced", "unraced", "longer") else plain


def main(name, way, seed, trials, deadline):
    """Print the best score, the count of trials, and the time of all but the first.

    The study ends after some `trials` or at a `deadline` of `time.time()`. The other is None.
    """
    import optuna

    pruners = {"median": optuna.pruners.MedianPruner, "wilcoxon": optuna.pruners.WilcoxonPruner}
    pruner = pruners[way]() if way in pruners else None
    sampler = optuna.samplers.TPESampler(seed=seed)
    study = optuna.create_study(direction="maximize", sampler=sampler, pruner=pruner)
    objective = objective_of(STUDIES[name], way)

    timeout = None if deadline is None else deadline - time.time()
    study.optimize(objective, trials, timeout, n_jobs=-1 if way == "threaded" else 1)

    later_seconds = sum(trial.duration.total_seconds() for trial in study.trials[1:])
    print(json.dumps([study.best_value, len(study.trials), later_seconds]))


if __name__ == "__main__":
    main(*json.loads(sys.argv[1]))
