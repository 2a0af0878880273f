"""The trainer of a function or a command: a different model for each index.

An index is a number that tells the user's code which of the sweep's `models` to train. A candidate
is one combination of parameters with one index. The workload is that code, which a `loader` loads.
"""

import math
from collections.abc import Callable, Collection, Iterator
from functools import cached_property
from time import perf_counter
from typing import TYPE_CHECKING, Any

from throughput.analysis.candidates import Candidates
from throughput.errors import describe
from throughput.local.preload import Preload
from throughput.records.run import Fitted
from throughput.search.engine.sources import WorkLeft
from throughput.search.engine.sources.in_order import InOrder
from throughput.search.engine.tasks import FitResult, FitTask, Trainer
from throughput.workloads.base import Fit, Job, Workload, kept_output
from throughput.workloads.loader import WorkloadLoader
from throughput.workloads.user_code import pickled_with_code

if TYPE_CHECKING:
    from throughput.data.dataset import Dataset


_GOLDEN_SECTION = 0.618


class IndexedModels(Trainer):
    """Trains each candidate by calling the user's function or command with an index.

    A candidate's index is its parameter `index` or, if it has none, its own number.
    """

    loader: WorkloadLoader
    forwards_warnings = False

    def __init__(self, loader: WorkloadLoader, data: "Dataset | None" = None) -> None:
        self.loader = loader
        self.data = data
        # `pickled` is a function that was given in Python, and not named in an experiment's file.
        self.needs_own_process = bool(loader.pickled)
        self.data_bytes = data.summary.size_bytes if data else 0
        # The last job's text and its `fit`, since most models have the same job as the one before.
        self._prepared: tuple[str, Fit] | None = None

    def preload(self) -> Preload:
        """Name what workers should import ahead: the user's code, and any modules for the data."""
        for_data = ("throughput.data.dataset", "joblib") if self.data else ()
        return Preload(self.loader, (__name__, *for_data))

    def train(self, task: FitTask, is_cancelled: Callable[[], bool]) -> list[FitResult]:
        """Call the user's code once, and return a result with its score or error and its output."""
        [(candidate, candidate_params)] = task.candidates.items()  # A task has exactly one.
        params = dict(candidate_params)
        index = params.pop("index", candidate)

        start = perf_counter()
        printed: list[bytes] = []
        # A command appends what it prints to this list.
        token = kept_output.set(printed)
        try:
            outcome = self._fit_for(params, task.threads or 1, task.device)(index)
            record = Fitted(candidate, 0, perf_counter() - start, {"test_score": outcome.score})
            result = FitResult(record, returned=_pickle_returned(outcome.returned))
        except BaseException as error:
            result = self.failed_result(candidate, 0, error, perf_counter() - start)
        finally:
            kept_output.reset(token)
        return [result._replace(output=b"".join(printed))]

    def _fit_for(self, params: dict[str, Any], threads: int, device: str) -> Fit:
        """Return the function that trains an index. It is set up anew if the settings change."""
        key = repr((params, threads, device))
        if not self._prepared or self._prepared[0] != key:
            self._prepared = None  # This frees a state that is to be replaced.
            # The index of 0 is a placeholder: each call of the prepared function is given its own.
            job = Job(0, threads, device, self.loader.spec.params | params)
            self._prepared = key, self._workload.prepare(job, self.data)
        return self._prepared[1]

    @cached_property
    def _workload(self) -> Workload:
        return self.loader.load()


def indexed_source(candidates: Candidates, done: Collection[int] = ()) -> InOrder:
    """Return a source with a task for each candidate whose number is not in `done`."""
    numbers = (number for number in _spread_order(candidates) if number not in done)
    left = len(candidates) - len(done)
    tasks = (FitTask({number: candidates[number]}) for number in numbers)
    return InOrder(tasks, WorkLeft(left, cost=left))


def _spread_order(candidates: Candidates) -> Iterator[int]:
    """Yield the candidates' numbers in an order that spreads the first over all indices.

    The first models' times then forecast the rest, even if models grow with their index. Each
    combination of parameters has its indices together, since it may need its own set-up.
    """
    models = candidates.models
    # A step near the golden section visits the indices most evenly, and a coprime one visits all.
    stride = round(_GOLDEN_SECTION * models)
    while math.gcd(stride, models) != 1:
        stride += 1

    for first in range(0, len(candidates), models):
        yield from (first + step * stride % models for step in range(models))


def _pickle_returned(returned: object) -> bytes | None:
    """Pickle what the user's function returned, with its code. None stays None."""
    try:
        return None if returned is None else pickled_with_code(returned)
    except Exception as error:
        raise TypeError(f"what it returned can't be saved ({describe(error)})") from None
