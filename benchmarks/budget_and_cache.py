"""How near to its `time_budget` a search ends, and what a search with a full `cache` still costs.

Usage: budget_and_cache.py [SEARCH...], with searches of random_searches.py. Each `fit` is timed in
a process of its own, and so includes its workers' start.
"""

import json
import subprocess
import sys
import time
from tempfile import TemporaryDirectory

from random_searches import SEARCHES

BUDGETS = [{"time_budget": 15}, {"time_budget": 6, "prune": True}]
CACHED_CANDIDATES = 4


def run_one(name, arguments):
    from throughput import RandomizedSearchCV

    (X, y), (model, space, options) = SEARCHES[name][0](), SEARCHES[name][1]()
    search, start = RandomizedSearchCV(model, space, **options | arguments), time.perf_counter()
    search.fit(X, y)
    print(json.dumps([time.perf_counter() - start, search.refit_time_, search.sharing_.trained]))


def fitted(name, **arguments):
    """Return the seconds of the whole `fit` and of its refit, and the fits that it trained."""
    command = [sys.executable, __file__, "--one", name, json.dumps(arguments)]
    return json.loads(subprocess.check_output(command).splitlines()[-1])


def main(*names):
    for name in names or ("flights", "forest", "svm"):
        for arguments in BUDGETS:
            seconds = fitted(name, **arguments)[0]
            print(f"{name} with {arguments}: {seconds / arguments['time_budget']:.0%} of it")
        with TemporaryDirectory() as cache:
            fitted(name, cache=cache, n_iter=CACHED_CANDIDATES)
            seconds, refit_seconds, trained = fitted(name, cache=cache, n_iter=CACHED_CANDIDATES)
            wider = fitted(name, cache=cache, n_iter=CACHED_CANDIDATES + 1)[2]
        print(
            f"{name} again: {trained} fits, and {seconds - refit_seconds:.2f} s beyond its refit. "
            f"With one more candidate: {wider} fits.",
            flush=True,
        )


if __name__ == "__main__":
    if sys.argv[1:2] == ["--one"]:
        run_one(sys.argv[2], json.loads(sys.argv[3]))
    else:
        main(*sys.argv[1:])
