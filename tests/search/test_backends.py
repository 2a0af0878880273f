"""The contract of a backend. Every backend passes these tests, on real processes."""

import os
import time
from contextlib import nullcontext

import psutil
import pytest
from support.clusters import running_cluster
from support.running import MACHINE, linux_only, two_cpus

from throughput.observer import Observer
from throughput.records.layout import Layout
from throughput.records.run import Fitted
from throughput.remote.client import ClusterClient
from throughput.search.engine.backends.caller import CallerBackend
from throughput.search.engine.backends.cluster import ClusterBackend
from throughput.search.engine.backends.cluster_start import checked_workers
from throughput.search.engine.backends.local import LocalBackend
from throughput.search.engine.backends.pool import PoolBackend
from throughput.search.engine.backends.worker_process import close_warm
from throughput.search.engine.choice import Choice
from throughput.search.engine.dispatcher import Dispatcher
from throughput.search.engine.progress import Progress
from throughput.search.engine.sources import TaskSource, WorkLeft
from throughput.search.engine.tasks import Cancelled, FitResult, FitTask, Trainer
from throughput.state.settings import Settings

pytestmark = linux_only


def calling_trainer():
    """Return a trainer whose class, like a script's, has to travel by value."""

    class Calling(Trainer):
        """Calls each candidate's parameter `fit`, and keeps what that returns."""

        def train(self, task, is_cancelled):
            return [
                FitResult(Fitted(number, 0, 0), {"value": params["fit"](task, is_cancelled)})
                for number, params in task.candidates.items()
            ]

    trainer = Calling()
    trainer.settings = Settings()
    return trainer


class Adaptive(TaskSource):
    """`react` gets each result's candidate and value, and may add and cancel tasks."""

    def __init__(self, react=lambda source, candidate, value: None):
        self.react, self.waiting, self.unwanted, self.tasks = react, [], [], {}

    def add(self, number, fit, **fields):
        self.tasks[number] = FitTask({number: {"fit": fit}}, **fields)
        self.waiting.append(self.tasks[number])

    def ask(self, after):
        return self.waiting.pop(0) if self.waiting else None

    def tell(self, result):
        self.react(self, result.record.candidate, result.scores["value"])

    def cancelled(self):
        unwanted, self.unwanted = self.unwanted, []
        return unwanted

    def remaining(self):
        return WorkLeft(len(self.waiting), len(self.waiting))


@pytest.fixture(scope="module")
def cluster(tmp_path_factory):
    with running_cluster(tmp_path_factory.mktemp("cluster"), a={}, b={}) as cluster:
        yield cluster


@pytest.fixture(params=["caller", "forked", "fresh", "local", "cluster", "cluster's children"])
def kind(request):
    return request.param


@pytest.fixture
def values_of(kind, request):
    """A function that runs a search on two workers, and returns each candidate's value."""
    layout, trainer, leaving_no_trace = Layout(2), calling_trainer(), nullcontext()
    if kind == "caller":
        backend = CallerBackend(trainer)
    elif kind in ("forked", "fresh"):
        backend = PoolBackend(MACHINE, Choice(kind, layout), trainer)
    elif kind == "local":
        backend = LocalBackend(MACHINE, layout, trainer)
    else:
        cluster, warn = request.getfixturevalue("cluster"), Observer().warn
        trainer.needs_own_process = kind != "cluster"
        client, leaving_no_trace = ClusterClient(cluster.client), cluster.undisturbed()
        backend = ClusterBackend(
            client, checked_workers(client, None, warn), None, trainer, 2, warn
        )

    def search(source, store=lambda results: None):
        stored = []
        with leaving_no_trace:
            Dispatcher(source, lambda new: (stored.extend(new), store(new)), Progress()).run(
                backend
            )
        assert len(stored) == len({result.record.candidate for result in stored})
        return {result.record.candidate: result.scores["value"] for result in stored}

    return search


@pytest.fixture
def wait_for(tmp_path):
    """A function, which travels by value, that waits for a file of this name."""

    def wait(name):
        while not (tmp_path / name).exists():
            time.sleep(0.01)

    return wait


def test_a_source_adds_tasks_that_depend_on_earlier_results(values_of):
    def split(source, candidate, value):
        for child in (2 * candidate, 2 * candidate + 1) if candidate < 64 else ():
            source.add(child, lambda *_, child=child: [*value, child])

    source = Adaptive(split)
    source.add(1, lambda *_: [1])
    values = values_of(source)
    assert (sorted(values), values[100]) == (list(range(1, 128)), [1, 3, 6, 12, 25, 50, 100])


