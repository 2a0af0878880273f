"""What every trainer of groups does."""

import math
import pickle
import traceback
from abc import abstractmethod
from collections.abc import Callable, Collection
from contextlib import AbstractContextManager, ExitStack, nullcontext, suppress
from functools import cached_property
from pathlib import Path
from time import perf_counter
from typing import Any, NamedTuple, Self

from msgspec.structs import replace

from throughput.errors import Failure
from throughput.records.run import Fitted, GroupFitted
from throughput.search.caught_warnings import CallersFilters
from throughput.search.tasks import Cancelled, FitResult, FitTask, Trainer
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
    """Runs a task under the caller's warning filters, and turns its error into a result."""

    # Whether its models hold no class or function of the user's.
    is_known_code = False

    def __init__(self) -> None:
        self._filters: CallersFilters | None = CallersFilters()

    @abstractmethod
    def train_group(self, task: FitTask, is_cancelled: Callable[[], bool]) -> Trained: ...

    def in_caller(self) -> Self:
        """Return a copy for this process, where warnings need not be passed on."""
        other = self.copy()
        other._filters = None
        return other

    def train(self, task: FitTask, is_cancelled: Callable[[], bool]) -> list[FitResult]:
        (group,), start = task.candidates, perf_counter()
        with ExitStack() as stack:
            caught = stack.enter_context(self._filters.in_force()) if self._filters else []
            stack.enter_context(self._around(task))
            try:
                details, model = self.train_group(task, is_cancelled)
                record = Fitted(group, task.fold, perf_counter() - start)
                result = FitResult(record, returned=model, details=details)
            except Cancelled:
                raise
            except BaseException as error:  # A model's `sys.exit` too.
                if isinstance(error, KeyboardInterrupt) and not self._filters:
                    raise  # In the caller it is the user's Ctrl-C.
                result = FitResult.failed(
                    group, task.fold, Failure.of(error), perf_counter() - start
                )
                if not task.fold:
                    result = result._replace(
                        details=GroupFitted(group, traceback=_traceback(error))
                    )
        return [result._replace(warnings=tuple(caught))]

    def pickled(self, model: Any) -> bytes:
        """The user's own classes go with it. Plain `pickle` is five times as quick for the rest."""
        if self.is_known_code:
            with suppress(pickle.PicklingError, AttributeError, TypeError):
                return pickle.dumps(model, 5)
        return pickled_with_code(model, self._own_files)

    @cached_property
    def _own_files(self) -> Collection[Path]:
        return CodeBundle.of(self.loader, math.inf).files if self.loader else ()

    def _around(self, task: FitTask) -> AbstractContextManager[Any]:
        return nullcontext()


def _traceback(error: BaseException) -> str:
    text = "".join(traceback.format_exception(error)).split("Stack trace:")[0].strip()
    return text[-_MAX_TRACEBACK_CHARACTERS:].encode(errors="backslashreplace").decode()
