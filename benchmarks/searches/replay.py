"""Replay whole searches on simulated machines of 16 and 64 CPUs, from durations recorded here.

By default the cases are the eleven everyday searches or, with --pruned, the random searches
flights, census and wine. Imports, planning, the workers' start and the refit are all timed here
and counted. scikit-learn's dispatch is free, and one fold of its ensembles stands for all.

"before" is the schedule of commit 630ed82, which was also run on 16 real cores and so checks the
simulation: fresh workers beside a caller that trains, with no refit or fit that begins early.
"""

import heapq
import pickle
import resource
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

import click
from msgspec.structs import replace
from sklearn import model_selection
from sklearn.base import clone, is_classifier
from sklearn.linear_model import Ridge

import throughput
from benchmarks.common.machine import MACHINE
from benchmarks.common.processes import run_timed
from benchmarks.common.skipping import require_package, without_missing
from benchmarks.searches import everyday_cases, random_cases
from benchmarks.searches.replay_backend import Recording, Replay, Start, on_threads
from throughput.api import search_cv
from throughput.records.machine import Cpu
from throughput.search.callers.drop_in import search as drop_in
from throughput.search.engine import choice, driver
from throughput.search.engine.backends import pool, thread_limits
from throughput.search.engine.sources import in_stages
from throughput.search.training.sharing import split_off_final

CPU_COUNTS = (16, 64)
BYTES_PER_CPU = 8 * 10**9
USUAL_PRUNED = ("flights", "census", "wine")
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


@click.command(help=__doc__)
@click.argument("cases", nargs=-1)
@click.option("--pruned", is_flag=True, help="Replay random searches with prune=True, on 16 CPUs.")
def command(cases, pruned):
    known_cases = random_cases.SEARCHES if pruned else everyday_cases.CASES
    if not set(cases) <= set(known_cases):
        raise click.UsageError(f"The cases are {', '.join(known_cases)}.")
    require_package("lightgbm")

    if pruned:
        cases = without_missing(cases or USUAL_PRUNED, files=random_cases.FILES_NEEDED)
        replay_all(cases, random_cases.data_for, pruned_search, CPU_COUNTS[:1])
    else:
        cases = cases or everyday_cases.SUITE_NAMES
        replay_all(cases, everyday_cases.data_for, everyday_cases.search_for, CPU_COUNTS)


def pruned_search(case, module):
    """Return a random search as a module's class, which prunes if it is ours."""
    model, space, options = random_cases.arguments_for(case)
    pruning = {"prune": True} if module is throughput else {}
    return module.RandomizedSearchCV(model, space, **options, **pruning)


def replay_all(cases, data_for, search_for, cpu_counts):
    for library in ("lightgbm", "xgboost"):
        import_module(library)  # A fork takes longer with these loaded.
    forked_start = fork_costs()
    print(f"Simulated. Our speed ÷ scikit-learn's, with the seconds of each. {forked_start}")

    speeds_by_column = defaultdict(list)
    for case in cases:
        X, y = data_for(case)
        make_search = partial(search_for, case)
        for column, speed in replay(case, make_search, X, y, cpu_counts, forked_start):
            speeds_by_column[column].append(speed)

    for (schedule, cpus), speeds in speeds_by_column.items():
        mean = geometric_mean(speeds)
        print(f"{cpus} CPUs, {schedule}: geometric mean {mean:.2f}×, least {min(speeds):.2f}×")


def replay(case, make_search, X, y, cpu_counts, forked_start):
    """Yield each schedule and count of CPUs, with our speed ÷ scikit-learn's."""
    peer = make_search(model_selection)
    ours = make_search(throughput)
    our_process, peer_process, worker_start = process_costs(peer.estimator, X, y)
    fits, refit = time_peer_fits(peer, X, y)
    recording = Recording(refit)
    schedules = {"before": Start(0, worker_start, caller_trains=True), "now": forked_start}

    cells = []
    for cpus in cpu_counts:
        peer_seconds = peer_process + simulate_peer_search(peer, fits, cpus, worker_start)
        peer_seconds += on_all_cpus(peer, refit, cpus, lends_to_forests=False)
        for schedule, start in schedules.items():
            seconds, is_refitted = simulate_our_search(ours, X, y, recording, start, cpus)
            seconds += our_process
            if not is_refitted:
                seconds += on_all_cpus(ours, refit, cpus, lends_to_forests=True)

            speed = peer_seconds / seconds
            cells.append(f"{cpus} {schedule} {speed:.2f}× ({seconds:.2f}, {peer_seconds:.2f})")
            yield (schedule, cpus), speed

    costs = f"processes {our_process:.2f}, {peer_process:.2f}; start {worker_start:.2f}"
    print(f"{case}: {', '.join(cells)}; {costs}; refit {refit:.2f}")