@pytest.mark.slow
def test_a_cancelled_tasks_result_is_dropped_and_the_search_goes_on(values_of):
    """Short tasks go in batches, so those that are cancelled are queued, running or done."""

    def cancel_the_odd(source, candidate, value):
        if candidate == 100:
            out = [n for n, task in source.tasks.items() if task not in source.waiting]
            dropped.update(n for n in out if n % 2 and n not in told)
            source.unwanted += [source.tasks[number] for number in dropped]
            source.add(1000, lambda *_: "added")
        told.add(candidate)

    source, told, dropped = Adaptive(cancel_the_odd), set(), set()
    for number in range(400):
        source.add(number, lambda *_: None)
    assert (set(values_of(source)), bool(dropped)) == ({*range(400), 1000} - dropped, True)


@pytest.mark.slow
def test_a_running_task_is_stopped_and_its_worker_takes_the_next(
    kind, values_of, wait_for, tmp_path
):
    if kind == "caller":
        pytest.skip("nothing can happen while the caller trains")

    def endless(task, is_cancelled):
        (tmp_path / "begun").touch()
        while not is_cancelled():
            time.sleep(0.01)
        (tmp_path / "stopped").touch()
        raise Cancelled

    def meet(own, other):
        return lambda *_: ((tmp_path / own).touch(), wait_for(other))[1]

    def cancel(source, candidate, value):
        if candidate == 1:
            source.unwanted.append(source.tasks[0])
            # These two end only if both workers are free.
            source.add(2, meet("two", "three"))
            source.add(3, meet("three", "two"))

    source = Adaptive(cancel)
    source.add(0, endless)
    source.add(1, lambda *_: wait_for("begun"))
    assert (set(values_of(source)), (tmp_path / "stopped").exists()) == ({1, 2, 3}, True)


@pytest.mark.slow
@pytest.mark.parametrize("kind", ["local", "forked", "fresh"])
def test_a_local_task_that_never_asks_is_stopped_with_its_worker(values_of, wait_for, tmp_path):
    def deaf(*_):
        (tmp_path / "part").write_text(str(os.getpid()))
        (tmp_path / "part").rename(tmp_path / "pid")
        time.sleep(1000)

    def outlives(*_):
        while os.path.exists(f"/proc/{(tmp_path / 'pid').read_text()}"):  # noqa: PTH110
            time.sleep(0.01)

    def cancel(source, candidate, value):
        if candidate == 1:
            source.unwanted.append(source.tasks[0])
            source.add(2, outlives)

    source = Adaptive(cancel)
    source.add(0, deaf)
    source.add(1, lambda *_: wait_for("pid"))
    assert set(values_of(source)) == {1, 2}


@pytest.mark.slow
@two_cpus
def test_a_task_that_borrows_a_worker_has_its_threads_and_cpus(kind, values_of):
    def seen(task, is_cancelled):
        import numpy  # noqa: F401
        from threadpoolctl import threadpool_info

        pools = {pool["num_threads"] for pool in threadpool_info() if pool["user_api"] == "blas"}
        return task.threads, task.device, len(os.sched_getaffinity(0)) >= (task.threads or 1), pools

    def one_at_a_time(source, candidate, value):
        if candidate < 3:
            source.add(candidate + 1, seen, borrowed_workers=[0, 1, 0][candidate])

    source = Adaptive(one_at_a_time)
    source.add(0, lambda *_: None)
    values = values_of(source)
    if kind == "caller":  # A model keeps its own threads there.
        assert [values[number][:2] for number in (1, 2, 3)] == [(None, "cpu")] * 3
    else:
        expected = [(threads, "cpu", True, {threads}) for threads in (1, 2, 1)]
        assert [values[number] for number in (1, 2, 3)] == expected


@pytest.mark.slow
def test_an_error_of_the_store_ends_the_search_and_what_is_running(kind, values_of):
    def until_cancelled(task, is_cancelled):
        while kind != "caller" and not is_cancelled():
            time.sleep(0.01)

    def full_disk(results):
        raise OSError("no space")

    source = Adaptive()
    source.add(0, lambda *_: None)
    source.add(1, until_cancelled)
    close_warm()
    before = set(psutil.Process().children())
    with pytest.raises(OSError, match="no space"):
        values_of(source, full_disk)
    close_warm()
    assert set(psutil.Process().children()) == before
