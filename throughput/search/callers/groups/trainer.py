"""What every trainer of groups does."""

import math
import pickle
import traceback
from abc import abstractmethod
from collections.abc import Callable, Collection
from contextlib import AbstractContextManager, nullcontext, suppress
from functools import cached_property
from pathlib import Path
from time import perf_counter
from typing import Any, NamedTuple

from msgspec.structs import replace

from throughput.records.run import Fitted, GroupFitted
from throughput.search.engine.tasks import Cancelled, FitResult, FitTask, Trainer
from throughput.state.pickling import dumps_to_keep
from throughput.state.seeds import Seeds
from throughput.workloads.code_bundle import CodeBundle
from throughput.workloads.user_code import pickled_with_code

_MAX_TRACEBACK_CHARACTERS = 8000


class Trained(NamedTuple):
    """What a task made: a group's record and pickled model, or the result of a part."""

    details: Any
    model: bytes | None = None


def group_record(result: FitResult) -> GroupFitted:
    """Return a group's record. If its worker died, one is made from the failure."""
    fit, details = result.record, result.details or GroupFitted(result.record.candidate)
    return replace(details, seconds=details.seconds + fit.seconds, error=fit.error, cause=fit.cause)


class GroupTrainer(Trainer):
    """Seeds each group, and turns its error into a result."""

    # The global generators are seeded with this plus the group's number.
    seed = Seeds()

    @abstractmethod
    def train_group(self, task: FitTask, is_cancelled: Callable[[], bool]) -> Trained: ...

    def train(self, task: FitTask, is_cancelled: Callable[[], bool]) -> list[FitResult]:
        (group,) = task.candidates
        start = perf_counter()
        if self.owns_process:
            self.seed.plus(group).set_globally()
        try:
            details, model = self.train_now(task, is_cancelled)
        except Cancelled:
            raise
        except BaseException as error:
            failure = self.failure(group, task.fold, error, perf_counter() - start)
            record = None if task.fold else GroupFitted(group, traceback=_traceback(error))
            return [failure._replace(details=record)]
        fit = Fitted(group, task.fold, perf_counter() - start)
        return [FitResult(fit, returned=model, details=details)]

    def train_now(self, task: FitTask, is_cancelled: Callable[[], bool] = lambda: False) -> Trained:
        """As `train`, but with no seed, and raising any error."""
        with self._around(task):
            return self.train_group(task, is_cancelled)

    def pickled(self, model: Any) -> bytes:
        """The user's own classes go with it. Plain `pickle` is five times as quick for the rest."""
        if self.roots() and self.references.is_library_code:
            with suppress(pickle.PicklingError, AttributeError, TypeError):
                return pickle.dumps(model, 5)
        if self.loader:
            return pickled_with_code(model, self._own_files)
        return dumps_to_keep(model)

    @cached_property
    def _own_files(self) -> Collection[Path]:
        return CodeBundle.of(self.loader, math.inf).files if self.loader else ()

    def _around(self, task: FitTask) -> AbstractContextManager[Any]:
        return nullcontext()


def _traceback(error: BaseException) -> str:
    text = "".join(traceback.format_exception(error)).split("Stack trace:")[0].strip()
    return text[-_MAX_TRACEBACK_CHARACTERS:].encode(errors="backslashreplace").decode()
