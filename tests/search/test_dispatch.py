"""The dispatcher, on a scripted crew whose workers die, hang, join and leave."""

import random
from collections import Counter
from concurrent.futures import Future

import pytest

from throughput.records.run import Fitted
from throughput.search import dispatch
from throughput.search.backlog import Backlog
from throughput.search.work import FitResult, Seat, Unit


class Script:
    """Each look at it ends some tasks. A deadly unit kills its worker, and another then joins."""

    def __init__(self, seed, deadly):
        self.random, self.deadly, self.fates, self.joined = random.Random(seed), deadly, {}, 0
        self.workers = {}
        for _ in range(self.random.randint(1, 4)):
            self.join()

    def join(self):
        self.joined += 1
        self.workers[f"worker {self.joined}"] = self.random.randint(1, 3), []

    def seats(self):
        for name, (_, tasks) in list(self.workers.items()):
            for future, units in self.random.sample(tasks, (len(tasks) + 1) // 2):
                if killers := [at for u in units for at in u.candidates if at in self.deadly]:
                    self.fates[name] = f"was killed by {killers[0]}"
                    del self.workers[name]
                    self.join()
                    break
                tasks.remove((future, units))
                future.set_result(
                    (
                        [FitResult(Fitted(at, 0, 1)) for u in units for at in u.candidates],
                        0.02 * len(units),
                    )
                )
        return {name: Seat(self.taker(tasks), size) for name, (size, tasks) in self.workers.items()}

    def taker(self, tasks):
        def submit(units):
            tasks.append((Future(), units))
            return tasks[-1][0]

        return submit

    def fate(self, worker):
        return self.fates[worker]

    def finished(self, worker):
        return {}

    def stuck(self, worker):
        return []


@pytest.mark.parametrize("seed", range(20))
def test_every_unit_is_recorded_once_and_only_the_deadly_fail_each_with_its_own_cause(
    seed, monkeypatch
):
    monkeypatch.setattr(dispatch, "_LOOK_SECONDS", 0.0005)
    deadly, kept = set(random.Random(seed).sample(range(80), seed % 5)), []
    size = 1 if seed % 2 else 4  # Candidates that share their rounds are one unit.
    backlog = Backlog.of(Unit(tuple(range(at, at + size))) for at in range(0, 80, size))
    dispatch.Dispatcher(Script(seed, deadly), backlog, kept.extend).run()
    kept = [result.record for result in kept]
    assert Counter(fit.candidate for fit in kept) == Counter(range(80))
    errors = {fit.candidate: fit.error.partition(", and ")[2] for fit in kept if fit.error}
    assert errors == {at: f"its worker was killed by {at}" for at in deadly}
