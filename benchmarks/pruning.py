"""Whole processes: `prune=True` against the full search, and against other ways to save time.

Usage: pruning.py [SEEDS] [NAME...]. SEEDS is like 0,1,2: each draws the candidates of one pair. A
NAME is a search of random_searches.py, or a contestant. By default they are the boosted searches,
and "ours".

A pick's loss is how far its mean score over the folds is below the full search's best. A pick that
was not among the candidates, as FLAML's are not, is cross-validated afterwards.

    full      RandomizedSearchCV(n_jobs=-1)     halving   HalvingRandomSearchCV on rounds
    ours      our class with prune=True         optuna    the same candidates, with a MedianPruner
    fewer     full, with as many candidates as fit in the time that ours took
    flaml     FLAML's search of the same space, for the time that ours took
"""

import os
import pickle
import subprocess
import sys
import time
from pathlib import Path
from statistics import fmean, geometric_mean
from tempfile import TemporaryDirectory

from random_searches import BOOSTED, SEARCHES


def full(model, space, options, X, y, **_):
    from sklearn.model_selection import RandomizedSearchCV

    return RandomizedSearchCV(model, space, n_jobs=-1, **options).fit(X, y)


def ours(model, space, options, X, y, **_):
    from throughput import RandomizedSearchCV

    return RandomizedSearchCV(model, space, prune=True, **options).fit(X, y).best_params_


def fewer(model, space, options, X, y, share, **_):
    count = max(1, round(share * options["n_iter"]))
    return full(model, space, options | {"n_iter": count}, X, y).best_params_


def halving(model, space, options, X, y, **_):
    from sklearn.experimental import enable_halving_search_cv  # noqa: F401
    from sklearn.model_selection import HalvingRandomSearchCV

    space, options = dict(space), dict(options)
    rounds = {"resource": "n_samples"}
    if "n_estimators" in space:
        most = int(space.pop("n_estimators").support()[1])
        rounds = {"resource": "n_estimators", "max_resources": most}
    options |= {"n_candidates": options.pop("n_iter"), "min_resources": "exhaust"}
    return (
        HalvingRandomSearchCV(model, space, n_jobs=-1, **rounds, **options).fit(X, y).best_params_
    )


def fold_scores(model, params, options, X, y):
    from sklearn.base import clone
    from sklearn.metrics import get_scorer

    for train, test in options["cv"].split(X, y):
        fitted = clone(model).set_params(**params).fit(X[train], y[train])
        yield get_scorer(options["scoring"])(fitted, X[test], y[test])


def on_one_thread(model):
    return model.set_params(n_jobs=1) if "n_jobs" in model.get_params() else model


def optuna(model, space, options, X, y, **_):
    from optuna import TrialPruned, create_study
    from sklearn.model_selection import ParameterSampler

    drawn = list(ParameterSampler(space, options["n_iter"], random_state=options["random_state"]))

    def objective(trial):
        scores = []
        for score in fold_scores(on_one_thread(model), drawn[trial.number], options, X, y):
            scores.append(score)
            trial.report(fmean(scores), len(scores))
            if trial.should_prune():
                raise TrialPruned
        return fmean(scores)

    (study := create_study(direction="maximize")).optimize(objective, len(drawn), n_jobs=-1)
    model.set_params(**drawn[study.best_trial.number]).fit(X, y)
    return drawn[study.best_trial.number]


def flaml(model, space, options, X, y, seconds, **_):
    from flaml import tune

    def domain(values):
        low, high = values.support()
        if values.dist.name == "randint":
            return tune.randint(int(low), int(high) + 1)
        return (tune.uniform if values.dist.name == "uniform" else tune.loguniform)(low, high)

    cheapest = {
        name: int(own.support()[0]) for name, own in space.items() if own.dist.name == "randint"
    }
    if "n_jobs" in model.get_params():
        model.set_params(n_jobs=os.cpu_count())  # Without Ray, it runs one trial at a time.
    best = tune.run(
        lambda params: {"score": fmean(fold_scores(model, params, options, X, y))},
        {name: domain(values) for name, values in space.items()},
        low_cost_partial_config={k: v for k, v in cheapest.items() if not k.startswith("min_")},
        metric="score",
        mode="max",
        num_samples=-1,
        time_budget_s=seconds,
        verbose=0,
    ).best_config
    model.set_params(**best).fit(X, y)
    return best


CONTESTANTS = {own.__name__: own for own in (full, ours, fewer, halving, optuna, flaml)}


def run_one(folder):
    name, contestant, seed, X, y, limits = pickle.loads(Path(folder, "in").read_bytes())
    model, space, options = SEARCHES[name][1]()
    found = CONTESTANTS[contestant](model, space, options | {"random_state": seed}, X, y, **limits)
    Path(folder, "out").write_bytes(pickle.dumps(getattr(found, "cv_results_", found)))


def timed(*arguments):
    with TemporaryDirectory() as folder:
        Path(folder, "in").write_bytes(pickle.dumps(arguments))
        start = time.perf_counter()
        done = subprocess.run([sys.executable, __file__, "--one", folder], capture_output=True)
        assert not done.returncode, done.stderr.decode()
        return time.perf_counter() - start, pickle.loads(Path(folder, "out").read_bytes())


def compare(name, contestants, seed):
    """Yield each contestant with its speed, its loss, and whether that is within its own error."""
    import numpy as np

    (X, y), (model, _, options) = SEARCHES[name][0](), SEARCHES[name][1]()
    runs = {own: timed(name, own, seed, X, y, {}) for own in ("full", "ours")[:: (-1) ** seed]}
    full_seconds, results = runs.pop("full")
    limits = {"seconds": runs["ours"][0], "share": runs["ours"][0] / full_seconds}
    runs |= {own: timed(name, own, seed, X, y, limits) for own in contestants if own not in runs}
    print(f"{name}, seed {seed}: the full search took {full_seconds:.0f} s")
    for contestant, (seconds, pick) in runs.items():
        if pick in results["params"]:
            row = results["params"].index(pick)
            scores = [results[key][row] for key in results if key.startswith("split")]
        else:
            scores = list(fold_scores(model, pick, options, X, y))
        loss = np.nanmax(results["mean_test_score"]) - fmean(scores)
        speed, error = full_seconds / seconds, np.std(scores, ddof=1) / len(scores) ** 0.5
        print(f"  {contestant}: {speed:.2f}×, loss {loss:.5f}, error {error:.5f}", flush=True)
        yield contestant, (speed, loss, loss <= error)


def main(seeds="0", *names):
    contestants, rows = [name for name in names if name in CONTESTANTS], {}
    for name in [name for name in names if name not in CONTESTANTS] or BOOSTED:
        try:
            for seed in map(int, seeds.split(",")):
                for contestant, row in compare(name, contestants, seed):
                    rows.setdefault(contestant, []).append(row)
        except FileNotFoundError as missing:
            print(f"{name} is left out: there is no {missing.filename}")
    for contestant, own in rows.items():
        speeds, losses, are_close = zip(*own, strict=True)
        print(
            f"{contestant}: geometric mean {geometric_mean(speeds):.1f}×, mean loss "
            f"{fmean(losses):.4f}, within its standard error {sum(are_close)} of {len(own)} times"
        )


if __name__ == "__main__":
    if sys.argv[1:2] == ["--one"]:
        run_one(sys.argv[2])
    else:
        main(*sys.argv[1:])
