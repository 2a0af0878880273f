"""Whole processes: `throughput.optimize` against `study.optimize` with a thread for each CPU.

Usage: optimize.py [PAIRS] [OBJECTIVE...]. Both sides run the same trials, which take about a minute
on 2 cores. The figure is our speed ÷ Optuna's.
"""

import subprocess
import sys
import time
from statistics import geometric_mean

import everyday


def holding_the_gil():
    """A small network's steps are mostly Python, between short calls of NumPy."""
    from sklearn.neural_network import MLPClassifier

    X, y = everyday.bundled("digits")

    def objective(trial):
        rate = trial.suggest_float("rate", 1e-4, 1e-2, log=True)
        model = MLPClassifier((16,), batch_size=16, learning_rate_init=rate, random_state=0)
        for epoch in range(30):
            model.partial_fit(X[:1400], y[:1400], classes=range(10))
            trial.report(score := model.score(X[1400:], y[1400:]), epoch)
        return score

    return objective, 55


def xgboost():
    from sklearn.model_selection import cross_val_score
    from xgboost import XGBClassifier

    X, y = everyday.flights(40_000, "codes")

    def objective(trial):
        depth = trial.suggest_int("max_depth", 3, 9)
        rate = trial.suggest_float("learning_rate", 0.01, 0.3, log=True)
        model = XGBClassifier(n_estimators=200, max_depth=depth, learning_rate=rate, n_jobs=1)
        return cross_val_score(model, X, y, cv=3, scoring="roc_auc").mean()

    return objective, 75


OBJECTIVES = {own.__name__: own for own in (holding_the_gil, xgboost)}


def run_one(name, side):
    import optuna

    import throughput

    objective, trials = OBJECTIVES[name]()
    study = optuna.create_study(direction="maximize")
    for number in range(trials):  # With threads, even a seeded sampler would not repeat itself.
        rate = 0.01 * 30 ** (number / trials)
        study.enqueue_trial(
            {"rate": rate / 100, "learning_rate": rate, "max_depth": 3 + number % 7}
        )
    if side == "ours":
        throughput.optimize(study, objective, trials)
    else:
        study.optimize(objective, trials, n_jobs=-1)


def seconds(name, side):
    start = time.perf_counter()
    subprocess.run([sys.executable, __file__, "--one", name, side], check=True, capture_output=True)
    return time.perf_counter() - start


def main(pairs="3", *names):
    for name in names or OBJECTIVES:
        speeds = []
        for pair in range(int(pairs)):
            took = {side: seconds(name, side) for side in ("optuna", "ours")[:: (-1) ** pair]}
            speeds.append(took["optuna"] / took["ours"])
        print(
            f"{name}: {geometric_mean(speeds):.2f}× ({min(speeds):.2f}–{max(speeds):.2f}, "
            f"{pairs} pairs); Optuna took {took['optuna']:.0f} s",
            flush=True,
        )


if __name__ == "__main__":
    if sys.argv[1:2] == ["--one"]:
        run_one(*sys.argv[2:])
    else:
        main(*sys.argv[1:])
