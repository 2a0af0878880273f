"""The everyday suite on simulated machines of 16 and 64 CPUs, from durations recorded here.

Usage: search_replay.py [CASE...]. One fold of each search is timed on one thread, and stands for
all: each of scikit-learn's fits, and each of our tasks both with an empty cache and after the task
before it. Planning and each side's start of workers are timed too. Our own task source then makes
the schedule. A spare thread gains nothing, scikit-learn's dispatch is free, and the refit, which
is the same for both, is left out.
"""

import heapq
import subprocess
import sys
import time
from statistics import median
from unittest.mock import patch

import everyday
from sklearn import model_selection
from sklearn.base import is_classifier

import throughput
from throughput.search import routing
from throughput.search.engine.backends import thread_limits
from throughput.search.engine.sources.longest_first import LongestFirst

MACHINES, START_REPEATS = (16, 64), 3
# Prints the time from the call of `fit` until a new worker is ready to train the search's model.
START = """
import sys, time, importlib, everyday
from sklearn.dummy import DummyRegressor
model = everyday.CASES[sys.argv[1]]().estimator
home, score = importlib.import_module(sys.argv[2]), lambda *_: (model, time.time())[1]
search = home.GridSearchCV(DummyRegressor(), {}, scoring=score, cv=2, n_jobs=2, refit=False)
start = time.time()
print(search.fit([[0], [1]], [0, 1]).best_score_ - start)
"""


def start_seconds(case):
    modules, folder = ("throughput", "sklearn.model_selection"), sys.path[0]
    runs = [
        [
            float(subprocess.check_output([sys.executable, "-c", START, case, module], cwd=folder))
            for module in modules
        ]
        for _ in range(START_REPEATS)
    ]
    return map(median, zip(*runs, strict=True))


def planned(case, X, y):
    """Return our trainer and tasks, and the time from the call of `fit` until they were made."""

    class Planned(Exception):
        pass

    def stop(_, work):
        raise Planned(work.trainer, work.tasks, time.perf_counter() - start)

    search, start = everyday.search_for(case, throughput), time.perf_counter()
    with patch.object(routing.Routing, "run", stop):
        try:
            search.fit(X, y)
        except Planned as plan:
            return plan.args


def our_durations(trainer, tasks):
    """Return each task's seconds with an empty cache and a full one, by its first candidate."""

    def seconds(own_trainer, task):
        start = time.perf_counter()
        own_trainer.train(task, lambda: False)
        return time.perf_counter() - start

    trainer.memory_limit_bytes, durations = 2 * 10**9, {}
    source, task, warm = (
        LongestFirst(task for task in tasks if task.fold == 0),
        None,
        trainer.in_caller(),
    )
    source.threads = 1
    while task := source.ask(task):
        after_others = seconds(warm, task)
        can_reuse = task.sharing and (
            cache_key(task) != (task.fold, (), None) or task.sharing.limits
        )
        cold = seconds(trainer.in_caller(), task) if can_reuse else after_others
        durations[min(task.candidates)] = cold, after_others
    return durations


def their_durations(case, X, y):
    search = everyday.search_for(case, model_selection, refit=False)
    splits = list(
        model_selection.check_cv(search.cv, y, classifier=is_classifier(search)).split(X, y)
    )
    results = search.set_params(cv=splits[:1]).fit(X, y).cv_results_
    return [
        seconds for seconds in results["mean_fit_time"] + results["mean_score_time"] for _ in splits
    ]


def cache_key(task):
    return task and task.sharing and (task.fold, task.sharing.stages, task.sharing.data_key)


def our_schedule(tasks, durations, cpus, planning, start):
    """The caller trains at once, and the workers when they have started."""
    source, end = LongestFirst(tasks), 0
    free = [
        (planning + start * bool(worker), worker, None) for worker in range(min(cpus, len(tasks)))
    ]
    while task := source.ask(free[0][2]):
        now, worker, last = free[0]
        is_warm = cache_key(task) == cache_key(last) and last and task.affinity == last.affinity
        now += durations[min(task.candidates)][bool(is_warm)]
        heapq.heapreplace(free, (now, worker, task))
        end = max(end, now)
    return end


def their_schedule(durations, cpus, start):
    """The better of n_jobs=-1, which takes the fits in order, and n_jobs=1."""
    free = [start] * cpus
    for seconds in durations:
        heapq.heapreplace(free, free[0] + seconds)
    return min(max(free), sum(durations))


print("Simulated. Our speed ÷ scikit-learn's, with the seconds of each.")
for case in sys.argv[1:] or [case.__name__ for case in everyday.SUITE]:
    (X, y), (our_start, their_start) = everyday.data_for(case), start_seconds(case)
    trainer, tasks, planning = planned(case, X, y)
    with thread_limits(1):
        theirs, ours = their_durations(case, X, y), our_durations(trainer, tasks)
    cells = []
    for cpus in MACHINES:
        own, peer = (
            our_schedule(tasks, ours, cpus, planning, our_start),
            their_schedule(theirs, cpus, their_start),
        )
        cells.append(f"{cpus} CPUs {peer / own:.2f}× ({own:.2f}, {peer:.2f})")
    print(f"{case}: {', '.join(cells)}; starts {our_start:.2f}, {their_start:.2f}", flush=True)
