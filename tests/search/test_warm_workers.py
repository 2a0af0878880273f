"""The search classes' workers: when the caller trains, what stays warm, and what a fault leaves."""

import contextlib
import importlib
import logging
import os
import random
import resource
import signal
import subprocess
import sys
import threading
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
from support.running import linux_only, two_cpus
from threadpoolctl import threadpool_info

import throughput
from throughput.errors import MeasurementError
from throughput.local import warm_workers
from throughput.search.backends import pool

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


def slow_until_alone(probe):
    """Keep a search going until its workers have started, and been refused."""

    def score(*given):
        logs = [getattr(handler, "records", []) for handler in logging.getLogger().handlers]
        time.sleep(0 if any(logs) else 0.05)
        return probe(*given)

    return score


def until(condition):
    deadline = time.monotonic() + 30
    while not condition():
        assert time.monotonic() < deadline
        time.sleep(0.02)


def test_the_caller_trains_beside_a_worker_unless_scikit_learn_would_have_spared_it(tmp_path):
    assert os.getpid() in processes(tmp_path, n_jobs=None)
    assert os.getpid() not in processes(tmp_path)


def test_the_caller_gets_its_own_state_back():
    def state():
        threads = [pool["num_threads"] for pool in threadpool_info()]
        return (
            threads,
            random.getstate(),
            sys.getswitchinterval(),
            list(warnings.filters),
            dict(os.environ),
        )

    before = state()
    assert scores(lambda *_: max(pool["num_threads"] for pool in threadpool_info()), 64)[0] == 1
    assert state() == before


def test_in_a_long_search_a_worker_takes_the_callers_place(monkeypatch, tmp_path):
    monkeypatch.setattr(pool, "CALLERS_CPU_SECONDS", 0.1)
    caller, workers = os.getpid(), len(os.sched_getaffinity(0))

    def probe(*_):
        if os.getpid() != caller:
            (tmp_path / str(os.getpid())).touch()
        time.sleep(0.1 * (len(list(tmp_path.iterdir())) < workers))
        return os.getpid()

    seen = scores(probe, 200 * workers)
    assert (seen[0], caller in seen[-20:], len(set(seen))) == (caller, False, workers + 1)


def test_workers_stay_for_a_search_that_would_start_the_same_ones(tmp_path, monkeypatch):
    first = processes(tmp_path)
    assert processes(tmp_path) == first
    monkeypatch.setenv("A_SETTING", "7")
    assert scores(lambda *_: float(os.environ["A_SETTING"]), n_jobs=2) == [7, 7]
    assert not any(map(psutil.pid_exists, first))


def test_a_redefined_function_and_an_edited_module_are_the_ones_that_run(tmp_path, monkeypatch):
    monkeypatch.syspath_prepend(tmp_path)
    for value in (1, 22):
        (tmp_path / "edited.py").write_text(f"def probe(*_):\n    return {value}\n")
        importlib.invalidate_caches()
        module = importlib.reload(importlib.import_module("edited"))
        exec(f"def probe(*_):\n    return {-value}", cell := {"__name__": "__main__"})
        assert scores(module.probe, n_jobs=2) == [value] * 2
        assert scores(cell["probe"], n_jobs=2) == [-value] * 2


def test_idle_workers_hold_no_data_and_end_after_a_while(tmp_path, monkeypatch):
    workers = [psutil.Process(pid) for pid in processes(tmp_path)]
    until(
        lambda: (
            not any("/throughput-" in part.path for one in workers for part in one.memory_maps())
        )
    )
    monkeypatch.setattr(warm_workers, "IDLE_SECONDS", 0.1)
    processes(tmp_path)
    until(lambda: not any(worker.is_running() for worker in workers))


