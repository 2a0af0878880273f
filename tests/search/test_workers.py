"""The search classes' workers: forked or fresh, what stays warm, and what a fault leaves."""

import contextlib
import gc
import importlib
import multiprocessing
import os
import random
import resource
import signal
import subprocess
import sys
import time
import warnings

import numpy as np
import psutil
import pytest
from sklearn import model_selection
from sklearn.dummy import DummyRegressor
from sklearn.linear_model import Ridge
from sklearn.pipeline import make_pipeline
from sklearn.preprocessing import StandardScaler
from support.running import eventually, linux_only, two_cpus
from threadpoolctl import threadpool_info

import throughput
from throughput.search.engine import choice
from throughput.search.engine.backends import pool_worker, worker_process
from throughput.system import PROCESSES

pytestmark = [linux_only, two_cpus]

X = np.random.default_rng(0).normal(size=(60, 3))
y = X.sum(axis=1)
MODEL, GRID = make_pipeline(StandardScaler(), Ridge()), {"ridge__alpha": [0.1, 1, 10, 100]}
EXPECTED = model_selection.GridSearchCV(MODEL, GRID).fit(X, y).cv_results_["mean_test_score"]


def scores(probe, fits=2, **options):
    """Return what a scorer gave in each of some fits."""
    options = {"cv": [(np.arange(30), np.arange(30, 60))], "refit": False} | options
    grid = {"constant": list(range(fits))}
    search = throughput.GridSearchCV(DummyRegressor(), grid, scoring=probe, **options)
    return search.fit(X, y).cv_results_["mean_test_score"].tolist()


def processes(folder, count=2, **options):
    """Return the processes of fits that each wait until `count` have begun."""
    folder = folder / str(len(list(folder.iterdir())))
    folder.mkdir()

    def meet(*_):
        (folder / str(os.getpid())).touch()
        while len(list(folder.iterdir())) < count:
            time.sleep(0.005)
        return os.getpid()

    return set(map(int, scores(meet, **{"n_jobs": 2} | options)))


def assert_the_next_search_works():
    for n_jobs in (None, 2):
        search = throughput.GridSearchCV(MODEL, GRID, n_jobs=n_jobs).fit(X, y)
        assert search.cv_results_["mean_test_score"].tolist() == EXPECTED.tolist()
    assert scores(lambda *_: 1, n_jobs=2) == [1, 1]


@pytest.fixture
def cannot_fork(monkeypatch):
    monkeypatch.setattr(PROCESSES, "can_fork", False)
    worker_process.close_warm()
    yield
    worker_process.close_warm()


def children():
    return set(psutil.Process().children())


def until(condition):
    deadline = time.monotonic() + 30
    while not condition():
        assert time.monotonic() < deadline
        time.sleep(0.02)


@pytest.mark.slow
def test_forked_workers_train_at_once_and_end_with_their_search(tmp_path):
    code = (
        "import os, psutil, throughput\nfrom sklearn.dummy import DummyRegressor as Model\n"
        "is_fork = lambda *_: psutil.Process().cmdline() == psutil.Process(caller).cmdline()\n"
        "caller, score = os.getpid(), lambda *_: is_fork() and os.getpid() != caller\n"
        "search = throughput.GridSearchCV(Model(), {}, scoring=score).fit([[0]] * 5, range(5))\n"
        "print(search.best_score_, psutil.Process().children())"
    )
    assert subprocess.check_output([sys.executable, "-c", code], text=True) == "1.0 []\n"


def test_the_caller_gets_its_own_state_back():
    def state():
        threads = [pool["num_threads"] for pool in threadpool_info()]
        return (
            threads,
            random.getstate(),
            list(warnings.filters),
            dict(os.environ),
        )

    before = state()
    throughput.GridSearchCV(MODEL, GRID, refit=False).fit(X, y)
    assert scores(lambda *_: max(pool["num_threads"] for pool in threadpool_info()), 64)[0] == 1
    assert state() == before


@pytest.mark.slow
def test_without_a_fork_a_small_search_starts_no_worker_until_it_proves_long(
    cannot_fork, monkeypatch
):
    assert scores(lambda *_: os.getpid(), 8) == [os.getpid()] * 8
    monkeypatch.setattr(choice, "FRESH_START_SECONDS", 1e-9)
    assert scores(lambda *_: os.getpid(), 8).count(os.getpid()) == 1


