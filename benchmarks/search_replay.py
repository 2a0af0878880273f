"""Whole searches on simulated machines of 16 and 64 CPUs, from durations that are recorded here.

Usage: search_replay.py [pruned] [CASE...]. The cases are the everyday suite or, with "pruned",
three of random_searches.py. Imports, planning, the workers' start and the refit are all timed here
and counted. scikit-learn's dispatch is free, and one fold of its ensembles stands for all.

"before" is the schedule of commit 630ed82, which was also run on 16 real cores and so checks the
simulation: fresh workers beside a caller that trains, with no refit or fit that begins early.
"""

import heapq
import pickle
import resource
import subprocess
import sys
import time
from collections import defaultdict
from contextlib import ExitStack
from functools import partial
from importlib import import_module
from pathlib import Path
from statistics import geometric_mean, median
from tempfile import TemporaryDirectory
from unittest.mock import patch

import everyday
import random_searches
from common import HERE, MACHINE
from msgspec.structs import replace
from replay import Recording, Replay, Start, on_threads
from sklearn import model_selection
from sklearn.base import clone, is_classifier
from sklearn.linear_model import Ridge

import throughput
from throughput.api import search_cv
from throughput.records.machine import Cpu
from throughput.search.callers.drop_in import search as drop_in
from throughput.search.engine import choice, driver
from throughput.search.engine.backends import pool, thread_limits
from throughput.search.engine.sources import in_stages
from throughput.search.training.sharing import split_off_final

MACHINES = (16, 64)
PRUNED = ("flights", "census", "wine")
REPEATS = 3
# Loads a search and its data, and ends. With "start", it prints how long a new worker takes.
PROCESS = """
import importlib, os, pickle, sys, time
home = importlib.import_module(sys.argv[2])
home.GridSearchCV
model, X, y = pickle.load(open(sys.argv[1], "rb"))
if sys.argv[2] == "throughput":  # A process that has forked is slower to end.
    os.waitpid(os.fork() or os._exit(0), 0)
if sys.argv[3:]:
    from sklearn.dummy import DummyRegressor
    score = lambda *_: (model, time.time())[1]
    search = home.GridSearchCV(DummyRegressor(), {}, scoring=score, cv=2, n_jobs=2, refit=False)
    start = time.time()
    print(search.fit([[0], [1]], [0, 1]).best_score_ - start)
"""


def process_costs(model, X, y):
    """Time our process and scikit-learn's with no search, and the start of a fresh worker."""

    def run(*arguments):
        start = time.perf_counter()
        printed = subprocess.check_output([sys.executable, "-c", PROCESS, *arguments], cwd=HERE)
        return float(printed or time.perf_counter() - start)

    with TemporaryDirectory() as folder:
        file = Path(folder, "search")
        file.write_bytes(pickle.dumps((model, X, y)))
        peer = "sklearn.model_selection"
        runs = [
            (run(file, "throughput"), run(file, peer), run(file, peer, "start"))
            for _ in range(REPEATS)
        ]
    return map(median, zip(*runs, strict=True))


def fork_costs():
    """Time real forks, and count all of a worker's CPU time for a trivial fit as its start."""
    forks, add = [], pool.PoolBackend._add_worker

    def timed_add(backend):
        start = time.thread_time()
        add(backend)
        forks.append(time.thread_time() - start)

    def childrens_seconds():
        return sum(resource.getrusage(resource.RUSAGE_CHILDREN)[:2])

    before = childrens_seconds()
    search = throughput.GridSearchCV(Ridge(), {"alpha": range(1, 9)}, cv=2, layout="16x1")
    with patch.object(pool.PoolBackend, "_add_worker", timed_add):
        search.fit(*everyday.bundled("diabetes"))
    return Start(median(forks), (childrens_seconds() - before) / len(forks))


def their_fits(search, X, y):
    """Return the seconds of each of scikit-learn's fits, and of the refit, on one thread."""
    cv = model_selection.check_cv(search.cv, y, classifier=is_classifier(search))
    splits = list(cv.split(X, y))
    # An ensemble takes as long on every fold. A solver may take ten times as long on one.
    final = split_off_final(search.estimator)[1]
    is_ensemble = hasattr(final, "n_estimators") or hasattr(final, "max_leaf_nodes")
    by_fold = []
    with thread_limits(1):
        for split in splits[:1] if is_ensemble else splits:
            fitted = clone(search).set_params(cv=[split]).fit(X, y)
            results = fitted.cv_results_
            by_fold.append(results["mean_fit_time"] + results["mean_score_time"])
    by_fold *= len(splits) // len(by_fold)
    return [
        seconds for folds in zip(*by_fold, strict=True) for seconds in folds
    ], fitted.refit_time_