def process_costs(model, X, y):
    """Return the seconds of our process and scikit-learn's with no search, and a fresh worker's."""
    our_process = []
    peer_process = []
    worker_start = []
    with TemporaryDirectory() as folder:
        file = Path(folder, "search")
        file.write_bytes(pickle.dumps((model, X, y)))

        def run(*arguments):
            return run_timed([sys.executable, "-c", PROCESS, file, *arguments], cwd=folder)

        for _ in range(REPEATS):
            our_process.append(run("throughput").seconds)
            peer_process.append(run("sklearn.model_selection").seconds)
            worker_start.append(run("sklearn.model_selection", "start").result)
    return median(our_process), median(peer_process), median(worker_start)


def fork_costs():
    """Time real forks, and count all of a worker's CPU time for a trivial fit as its start."""
    fork_seconds = []
    add_worker = pool.PoolBackend._add_worker

    def add_worker_timed(backend):
        start = time.thread_time()
        add_worker(backend)
        fork_seconds.append(time.thread_time() - start)

    def childrens_cpu_seconds():
        usage = resource.getrusage(resource.RUSAGE_CHILDREN)
        return usage.ru_utime + usage.ru_stime

    before = childrens_cpu_seconds()
    search = throughput.GridSearchCV(Ridge(), {"alpha": range(1, 9)}, cv=2, layout="16x1")
    with patch.object(pool.PoolBackend, "_add_worker", add_worker_timed):
        search.fit(*everyday_cases.bundled("diabetes"))
    return Start(median(fork_seconds), (childrens_cpu_seconds() - before) / len(fork_seconds))


def time_peer_fits(search, X, y):
    """Return the seconds of each of scikit-learn's fits, and of the refit, on one thread."""
    cv = model_selection.check_cv(search.cv, y, classifier=is_classifier(search))
    splits = list(cv.split(X, y))
    # An ensemble takes as long on every fold. A solver may take ten times as long on one.
    _, final = split_off_final(search.estimator)
    is_ensemble = hasattr(final, "n_estimators") or hasattr(final, "max_leaf_nodes")
    timed_splits = splits[:1] if is_ensemble else splits

    by_fold = []
    with thread_limits(1):
        for split in timed_splits:
            fitted = clone(search).set_params(cv=[split]).fit(X, y)
            results = fitted.cv_results_
            by_fold.append(results["mean_fit_time"] + results["mean_score_time"])
    by_fold *= len(splits) // len(timed_splits)

    by_candidate = zip(*by_fold, strict=True)
    fits = [seconds for folds in by_candidate for seconds in folds]
    return fits, fitted.refit_time_


def on_all_cpus(search, seconds, cpus, lends_to_forests):
    """Return what some one-thread seconds of a search's model take when it has the machine.

    A model uses every CPU if it takes them by itself, or if it is a forest that is lent them.
    """
    _, final = split_off_final(search.estimator)
    name = type(final).__name__
    takes_all = name.startswith(("XGB", "Hist")) and getattr(final, "n_jobs", None) is None
    is_lent = lends_to_forests and name.startswith(("RandomForest", "ExtraTrees"))
    return on_threads(seconds, cpus) if takes_all or is_lent else seconds


def simulate_peer_search(search, fits, cpus, worker_start):
    """Return the seconds at the better of n_jobs=1 and n_jobs=-1, which takes fits in order."""
    free_at = [worker_start] * cpus
    for seconds in fits:
        heapq.heapreplace(free_at, free_at[0] + seconds)
    one_at_a_time = on_all_cpus(search, sum(fits), cpus, lends_to_forests=False)
    return min(max(free_at), one_at_a_time)


def simulate_our_search(search, X, y, recording, start, cpus):
    """Return the seconds until the last result, and whether a worker has made the refit by then."""
    backends = []
    train = driver.train

    class Replayed(Exception):
        """Ends `fit` after its last task, since the replay has no real model to go on with."""

    def make_backend(chosen, work, *_):
        backends.append(Replay(chosen, work, recording, start, cpus))
        backends[0].now = time.perf_counter() - began
        return backends[0]

    def train_and_stop(work, where):
        train(work, where)
        raise Replayed(bool(getattr(work.source, "best_refit", None)))

    machine = replace(
        MACHINE,
        cpus=tuple(Cpu(cpu, core=cpu) for cpu in range(cpus)),
        quota_cpus=None,
        available_bytes=cpus * BYTES_PER_CPU,
    )
    patches = [
        patch.object(search_cv, "machine_and_layout", lambda *_: (machine, None)),
        patch.object(driver, "_make_backend", make_backend),
        patch.object(driver, "train", train_and_stop),
        patch.object(choice, "TINY_DATA_BYTES", 0),  # The replay has no real caller.
        patch.object(driver, "fork_hazard", lambda _: None),
    ]
    if start.caller_trains:
        patches.append(patch.object(drop_in, "trains_on_one_cpu", lambda _: False))
        patches.append(patch.object(in_stages, "likely_next", lambda *_: ()))

    with ExitStack() as stack:
        for replacement in patches:
            stack.enter_context(replacement)
        began = time.perf_counter()
        try:
            search.fit(X, y)
        except Replayed as replayed:
            (is_refitted,) = replayed.args
            return backends[0].now, is_refitted
