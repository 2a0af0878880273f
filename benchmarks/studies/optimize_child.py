"""Runs one study on one side. Arguments: OBJECTIVE SIDE, where the side is "ours" or "optuna"."""

import sys

from benchmarks.searches import everyday_cases


def holding_the_gil():
    """A small network's steps are mostly Python, between short calls of NumPy."""
    from sklearn.neural_network import MLPClassifier

    X, y = everyday_cases.bundled("digits")

    def objective(trial):
        rate = trial.suggest_float("rate", 1e-4, 1e-2, log=True)
        model = MLPClassifier((16,), batch_size=16, learning_rate_init=rate, random_state=0)
        for epoch in range(30):
            model.partial_fit(X[:1400], y[:1400], classes=range(10))
            score = model.score(X[1400:], y[1400:])
            trial.report(score, epoch)
        return score

    return objective, 55


def xgboost():
    from sklearn.model_selection import cross_val_score
    from xgboost import XGBClassifier

    X, y = everyday_cases.flights(40_000, "codes")

    def objective(trial):
        depth = trial.suggest_int("max_depth", 3, 9)
        rate = trial.suggest_float("learning_rate", 0.01, 0.3, log=True)
        model = XGBClassifier(n_estimators=200, max_depth=depth, learning_rate=rate, n_jobs=1)
        return cross_val_score(model, X, y, cv=3, scoring="roc_auc").mean()

    return objective, 75


# Each returns an objective, and the count of trials that takes about a minute on 2 cores.
OBJECTIVES = {"holding_the_gil": holding_the_gil, "xgboost": xgboost}


def main(name, side):
    import optuna

    objective, trials = OBJECTIVES[name]()
    study = optuna.create_study(direction="maximize")
    for number in range(trials):  # With threads, even a seeded sampler would not repeat itself.
        rate = 0.01 * 30 ** (number / trials)
        params = {"rate": rate / 100, "learning_rate": rate, "max_depth": 3 + number % 7}
        study.enqueue_trial(params)

    if side == "ours":
        import throughput

        throughput.optimize(study, objective, trials)
    else:
        study.optimize(objective, trials, n_jobs=-1)


if __name__ == "__main__":
    main(*sys.argv[1:])