def refit_seconds(search, seconds, cpus, lends_to_forests):
    """A model has every CPU if it takes them by itself, or if it is a forest that is lent them."""
    final = split_off_final(search.estimator)[1]
    name = type(final).__name__
    takes_all = name.startswith(("XGB", "Hist")) and getattr(final, "n_jobs", None) is None
    is_lent = lends_to_forests and name.startswith(("RandomForest", "ExtraTrees"))
    return on_threads(seconds, cpus) if takes_all or is_lent else seconds


def their_search(search, fits, cpus, start):
    """The better of n_jobs=-1, which takes the fits in order, and n_jobs=1."""
    free = [start] * cpus
    for seconds in fits:
        heapq.heapreplace(free, free[0] + seconds)
    return min(max(free), refit_seconds(search, sum(fits), cpus, lends_to_forests=False))


def our_search(search, X, y, recording, start, cpus):
    """Return the seconds until the last result, and whether a worker has made the refit by then."""
    backends, train = [], driver.train

    class Replayed(Exception):
        pass

    def backend(chosen, work, *_):
        backends.append(Replay(chosen, work, recording, start, cpus))
        backends[0].now = time.perf_counter() - began
        return backends[0]

    def train_and_stop(work, where):
        train(work, where)
        raise Replayed(bool(getattr(work.source, "best_refit", None)))

    many = tuple(Cpu(cpu, core=cpu) for cpu in range(cpus))
    machine = replace(MACHINE, cpus=many, quota_cpus=None, available_bytes=cpus * 8 * 10**9)
    with ExitStack() as stack:
        stack.enter_context(
            patch.object(search_cv, "machine_and_layout", lambda *_: (machine, None))
        )
        stack.enter_context(patch.object(driver, "_backend", backend))
        stack.enter_context(patch.object(driver, "train", train_and_stop))
        stack.enter_context(patch.object(choice, "TINY_DATA_BYTES", 0))  # It has no real caller.
        stack.enter_context(patch.object(driver, "fork_hazard", lambda _: None))
        if start.caller_trains:
            stack.enter_context(patch.object(drop_in, "trains_on_one_cpu", lambda _: False))
            stack.enter_context(patch.object(in_stages, "likely_next", lambda *_: ()))
        began = time.perf_counter()
        try:
            search.fit(X, y)
        except Replayed as replayed:
            return backends[0].now, replayed.args[0]


def replay(case, make_search, X, y, machines, forked):
    """Yield each schedule and machine, with our speed ÷ scikit-learn's."""
    theirs, ours = make_search(model_selection), make_search(throughput)
    our_process, their_process, worker_start = process_costs(theirs.estimator, X, y)
    fits, refit = their_fits(theirs, X, y)
    recording, cells = Recording(refit), []
    schedules = {"before": Start(0, worker_start, caller_trains=True), "now": forked}
    for cpus in machines:
        peer = their_process + their_search(theirs, fits, cpus, worker_start)
        peer += refit_seconds(theirs, refit, cpus, lends_to_forests=False)
        for name, start in schedules.items():
            seconds, is_refitted = our_search(ours, X, y, recording, start, cpus)
            seconds += our_process
            seconds += 0 if is_refitted else refit_seconds(ours, refit, cpus, lends_to_forests=True)
            cells.append(f"{cpus} {name} {peer / seconds:.2f}× ({seconds:.2f}, {peer:.2f})")
            yield (name, cpus), peer / seconds
    costs = f"processes {our_process:.2f}, {their_process:.2f}; start {worker_start:.2f}"
    print(f"{case}: {', '.join(cells)}; {costs}; refit {refit:.2f}", flush=True)


def pruned_search(case, home):
    model, space, options = random_searches.SEARCHES[case][1]()
    own = {"prune": True} if home is throughput else {}
    return home.RandomizedSearchCV(model, space, **options, **own)


def main(*names):
    is_pruned = "pruned" in names
    usual = PRUNED if is_pruned else [case.__name__ for case in everyday.SUITE]
    for library in ("lightgbm", "xgboost"):
        import_module(library)  # A fork takes longer with these loaded.
    forked, speeds = fork_costs(), defaultdict(list)
    print(f"Simulated. Our speed ÷ scikit-learn's, with the seconds of each. {forked}")
    for case in [name for name in names if name != "pruned"] or usual:
        X, y = random_searches.SEARCHES[case][0]() if is_pruned else everyday.data_for(case)
        make_search = partial(pruned_search if is_pruned else everyday.search_for, case)
        machines = MACHINES[:1] if is_pruned else MACHINES
        for key, speed in replay(case, make_search, X, y, machines, forked):
            speeds[key].append(speed)
    for (name, cpus), own in speeds.items():
        print(
            f"{cpus} CPUs, {name}: geometric mean {geometric_mean(own):.2f}×, least {min(own):.2f}×"
        )


if __name__ == "__main__":
    main(*sys.argv[1:])