def test_workers_end_with_a_parent_that_is_killed():
    code = (
        "import os, numpy, throughput\nfrom sklearn.dummy import DummyRegressor as Model\n"
        "search = throughput.GridSearchCV(Model(), {}, scoring=lambda *_: os.getpid(), n_jobs=2)\n"
        "search.fit(numpy.eye(5), range(5))\n"
        "print(search.cv_results_['split0_test_score'][0], flush=True)\n"
        "os.kill(os.getpid(), 9)"
    )
    worker = int(float(subprocess.run([sys.executable, "-c", code], capture_output=True).stdout))

    def has_ended():
        with contextlib.suppress(psutil.NoSuchProcess):
            return psutil.Process(worker).status() == psutil.STATUS_ZOMBIE
        return True

    until(has_ended)


def test_a_crash_fails_only_its_fit_and_a_killed_idle_worker_is_replaced(tmp_path):
    def crash(model, *_):
        return os.kill(os.getpid(), signal.SIGKILL) if model.constant == 1 else 5

    with pytest.warns(Warning, match="killed by SIGKILL"):
        assert scores(crash, 3, n_jobs=2, error_score=-1) == [5, -1, 5]
    os.kill(processes(tmp_path).pop(), signal.SIGKILL)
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


def test_on_a_full_disk_the_caller_trains_alone_if_it_may(tmp_path, caplog):
    processes(tmp_path)  # A worker that began now would inherit the limit.
    with full_disk():
        alone = scores(lambda *_: os.getpid())
        with pytest.raises(MeasurementError, match="point TMPDIR at another"):
            scores(lambda *_: 1, n_jobs=2)
    assert (alone, "trains alone" in caplog.text) == ([os.getpid()] * 2, True)
    assert_the_next_search_works()


def test_code_that_a_worker_cannot_import_is_trained_by_the_caller_if_it_may(monkeypatch, caplog):
    module = type(sys)("only_here")
    monkeypatch.setitem(sys.modules, "only_here", module)
    module.wait = lambda: time.sleep(0.05 * ("trains alone" not in caplog.text))
    exec("def probe(*_):\n    wait()\n    return 3", vars(module))
    assert scores(module.probe, 200) == [3] * 200
    with pytest.raises(MeasurementError, match="No module named 'only_here'"):
        scores(module.probe, n_jobs=2)


def test_a_value_that_only_the_caller_has_reaches_every_fit(tmp_path, monkeypatch, caplog):
    code = "OPTIONS = {'value': 1}\ndef probe(*_):\n    return OPTIONS['value']\n"
    (tmp_path / "configured.py").write_text(code)
    monkeypatch.syspath_prepend(tmp_path)
    module = importlib.import_module("configured")
    module.OPTIONS["value"] = 5
    assert scores(slow_until_alone(module.probe), 200) == [5] * 200
    assert "configured.OPTIONS has been set since its import" in caplog.text


def test_a_searched_value_that_a_worker_cannot_import_is_found_at_its_start(monkeypatch, caplog):
    monkeypatch.setitem(sys.modules, "plugin", module := type(sys)("plugin"))
    exec("from sklearn.linear_model import Ridge\nclass Own(Ridge):\n    pass", vars(module))
    grid = {"ridge": [module.Own()], "ridge__alpha": list(range(1, 41))}
    search = throughput.GridSearchCV(MODEL, grid, scoring=slow_until_alone(lambda *_: 3))
    assert search.fit(X, y).cv_results_["mean_test_score"].tolist() == [3] * 40
    assert "No module named 'plugin'" in caplog.text


# It may land in a finalizer, where Python can only print it.
@pytest.mark.filterwarnings("ignore::pytest.PytestUnraisableExceptionWarning")
@pytest.mark.parametrize("n_jobs", [None, 2])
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

    search_until(-1)
    total = search_until(-1)
    filters = list(warnings.filters)
    for call in [*range(1, total - 12, total // 12), *range(total - 12, total + 1)]:
        search_until(call)
        assert scores(lambda *_: 2, n_jobs=n_jobs) == [2, 2]
    assert warnings.filters == filters
    until(lambda: all(thread.name != "throughput-search" for thread in threading.enumerate()))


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
