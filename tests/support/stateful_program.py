"""A user's program that changes every kind of state, and asks each entry point what a fit sees.

Usage: stateful_program.py WAY [ENTRY_POINT...], in an empty folder. It prints a line of JSON with,
for each entry point, the kinds that some fit missed, and whether any fit ran in another process.
"""

import json
import sys
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack, nullcontext
from pathlib import Path

# For each kind of state: what the program does, and what then holds in a fit.
KINDS = {
    "a number": ("features.NUMBER = 2", "NUMBER == 2"),
    "an array": ("features.ARRAY[1] = 2", "ARRAY[1] == 2"),
    "a frame": ("features.FRAME = features.FRAME + 2", "FRAME.a[0] == 2"),
    "a nested dict": ("features.OPTIONS['a']['b'] = 2", "OPTIONS['a']['b'] == 2"),
    "a class's attribute": ("features.Config.rate = 2", "Config.rate == 2"),
    "a replaced function": ("features.helper = lambda: 2", "helper() == 2"),
    "a script's own global": ("features.script = lambda: OWN; OWN = 2", "script() == 2"),
    "another module": ("other.VALUE = 2", "other.VALUE == 2"),
    "a module that the fit imports": ("late.VALUE = 2", "from_late() == 2"),
    "a name that is computed": ("other.SECOND = 2", "getattr(other, 'SEC' + name()) == 2"),
    "a cached function": ("features.CACHED = 2", "cached() == 2"),
    "a cached singleton": ("features.singleton()['a'] = 2", "singleton()['a'] == 2"),
    "a property's setter": ("features.SET = 2", "Config().set_size() == 2"),
    "a sentinel": ("AUTO = features.AUTO; features.mode = lambda: AUTO", "mode() is AUTO"),
    "a script's cached function": ("features.memo = functools.cache(lambda: 2)", "memo() == 2"),
    "the arguments": ("sys.argv.append('two')", "sys.argv[-1] == 'two'"),
    "an installed package": ("firms.LIMIT = 2", "firms.LIMIT == 2"),
    "a patched library": (
        "sklearn.utils.gen_batches = lambda: 2",
        "sklearn.utils.gen_batches() == 2",
    ),
    "scikit-learn's settings": (
        "sklearn.set_config(working_memory=2)",
        "sklearn.get_config()['working_memory'] == 2",
    ),
    "xgboost's settings": (
        "xgboost.set_config(verbosity=0)",
        "not xgboost.get_config()['verbosity']",
    ),
    "NumPy's errors": ("numpy.seterr(under='warn')", "numpy.geterr()['under'] == 'warn'"),
    "pandas' options": (
        "pandas.set_option('compute.use_numexpr', False)",
        "not pandas.get_option('compute.use_numexpr')",
    ),
    "the working folder": ("os.chdir('inner')", "os.path.exists('marker')"),
}
IMPORTS = "import functools, os, sys, firms, numpy, other, pandas, sklearn.utils, xgboost"
FEATURES = f"""{IMPORTS}
from sklearn.base import BaseEstimator, RegressorMixin

NUMBER, CACHED, CALLER = 1, 1, 0
ARRAY, FRAME, OPTIONS = numpy.zeros(3), pandas.DataFrame({{"a": [0]}}), {{"a": {{"b": 1}}}}

class Config:
    rate = 1
    size = property(None, lambda self, size: vars(self).update(kept=size * SET))

    def set_size(self, words=frozenset("a set of letters")):
        self.size = 1
        return self.kept

@functools.cache
def singleton():
    return {{"a": 1}}

SET, AUTO, mode, memo = 1, object(), None, None

def helper():
    return 1

def script():
    return 1

def name():
    return "OND"

@functools.cache
def cached():
    return CACHED

def from_late():
    import late
    return late.VALUE

def missed(*_):
    checks = [{", ".join(check for _, check in KINDS.values())}, os.getpid() == CALLER]
    return float(sum(2**bit for bit, holds in enumerate(checks) if not holds))

class Model(RegressorMixin, BaseEstimator):
    def __init__(self, number=0):
        self.number = number

    def fit(self, X, y):
        self.missed_, self.drawn_ = missed(), numpy.random.random()
        return self

    def predict(self, X):
        return numpy.full(len(X), self.missed_)

    def score(self, X, y):
        return self.missed_
"""


