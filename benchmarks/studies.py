"""Whole processes: an Optuna study with `cross_val_score(trial=...)` against the plain objective.

Usage: studies.py [SEEDS] [NAME...]. SEEDS is like 0,1: each seeds TPE for one pair. A NAME is a
study of study_cases.py, or a contestant. By default they are the six boosted studies, and "raced".

The plain objective has whichever `n_jobs` was quicker on a few trials: that of scikit-learn's
function, or the model's own. A loss is how far a best score is below the plain study's.

    raced      ours, with the trial            median     a loop over folds, with a MedianPruner
    unraced    ours, without it                wilcoxon   the same, with a WilcoxonPruner
    longer     raced, for the plain study's time     threaded   plain, with the study's own n_jobs

The two loops give the model every CPU, and each fold is a step.
"""

import json
import subprocess
import sys
import time
from statistics import fmean, geometric_mean

from study_cases import CHOSEN_ON, HELD_OUT, STUDIES, folds

TRIALS = 60
PROBE_TRIALS = 4
PLAIN = ("folds at once", "model's threads")
CONTESTANTS = ("raced", "unraced", "longer", "median", "wilcoxon", "threaded")


def objective_of(case, contestant):
    X, y = case.data()
    options = {"cv": folds(), "scoring": case.scoring}

    def ours(trial):
        from throughput import cross_val_score

        raced = None if contestant == "unraced" else trial
        return cross_val_score(case.model(trial, None), X, y, trial=raced, **options).mean()

    def plain(trial):
        from sklearn.model_selection import cross_val_score

        model = case.model(trial, None if contestant == "model's threads" else 1)
        n_jobs = -1 if contestant == "folds at once" else None
        return cross_val_score(model, X, y, n_jobs=n_jobs, **options).mean()

    def pruned_by_optuna(trial):
        from optuna import TrialPruned
        from sklearn.model_selection import cross_val_score

        model = case.model(trial, None)
        scores = []
        for step, split in enumerate(folds().split(X)):
            scores.extend(cross_val_score(model, X, y, cv=[split], scoring=case.scoring))
            trial.report(scores[-1] if contestant == "wilcoxon" else fmean(scores), step)
            if len(scores) < folds().n_splits and trial.should_prune():
                raise TrialPruned
        return fmean(scores)

    if contestant in ("median", "wilcoxon"):
        return pruned_by_optuna
    return ours if contestant in ("raced", "unraced", "longer") else plain


def run_one(name, contestant, seed, trials, deadline):
    """Print the best score, the count of trials, and the time of all but the first."""
    import optuna

    pruners = {"median": optuna.pruners.MedianPruner, "wilcoxon": optuna.pruners.WilcoxonPruner}
    pruner = pruners[contestant]() if contestant in pruners else None
    sampler = optuna.samplers.TPESampler(seed=seed)
    study = optuna.create_study(direction="maximize", sampler=sampler, pruner=pruner)
    objective = objective_of(STUDIES[name], contestant)
    timeout = deadline and deadline - time.time()
    study.optimize(objective, trials, timeout, n_jobs=-1 if contestant == "threaded" else 1)
    later_seconds = sum(trial.duration.total_seconds() for trial in study.trials[1:])
    print(json.dumps([study.best_value, len(study.trials), later_seconds]))


def timed(name, contestant, seed, trials=TRIALS, seconds=None):
    arguments = json.dumps([name, contestant, seed, trials, seconds and time.time() + seconds])
    start = time.perf_counter()
    done = subprocess.run([sys.executable, __file__, "--one", arguments], capture_output=True)
    assert not done.returncode, done.stderr.decode()
    return time.perf_counter() - start, *json.loads(done.stdout.splitlines()[-1])


def compare(name, plain, contestants, seed):
    """Yield each contestant with its speed and its loss."""
    pair = (plain, contestants[0])[:: (-1) ** seed]
    runs = {own: timed(name, own, seed) for own in pair}
    plain_seconds, plain_best, *_ = runs.pop(plain)
    for contestant in contestants[1:]:
        limits = (None, plain_seconds) if contestant == "longer" else ()
        runs[contestant] = timed(name, contestant, seed, *limits)
    print(f"{name}, seed {seed}: {plain} took {plain_seconds:.0f} s, and found {plain_best:.4f}")
    for contestant, (seconds, best, trials, _) in runs.items():
        speed = plain_seconds / seconds
        loss = plain_best - best
        print(f"  {contestant}: {speed:.2f}×, loss {loss:.4f}, {trials} trials", flush=True)
        yield contestant, (speed, loss)


def main(seeds="0", *names):
    contestants = [name for name in names if name in CONTESTANTS] or ["raced"]
    rows = {}
    for name in [name for name in names if name in STUDIES] or CHOSEN_ON | HELD_OUT:
        plain = min(PLAIN, key=lambda own: timed(name, own, 0, PROBE_TRIALS)[-1])
        for seed in map(int, seeds.split(",")):
            for contestant, row in compare(name, plain, contestants, seed):
                part = "chosen on" if name in CHOSEN_ON else "held out"
                rows.setdefault((contestant, part), []).append(row)
    for (contestant, part), own in sorted(rows.items()):
        speeds, losses = zip(*own, strict=True)
        print(f"{contestant}, {part}: {geometric_mean(speeds):.2f}×, mean loss {fmean(losses):.4f}")


if __name__ == "__main__":
    if sys.argv[1:2] == ["--one"]:
        run_one(*json.loads(sys.argv[2]))
    else:
        main(*sys.argv[1:])
