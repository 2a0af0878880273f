"""The dispatcher, on a scripted backend whose workers die and join."""

import random
from collections import Counter
from concurrent.futures import Future
from itertools import pairwise

import pytest

from throughput.errors import Failure, NeedsCaller
from throughput.records.layout import Layout
from throughput.records.run import Fitted
from throughput.search.engine import dispatcher
from throughput.search.engine.backends import Backend, Batch, WorkerHandle
from throughput.search.engine.progress import Progress
from throughput.search.engine.sources import TaskSource, WorkLeft
from throughput.search.engine.sources.longest_first import LongestFirst
from throughput.search.engine.tasks import FitResult, FitTask


class Scripted(Backend):
    """Each poll ends some batches. A deadly candidate kills its worker, and another then joins.

    It can't stop a task, so the results of cancelled ones do come back.
    """

    def __init__(self, seed, deadly):
        self.random, self.deadly, self.endings, self.joined = random.Random(seed), deadly, {}, 0
        self.alive = {}
        for _ in range(self.random.randint(1, 4)):
            self.join()

    def join(self):
        self.joined += 1
        self.alive[f"worker {self.joined}"] = self.random.randint(1, 3), []

    def workers(self):
        for name, (_, batches) in list(self.alive.items()):
            for future, tasks in self.random.sample(batches, (len(batches) + 1) // 2):
                if killers := [n for task in tasks for n in task.candidates if n in self.deadly]:
                    self.endings[name] = Failure.plain(f"was killed by {killers[0]}")
                    del self.alive[name]
                    self.join()
                    break
                batches.remove((future, tasks))
                results = [[FitResult(Fitted(n, 0, 1)) for n in task.candidates] for task in tasks]
                future.set_result(Batch(results, 0.02 * len(tasks)))
        return {name: WorkerHandle(capacity) for name, (capacity, _) in self.alive.items()}

    def submit(self, worker, tasks):
        self.alive[worker][1].append((future := Future(), tasks))
        return future

    def cancel(self, worker, task):
        pass

    def exit_reason(self, worker):
        return self.endings[worker]


class Fickle(TaskSource):
    """Each result may add tasks, and may cancel any that are out."""

    def __init__(self, seed):
        self.random, self.candidates = random.Random(seed), 0
        self.waiting, self.out, self.unwanted = [], {}, []
        self.told, self.dropped = [], set()
        self.add(20)

    def add(self, tasks):
        for _ in range(tasks if self.candidates < 200 else 0):
            size = self.random.choice([1, 3])
            numbers = range(self.candidates, self.candidates + size)
            self.waiting.append(FitTask({number: {} for number in numbers}))
            self.candidates += size

    def ask(self, after):
        task = self.waiting.pop(0) if self.waiting else None
        self.out |= dict.fromkeys(task.candidates if task else (), task)
        return task

    def tell(self, result):
        own = self.out.pop(result.record.candidate)  # It must be neither told nor cancelled yet.
        self.told.append(result.record)
        self.add(self.random.randint(0, 2))
        others = [task for task in self.out.values() if task is not own]
        if others and self.random.random() < 0.2:
            self.unwanted.append(task := self.random.choice(others))
            self.dropped |= {number for number in task.candidates if self.out.pop(number, None)}

    def cancelled(self):
        unwanted, self.unwanted = self.unwanted, []
        return unwanted

    def remaining(self):
        return WorkLeft(len(self.waiting), len(self.waiting))


@pytest.fixture(autouse=True)
def quick_polls(monkeypatch):
    monkeypatch.setattr(dispatcher, "_POLL_SECONDS", 0.0005)


def records_of(source, backend):
    stored = []
    dispatcher.Dispatcher(source, stored.extend, Progress()).run(backend)
    return [result.record for result in stored]


def causes_of(records):
    return {fit.candidate: fit.error.partition(", and ")[2] for fit in records if fit.error}


@pytest.mark.parametrize("seed", range(20))
def test_every_task_is_stored_once_and_only_the_deadly_fail_each_with_its_own_cause(seed):
    deadly = set(random.Random(seed).sample(range(80), seed % 5))
    size = 1 if seed % 2 else 4  # Candidates that share their rounds are one task.
    tasks = (FitTask({n: {} for n in range(first, first + size)}) for first in range(0, 80, size))
    records = records_of(LongestFirst(tasks), Scripted(seed, deadly))
    assert Counter(fit.candidate for fit in records) == Counter(range(80))
    assert causes_of(records) == {n: f"its worker was killed by {n}" for n in deadly}


@pytest.mark.parametrize("seed", range(40))
def test_each_task_that_is_added_is_either_cancelled_or_stored_once_whoever_dies(seed):
    source, deadly = Fickle(seed), set(random.Random(seed).sample(range(200), seed % 8))
    records = records_of(source, Scripted(seed, deadly))
    wanted = set(range(source.candidates)) - source.dropped
    assert (records, source.candidates >= 200, bool(source.dropped)) == (source.told, True, True)
    assert Counter(fit.candidate for fit in records) == Counter(wanted)
    assert causes_of(records) == {n: f"its worker was killed by {n}" for n in deadly & wanted}


def test_a_backend_is_not_started_for_a_source_with_no_task():
    backend, calls = Scripted(0, ()), []
    backend.start, backend.close = (lambda: calls.append("start")), (lambda: calls.append("close"))
    assert (records_of(LongestFirst([]), backend), calls) == ([], ["close"])


@pytest.mark.parametrize("seed", range(20))
def test_workers_keep_to_what_they_have_cached_and_none_waits_while_a_task_is_left(seed):
    draw = random.Random(seed)
    workers, folds = draw.choice([2, 5, 64]), draw.randint(1, 6)
    tasks = [
        FitTask({n: {}}, n % folds, cost=draw.random(), affinity=n % folds) for n in range(240)
    ]
    source, taken = LongestFirst(tasks), [[None] for _ in range(workers)]
    for _ in tasks:
        own = min(taken, key=lambda own: sum(task.cost for task in own[1:]))
        own.append(source.ask(own[-1]))
    assert (source.ask(None), source.remaining().tasks) == (None, 0)
    assert sorted(task.id for own in taken for task in own[1:]) == [task.id for task in tasks]
    changes = sum(a.fold != b.fold for own in taken for a, b in pairwise(own[1:]))
    assert changes <= folds + 3 * workers


class AtOnce(Backend):
    """One of two workers, which ends each batch at once, or refuses any with a candidate."""

    layout = Layout(2)

    def __init__(self, refused=None):
        self.sent, self.refused = [], refused

    def workers(self):
        return {"one": WorkerHandle(may_queue=False, threads=4, device="cuda", spare_threads=3)}

    def submit(self, worker, tasks):
        self.sent += tasks
        future = Future()
        if any(self.refused in task.candidates for task in tasks):
            future.set_exception(NeedsCaller("it is refused"))
        else:
            results = [[FitResult(Fitted(*task.candidates, 0, 1))] for task in tasks]
            future.set_result(Batch(results, len(tasks)))
        return future

    def cancel(self, worker, task):
        pass


def test_a_task_gets_its_workers_threads_and_device_and_only_the_last_get_spare_threads():
    records_of(LongestFirst(FitTask({n: {}}, cost=n) for n in range(5)), backend := AtOnce())
    assert {(task.threads, task.device) for task in backend.sent} == {(4, "cuda")}
    spare = [(task.cost, task.spare_threads) for task in backend.sent]
    assert spare == [(4, 0), (3, 0), (2, 0), (1, 3), (0, 3)]


def test_another_backend_goes_on_from_a_refused_task_and_repeats_no_other():
    stored, second = [], AtOnce()
    source = LongestFirst(FitTask({n: {}}, cost=9 - n) for n in range(6))
    search = dispatcher.Dispatcher(source, stored.extend, Progress())
    with pytest.raises(NeedsCaller, match="it is refused"):
        search.run(AtOnce(refused=2))
    search.run(second)
    assert [min(task.candidates) for task in second.sent] == [2, 3, 4, 5]
    assert [result.record.candidate for result in stored] == list(range(6))