@pytest.mark.slow
def test_fresh_workers_of_library_code_stay_for_a_search_that_would_start_the_same(
    cannot_fork, monkeypatch
):
    def workers_after_a_search():
        search = throughput.GridSearchCV(MODEL, GRID, layout="1x1").fit(X, y)
        assert search.cv_results_["mean_test_score"].tolist() == EXPECTED.tolist()
        return children() - others

    others = children()
    (first,) = workers_after_a_search()
    assert workers_after_a_search() == {first}
    until(lambda: not any("(deleted)" in part.path for part in first.memory_maps()))
    first.kill()
    (second,) = workers_after_a_search()
    monkeypatch.setenv("A_SETTING", "7")
    (third,) = workers_after_a_search()
    assert len({first, second, third}) == 3
    assert scores(lambda *_: os.getpid(), layout="1x1")[0] != third.pid


def test_an_idle_worker_ends_after_a_while():
    connection, _callers_end = multiprocessing.Pipe()
    assert pool_worker.main(connection, idle_seconds=0.01) is None


def test_a_redefined_function_and_an_edited_module_are_the_ones_that_run(tmp_path, monkeypatch):
    monkeypatch.syspath_prepend(tmp_path)
    for value in (1, 22):
        (tmp_path / "edited.py").write_text(f"def probe(*_):\n    return {value}\n")
        importlib.invalidate_caches()
        module = importlib.reload(importlib.import_module("edited"))
        exec(f"def probe(*_):\n    return {-value}", cell := {"__name__": "__main__"})
        assert scores(module.probe, n_jobs=2) == [value] * 2
        assert scores(cell["probe"], n_jobs=2) == [-value] * 2


KILLED = """
import os, subprocess, sys, numpy, throughput
from sklearn.dummy import DummyRegressor
from throughput.system import PROCESSES

def hold_the_gil(*_):
    child = subprocess.Popen(["sleep", "1000"])
    with open("pids", "a") as file:
        print(os.getpid(), child.pid, file=file)
    sum(range(10**13))

PROCESSES.can_fork = sys.argv[1] == "forked"
search = throughput.GridSearchCV(DummyRegressor(), {}, scoring=hold_the_gil, layout="2x1")
search.fit(numpy.ones((100_000, 10)), numpy.ones(100_000))
"""


@pytest.mark.slow
@pytest.mark.parametrize("way", ["forked", "fresh"])
@pytest.mark.parametrize("ending", [signal.SIGTERM, signal.SIGKILL])
def test_a_killed_search_leaves_no_process_and_no_copy_of_the_data(way, ending, tmp_path):
    (scratch := tmp_path / "scratch").mkdir()
    (pids := tmp_path / "pids").touch()
    env = os.environ | {"TMPDIR": str(scratch)}
    with subprocess.Popen([sys.executable, "-c", KILLED, way], cwd=tmp_path, env=env) as search:
        try:
            eventually(lambda: len(pids.read_text().split()) == 4)
        finally:
            search.send_signal(ending)

    def has_ended(pid):
        with contextlib.suppress(psutil.NoSuchProcess):
            return psutil.Process(int(pid)).status() == psutil.STATUS_ZOMBIE
        return True

    until(lambda: all(map(has_ended, pids.read_text().split())))
    assert list(scratch.iterdir()) == []


def test_a_crash_fails_only_its_fit(tmp_path):
    def crash(model, *_):
        return os.kill(os.getpid(), signal.SIGKILL) if model.constant == 1 else 5

    with pytest.warns(Warning, match="killed by SIGKILL"):
        assert scores(crash, 3, n_jobs=2, error_score=-1) == [5, -1, 5]
    assert len(processes(tmp_path)) == 2
    assert_the_next_search_works()


@contextlib.contextmanager
def full_disk():
    """No file that this process writes can grow past a few bytes."""
    limits = resource.getrlimit(resource.RLIMIT_FSIZE)
    resource.setrlimit(resource.RLIMIT_FSIZE, (16, limits[1]))
    try:
        yield
    finally:
        resource.setrlimit(resource.RLIMIT_FSIZE, limits)