def set_up():
    folder = Path.cwd()
    for name in ("inner", "site-packages"):
        (folder / name).mkdir(exist_ok=True)
    (folder / "inner/marker").touch()
    (folder / "features.py").write_text(FEATURES)
    (folder / "site-packages/firms.py").write_text("LIMIT = 1")
    for name in ("other", "late"):
        (folder / f"{name}.py").write_text("VALUE = SECOND = 1")
    sys.path += [str(folder), str(folder / "site-packages")]


def entry_points(options):
    """Return a function for each, which returns what each of its fits saw."""
    import features
    import numpy as np
    import pandas as pd

    import throughput

    X = pd.DataFrame({"key": np.arange(40) % 4, "x": np.arange(40.0) % 7})
    y = np.arange(40) / 7

    def search(**own):
        model = throughput.GridSearchCV(features.Model(), {"number": [0, 1]}, cv=2, **own | options)
        results = model.fit(X, y).cv_results_
        return [*results["split0_test_score"], *results["split1_test_score"]]

    def per_group():
        np.random.seed(0)
        first = throughput.PerGroup(features.Model(), "key", **options).fit(X, y)
        np.random.seed(0)
        second = throughput.PerGroup(features.Model(), "key", **options).fit(X, y)
        draws = [[own.drawn_ for own in fit.models_.values()] for fit in (first, second)]
        assert draws[0] == draws[1] and len(set(draws[0])) == 4
        assert {type(model) for model in first.models_.values()} == {features.Model}
        return first.predict(X)

    def optimize():
        import optuna

        throughput.optimize(study := optuna.create_study(), features.missed, 2, **options)
        return [trial.value for trial in study.trials]

    def sweep(model, *data, **own):
        out = Path(f"run-{len(list(Path().iterdir()))}").absolute()
        swept = throughput.sweep(model, *data, sweep=own, out=out, dashboard="off", **options)
        return [candidate.score for candidate in swept._summary.candidates]

    return {
        "search": search,
        "n_jobs": lambda: search(n_jobs=2),
        "layout": lambda: search(layout="1x1"),
        "time_budget": lambda: search(time_budget="10m"),
        "PerGroup": per_group,
        "optimize": optimize,
        "sweep": lambda: sweep(features.Model(), X, y, params={"number": [0, 1]}),
        "sweep of a function": lambda: sweep(features.missed, models=2),
    }


def main(way, *names):
    set_up()
    import joblib

    from throughput.search.engine import choice
    from throughput.system import PROCESSES

    choice.FRESH_START_SECONDS = 0
    PROCESSES.can_fork &= way != "fresh"
    with ExitStack() as stack:
        options = {}
        if way == "cluster":
            import throughput

            options["scheduler"] = stack.enter_context(throughput.cluster("1x1"))

        def run():
            changes = "\n".join(change for change, _ in KINDS.values())
            exec(f"{IMPORTS}, features, late\n{changes}\nfeatures.CALLER = os.getpid()", globals())
            calls = entry_points(options)
            with joblib.parallel_config("loky", n_jobs=2) if way == "joblib" else nullcontext():
                return {name: [int(seen) for seen in calls[name]()] for name in names or calls}

        seen = ThreadPoolExecutor(1).submit(run).result() if way == "thread" else run()
    report = {
        name: {
            "missed": [kind for bit, kind in enumerate(KINDS) if any(n >> bit & 1 for n in fits)],
            "on workers": any(n >> len(KINDS) for n in fits),
        }
        for name, fits in seen.items()
    }
    print(json.dumps(report))


if __name__ == "__main__":
    main(*sys.argv[1:])
