"""Runs one random search in one way. Its argument is a folder, with the pickles "in" and "out".

Each way takes a model, its space, the search's options, X and y. It returns the parameters that it
picks, except that the full search returns its `cv_results_`.
"""

import os
import pickle
import sys
from pathlib import Path
from statistics import fmean

from benchmarks.searches import random_cases


def scikit_learns_search(model, space, options, X, y):
    from sklearn.model_selection import RandomizedSearchCV

    return RandomizedSearchCV(model, space, n_jobs=-1, **options).fit(X, y)


def full(model, space, options, X, y, **_):
    return scikit_learns_search(model, space, options, X, y).cv_results_


def ours(model, space, options, X, y, **_):
    from throughput import RandomizedSearchCV

    return RandomizedSearchCV(model, space, prune=True, **options).fit(X, y).best_params_


def fewer(model, space, options, X, y, share, **_):
    """Search only a share of the candidates."""
    count = max(1, round(share * options["n_iter"]))
    return scikit_learns_search(model, space, options | {"n_iter": count}, X, y).best_params_


def halving(model, space, options, X, y, **_):
    """Halve on rounds or trees where the model has them, and otherwise on rows."""
    from sklearn.experimental import enable_halving_search_cv  # noqa: F401
    from sklearn.model_selection import HalvingRandomSearchCV

    space = dict(space)
    resource = {"resource": "n_samples"}
    if "n_estimators" in space:
        _, most_rounds = space.pop("n_estimators").support()
        resource = {"resource": "n_estimators", "max_resources": int(most_rounds)}

    options = dict(options, min_resources="exhaust")
    options["n_candidates"] = options.pop("n_iter")
    search = HalvingRandomSearchCV(model, space, n_jobs=-1, **resource, **options)
    return search.fit(X, y).best_params_


def fold_scores(model, params, options, X, y):
    """Yield a candidate's score on each fold, which is trained only when it is asked for."""
    from sklearn.base import clone
    from sklearn.metrics import get_scorer

    for train, test in options["cv"].split(X, y):
        fitted = clone(model).set_params(**params).fit(X[train], y[train])
        yield get_scorer(options["scoring"])(fitted, X[test], y[test])


def on_one_thread(model):
    return model.set_params(n_jobs=1) if "n_jobs" in model.get_params() else model


def optuna(model, space, options, X, y, **_):
    """Try the full search's candidates under Optuna's default pruner, with each fold a step."""
    from optuna import TrialPruned, create_study
    from sklearn.model_selection import ParameterSampler

    sampler = ParameterSampler(space, options["n_iter"], random_state=options["random_state"])
    candidates = list(sampler)

    def objective(trial):
        scores = []
        for score in fold_scores(on_one_thread(model), candidates[trial.number], options, X, y):
            scores.append(score)
            trial.report(fmean(scores), len(scores))
            if trial.should_prune():
                raise TrialPruned
        return fmean(scores)

    study = create_study(direction="maximize")
    study.optimize(objective, len(candidates), n_jobs=-1)
    best = candidates[study.best_trial.number]
    model.set_params(**best).fit(X, y)
    return best


def flaml(model, space, options, X, y, seconds, **_):
    """Let FLAML search the same space for some seconds, starting from its cheapest corner."""
    from flaml import tune

    def domain(distribution):
        low, high = distribution.support()
        if distribution.dist.name == "randint":
            return tune.randint(int(low), int(high) + 1)
        if distribution.dist.name == "uniform":
            return tune.uniform(low, high)
        return tune.loguniform(low, high)

    # Whole numbers are sizes, of which the least is the cheapest, unless they are a minimum.
    cheapest = {
        name: int(distribution.support()[0])
        for name, distribution in space.items()
        if distribution.dist.name == "randint" and not name.startswith("min_")
    }
    if "n_jobs" in model.get_params():
        model.set_params(n_jobs=os.cpu_count())  # Without Ray, it runs one trial at a time.
    best = tune.run(
        lambda params: {"score": fmean(fold_scores(model, params, options, X, y))},
        {name: domain(distribution) for name, distribution in space.items()},
        low_cost_partial_config=cheapest,
        metric="score",
        mode="max",
        num_samples=-1,
        time_budget_s=seconds,
        verbose=0,
    ).best_config
    model.set_params(**best).fit(X, y)
    return best


WAYS = {way.__name__: way for way in (full, ours, fewer, halving, optuna, flaml)}


def main(folder):
    name, way, seed, X, y, limits = pickle.loads(Path(folder, "in").read_bytes())
    model, space, options = random_cases.arguments_for(name)
    result = WAYS[way](model, space, options | {"random_state": seed}, X, y, **limits)
    Path(folder, "out").write_bytes(pickle.dumps(result))


if __name__ == "__main__":
    main(sys.argv[1])