@pytest.mark.slow
def test_on_a_full_disk_the_caller_trains_what_fresh_workers_would_have(cannot_fork, caplog):
    with full_disk():
        alone = scores(lambda *_: os.getpid(), n_jobs=2)
    assert (alone, "point TMPDIR at another" in caplog.text) == ([os.getpid()] * 2, True)
    assert_the_next_search_works()


@pytest.mark.slow
def test_code_that_a_fresh_worker_cannot_import_is_trained_by_the_caller(
    cannot_fork, monkeypatch, caplog
):
    monkeypatch.setitem(sys.modules, "plugin", module := type(sys)("plugin"))
    exec("from sklearn.linear_model import Ridge\nclass Own(Ridge):\n    pass", vars(module))
    grid = {"ridge": [module.Own()], "ridge__alpha": GRID["ridge__alpha"]}
    search = throughput.GridSearchCV(MODEL, grid, n_jobs=2).fit(X, y)
    assert search.cv_results_["mean_test_score"].tolist() == EXPECTED.tolist()
    assert "No module named 'plugin'" in caplog.text


@pytest.mark.parametrize(
    ("scoring", "variable"), [("r2", ""), (lambda *_: os.environ["CUDA_VISIBLE_DEVICES"], "7")]
)
def test_only_the_users_own_code_sees_a_card(scoring, variable, monkeypatch):
    seen, start = [], worker_process.WorkerProcess.__init__

    def note(worker, assignment, *arguments):
        seen.append(assignment.env["CUDA_VISIBLE_DEVICES"])
        start(worker, assignment, *arguments)

    monkeypatch.setenv("CUDA_VISIBLE_DEVICES", "7")
    monkeypatch.setattr(worker_process.WorkerProcess, "__init__", note)
    monkeypatch.setattr(choice, "SMALL_DATA_BYTES", 0)
    monkeypatch.setattr(choice, "TINY_DATA_BYTES", 0)
    own = scoring if isinstance(scoring, str) else lambda *_: float(scoring())
    throughput.GridSearchCV(MODEL, GRID, scoring=own).fit(X, y)
    assert set(seen) == {variable}


# It may land in a finalizer, where Python can only print it.
@pytest.mark.filterwarnings("ignore::pytest.PytestUnraisableExceptionWarning")
@pytest.mark.parametrize("n_jobs", [None, pytest.param(2, marks=pytest.mark.slow)])
def test_ctrl_c_at_any_moment_leaves_the_next_search_working(n_jobs):
    """Each search is interrupted at the entry of another function call, from first to last."""
    package = os.path.dirname(throughput.__file__)  # noqa: PTH120

    def search_until(call):
        def trace(frame, *_):
            nonlocal calls
            calls += frame.f_code.co_filename.startswith(package)
            if calls == call:
                raise KeyboardInterrupt

        calls = 0
        sys.settrace(trace)
        try:
            with contextlib.suppress(KeyboardInterrupt):
                scores(lambda *_: 1, n_jobs=n_jobs)
        finally:
            sys.settrace(None)
        return calls

    before = children()
    search_until(-1)
    total = search_until(-1)
    filters = list(warnings.filters)
    for call in [*range(1, total - 12, total // 12), *range(total - 12, total + 1)]:
        search_until(call)
        assert scores(lambda *_: 2, n_jobs=n_jobs) == [2, 2]
    assert warnings.filters == filters
    gc.collect()
    until(lambda: all(own.status() == psutil.STATUS_ZOMBIE for own in children() - before))


def test_ctrl_c_kills_the_workers_that_are_training(tmp_path):
    caller, before = os.getpid(), signal.signal(signal.SIGINT, signal.default_int_handler)

    def interrupt(model, *_):
        if model.constant == 0:
            (tmp_path / str(os.getpid())).touch()
            os.kill(caller, signal.SIGINT)
            time.sleep(1000)
        return 0

    try:
        with pytest.raises(KeyboardInterrupt):
            scores(interrupt, n_jobs=2)
    finally:
        signal.signal(signal.SIGINT, before)
    assert not psutil.pid_exists(int(next(tmp_path.iterdir()).name))
    assert_the_next_search_works()
