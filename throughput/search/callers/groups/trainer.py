"""What every trainer of groups does.

A group is the rows that share a key, and gets a model of its own. A trainer is copied to each
worker, where it runs one task at a time: a group's model, or one part of a large group's search.
"""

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
    """What a task made.

    For a group's model, `details` is its record and `model` is the pickled model. For a part of a
    divided search, `details` is that part's result, and there is no model.
    """

    details: Any
    model: bytes | None = None


def group_record(result: FitResult) -> GroupFitted:
    """Return the record of a group's finished task, with that task's time and any error added.

    If its worker died, the task has no record, so an empty one is made.
    """
    fit = result.record
    record = result.details or GroupFitted(fit.candidate)
    return replace(record, seconds=record.seconds + fit.seconds, error=fit.error, cause=fit.cause)


class GroupTrainer(Trainer):
    """The base of all trainers of groups. It seeds each group, and makes a result of its error."""

    # The global generators are seeded with this plus the group's number.
    seed = Seeds()

    @abstractmethod
    def train_group(self, task: FitTask, is_cancelled: Callable[[], bool]) -> Trained:
        """Do the work of a task, whose only candidate is a group's number. Raise any error."""

    def train(self, task: FitTask, is_cancelled: Callable[[], bool]) -> list[FitResult]:
        """Train a task's group, and return one result, which has its pickled model or its error."""
        (group,) = task.candidates
        start = perf_counter()
        # The global generators can be seeded only if nothing else runs in this process.
        if self.owns_process:
            self.seed.plus(group).set_globally()
        try:
            details, model = self.train_now(task, is_cancelled)
        except Cancelled:
            raise
        except BaseException as error:
            failure = self.failed_result(group, task.fold, error, perf_counter() - start)
            is_part = task.fold > 0  # One part of a divided search has no record of its own.
            record = None if is_part else GroupFitted(group, traceback=_traceback_text(error))
            return [failure._replace(details=record)]
        fit = Fitted(group, task.fold, perf_counter() - start)
        return [FitResult(fit, returned=model, details=details)]

    def train_now(self, task: FitTask, is_cancelled: Callable[[], bool] = lambda: False) -> Trained:
        """Train a task's group as `train` does, but set no seed, and raise any error."""
        with self._training_context(task):
            return self.train_group(task, is_cancelled)

    def pickled(self, model: Any) -> bytes:
        """Pickle a model, together with any of the user's own classes that it needs.

        A model of library code alone gets plain `pickle`, which is five times as quick.
        """
        # `roots` are the user's objects that a fit depends on, and `references` is their code.
        if self.roots() and self.references.is_library_code:
            with suppress(pickle.PicklingError, AttributeError, TypeError):
                return pickle.dumps(model, protocol=5)
        # A later process may be unable to import the user's classes, so both of these pickle their
        # code. There is a `loader` if the sweep comes from an experiment.
        if self.loader:
            return pickled_with_code(model, self._users_files)
        return dumps_to_keep(model)

    @cached_property
    def _users_files(self) -> Collection[Path]:
        """The files of the experiment's own code, if there is an experiment."""
        return CodeBundle.of(self.loader, math.inf).files if self.loader else ()

    def _training_context(self, task: FitTask) -> AbstractContextManager[Any]:
        """Return the context that a task is trained in. A subclass may limit threads there."""
        return nullcontext()


def _traceback_text(error: BaseException) -> str:
    """Return the end of an error's traceback, as text that can be stored."""
    text = "".join(traceback.format_exception(error))
    python_part, _, _ = text.partition("Stack trace:")  # A library's native stack may follow.
    ending = python_part.strip()[-_MAX_TRACEBACK_CHARACTERS:]
    return ending.encode(errors="backslashreplace").decode()
