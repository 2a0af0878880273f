"""A sweep of a function or a command: a different model for each index."""

import math
from collections.abc import Collection, Iterator
from time import perf_counter

from throughput.analysis.sweep import Candidates
from throughput.errors import Failure, describe
from throughput.records.run import Fitted
from throughput.search.backlog import Backlog
from throughput.search.work import FitResult, Trainer, Unit
from throughput.workloads.base import Fit, Job, kept_output
from throughput.workloads.loader import WorkloadLoader
from throughput.workloads.user_code import pickled_with_code


class IndexedModels(Trainer):
    """`arrays` is the dataset, if there is one."""

    loader: WorkloadLoader

    def __init__(self, loader: WorkloadLoader, candidates: Candidates) -> None:
        self.loader, self._candidates = loader, candidates
        self._prepared: tuple[str, Fit] | None = None

    def backlog(self, done: Collection[int]) -> Backlog:
        left = len(self._candidates) - len(done)
        return Backlog((Unit((at,)) for at in self._order() if at not in done), left, left)

    def train(self, unit: Unit) -> list[FitResult]:
        (candidate,) = unit.candidates
        params, index = self._candidates.job(candidate)
        start, printed, returned = perf_counter(), list[bytes](), None
        token = kept_output.set(printed)
        try:
            if not self._prepared or self._prepared[0] != repr(params):
                job = Job(0, self.threads, self.device, self.loader.spec.params | params)
                self._prepared = repr(params), self.loader.load().prepare(job, self.arrays)
            outcome = self._prepared[1](index)
            record = Fitted(candidate, 0, perf_counter() - start, {"test_score": outcome.score})
            returned = None if outcome.returned is None else _pickled(outcome.returned)
        except BaseException as error:  # A model's `sys.exit` too.
            record = Fitted(
                candidate,
                0,
                perf_counter() - start,
                error=describe(error),
                cause=Failure.of(error).cause,
            )
        finally:
            kept_output.reset(token)
        return [FitResult(record, output=b"".join(printed), returned=returned)]

    def _order(self) -> Iterator[int]:
        """Spread the first models over all indices, so that they forecast well even if sizes trend.

        The combinations of parameters stay together, since each needs its own set-up.
        """
        models = self._candidates.models
        stride = next(
            n for n in range(round(0.618 * models), 2 * models + 1) if math.gcd(n, models) == 1
        )
        for first in range(0, len(self._candidates), models):
            yield from (first + step * stride % models for step in range(models))


def _pickled(returned: object) -> bytes:
    try:
        return pickled_with_code(returned)
    except Exception as error:
        raise TypeError(f"what it returned can't be saved ({describe(error)})") from None
