"""What a search is made of: a task, its results, and the trainer that runs it.

The caller is the user's own process, which hands tasks to workers. Candidates share work if one
fit, or one fold's prepared data, serves several of them.
"""

import copy
import math
import pickle
import sys
from abc import ABC, abstractmethod
from collections.abc import Callable, Collection, Hashable, Mapping
from contextlib import nullcontext
from contextvars import ContextVar
from functools import cached_property
from itertools import count
from typing import TYPE_CHECKING, Any, NamedTuple, Self

from msgspec import Struct, field
from msgspec.structs import replace

from throughput.errors import Failure
from throughput.local.preload import Preload
from throughput.records.run import Fitted
from throughput.search.engine.card import GpuUse, raise_if_card_is_full
from throughput.state import caught_warnings
from throughput.state.caught_warnings import CaughtWarning
from throughput.state.pickling import dumps_error
from throughput.state.references import References
from throughput.state.settings import Settings

if TYPE_CHECKING:
    from throughput.workloads.loader import WorkloadLoader

TIMED_OUT = Failure.plain("it ran past its timeout")
NOTHING_IN_COMMON = "no other fit could answer for them"

_task_ids = count()
# During a task: sends the worker's question to the caller's `Trainer.answer`, and returns that. A
# question is a call that only the caller can make, such as an Optuna trial's `suggest_int`.
ask_caller: ContextVar[Callable[[bytes], bytes]] = ContextVar("ask_caller")

# Identifies something that is built from a fold, such as fitted steps or a binned matrix. An int is
# valid only within one search. A str is a hash of all that the thing depends on, so the thing can
# be kept for later calls.
Key = int | str


class Stage(NamedTuple):
    """A Pipeline's steps before `end`. Candidates with equal keys agree in all of those steps."""

    end: int
    key: Key


class Sharing(Struct, frozen=True):
    """What a task shares between its candidates, and with other tasks of the same fold.

    `strategy` names the sharing strategy that trains the candidates as one. It can reuse the data
    that it built for an equal `data_key`. `stages` are the first steps of a Pipeline that other
    tasks have too. `duplicates` maps a candidate to another of the task's that is the same model.
    `rows_key` names the fold's own rows. With `predicts_once`, the predictions that are asked for
    are also the ones that are scored.
    """

    strategy: str | None = None
    data_key: Key | None = None
    stages: tuple[Stage, ...] = ()
    duplicates: Mapping[int, int] = {}
    rows_key: Key = -1
    predicts_once: bool = False

    @property
    def keeps_steps(self) -> bool:
        """Whether a Pipeline's fitted steps may serve later calls, as those keyed by a hash may."""
        return any(isinstance(stage.key, str) for stage in self.stages)


class Fold(NamedTuple):
    """All of the data, with the row numbers of one fold's `train` and `test` parts.

    `fit_params` and `score_params` are for all of the rows. With early stopping, the `held_out`
    rows have been taken from those in `train`.
    """

    X: Any
    y: Any
    train: Any
    test: Any
    fit_params: Mapping[str, Any]
    score_params: Mapping[str, Any]
    held_out: Any = None


def score_of_metric(score: Any, metric: Any) -> Any:
    """Return one metric's value from a dict of scores: that of `metric`, or else the first.

    A `score` that is not a dict is returned as it is.
    """
    if not isinstance(score, dict):
        return score
    if metric in list(score):  # In a list, `metric` need not be hashable.
        return score[metric]
    return next(iter(score.values()))


class FitResult(NamedTuple):
    """All that comes back of one candidate on one fold. Only the `record` is stored as it is."""

    record: Fitted
    # What scikit-learn's `_fit_and_score` returned or raised. A worker pickles the exception.
    scores: dict[str, Any] | None = None
    exception: BaseException | bytes | None = None
    # What was warned of and printed while its task was trained.
    warnings: tuple[CaughtWarning, ...] = ()
    output: bytes = b""
    error_output: bytes = b""
    # What a function returned, pickled, unless that was only a score.
    returned: bytes | None = None
    # Whatever else its trainer has to tell its source.
    details: Any = None
    # If they were asked for: the predictions of the fold's test rows, and the fitted model. A
    # worker pickles the model.
    predictions: Any = None
    model: Any = None

    @property
    def has_failed(self) -> bool:
        """Whether the fit ended in an error, caught either by us or by scikit-learn."""
        if self.record.error:
            return True
        return bool(self.scores and self.scores["fit_error"])

    def score(self, metric: Any = None) -> float:
        """Return the test score, or NaN if the fit failed or has no finite score.

        Of several metrics, it is the score of `metric`, or else of the first.
        """
        if self.scores:
            test_scores = self.scores["test_scores"]
        else:
            test_scores = self.record.results.get("test_score")

        score = score_of_metric(test_scores, metric)
        if score is None or self.has_failed or not math.isfinite(score):
            return math.nan
        return float(score or 0)  # A score of -0.0 becomes 0.0.

    def show(self) -> None:
        """Repeat in this process what the fit printed and warned of in its worker."""
        for stream, text in ((sys.stdout, self.output), (sys.stderr, self.error_output)):
            if text:
                print(text.decode(errors="replace"), end="", file=stream)
        caught_warnings.show(self.warnings)

    def raise_exception(self) -> None:
        """Raise the exception that the fit raised, if there was one."""
        if isinstance(self.exception, bytes):
            raise pickle.loads(self.exception)
        if self.exception is not None:
            raise self.exception

    @classmethod
    def failed(cls, candidate: int, fold: int, failure: Failure, seconds: float = 0) -> "FitResult":
        """Return the result of a fit that ended in `failure` after `seconds`."""
        record = Fitted(candidate, fold, seconds, error=failure.reason, cause=failure.cause)
        return cls(record)


class FitTask(Struct, frozen=True):
    """One fold of one candidate, or of several that a single fit can answer for.

    `candidates` maps each candidate's number, which its result will have, to its parameters. The
    task gets the `threads` and `device` of its worker as it is sent. The model keeps its own
    threads if `threads` is None, and its own device unless `device` is "cuda". `cost` is a guess at
    the time, in any unit. Tasks with the same `affinity` do best on one worker. `reason` says why
    no more work is shared.
    """

    candidates: Mapping[int, Mapping[str, Any]]
    fold: int = 0
    threads: int | None = 1
    device: str = "cpu"
    cost: float = 1
    sharing: Sharing | None = None
    affinity: Hashable | None = None
    reason: str = NOTHING_IN_COMMON
    # CPUs that are likely to be idle, for a fit whose model does not depend on its threads.
    spare_threads: int = 0
    # The workers that are to stay idle while it runs, since it has their CPUs.
    borrowed_workers: int = 0
    # Whatever else its source tells its trainer. A group or a trial takes a candidate's place.
    work: Any = None
    # Whether it may be tried again if its worker dies.
    is_repeatable: bool = True
    id: int = field(default_factory=_task_ids.__next__)

    def failed(self, failure: Failure) -> list[FitResult]:
        """Return a failed result for each of the task's candidates."""
        return [FitResult.failed(candidate, self.fold, failure) for candidate in self.candidates]

    @property
    def shares_work(self) -> bool:
        """Whether a candidate has work in common with another, in this task or in another task."""
        sharing = self.sharing or Sharing()
        shares_with_other_tasks = sharing.data_key is not None or bool(sharing.stages)
        return len(self.candidates) > 1 or shares_with_other_tasks

    def split(self) -> "list[FitTask]":
        """Return a new task for each candidate, each with an equal part of the cost.

        A task whose worker died is retried in this form, so that only the candidate at fault fails.
        """
        cost = self.cost / len(self.candidates)
        sharing = replace(self.sharing, duplicates={}) if self.sharing else None
        return [
            replace(
                self, candidates={number: params}, cost=cost, sharing=sharing, id=next(_task_ids)
            )
            for number, params in self.candidates.items()
        ]


class Cancelled(BaseException):
    """Ends a task whose result is no longer wanted.

    It is a BaseException so that it is not caught and reported as an error of the model's.
    """


class Trainer(ABC):
    """Holds a search's model and data, and trains one task at a time.

    It is made in the calling process, and each worker gets a copy.
    """

    data_bytes = 0
    # The workload, if the search comes from an experiment. Its code goes to a cluster's workers.
    loader: "WorkloadLoader | None" = None
    # The memory that it may count on.
    memory_limit_bytes = 0
    # The time limit for one model, or 0 for none.
    timeout_seconds = 0.0
    # Whether its tasks use `ask_caller`.
    asks_caller = False
    # Whether a worker sends its warnings back. Otherwise they are printed there.
    forwards_warnings = True
    # Whether it must have a process to itself, even on a cluster, to seed the global generators.
    needs_own_process = False
    # Whether it seeds those for each task if it may. The caller then gets its own back afterwards.
    seeds_each_task = True
    # Whether a worker must notice that a task writes to a variable, or to these of the `roots`.
    watches_variables = False
    watched_roots: Collection[str] = ()
    # Set by the driver, before any worker has it.
    settings: Settings
    gpu: GpuUse | None = None
    # Set by its backend: whether it is in a worker, and whether nothing else runs in its process.
    in_worker = False
    owns_process = False

    @abstractmethod
    def train(self, task: FitTask, is_cancelled: Callable[[], bool]) -> list[FitResult]:
        """Train a task, and return a result for each candidate. A model's error is a result too.

        Wherever it can, it calls `is_cancelled`, and raises `Cancelled` if that returns True.
        """

    def run(self, task: FitTask, is_cancelled: Callable[[], bool]) -> list[FitResult]:
        """Train a task as the calling process would, and return no results if it is cancelled.

        In a worker, the caller's settings and warning filters are in force meanwhile. The task's
        warnings go back with its first result.
        """
        try:
            if is_cancelled():
                return []
            if not self.in_worker:
                return self.train(task, is_cancelled)

            catching = self.settings.filters.in_force() if self.forwards_warnings else nullcontext()
            with self.settings.in_force(), catching as caught:
                results = [_with_error_pickled(result) for result in self.train(task, is_cancelled)]
            first, *others = results
            return [first._replace(warnings=tuple(caught or ())), *others]
        except Cancelled:
            return []

    @property
    def streams(self) -> int:
        """How many models its process trains at once on a GPU, each on a thread. On CPUs, 1."""
        return self.gpu.streams if self.gpu else 1

    @property
    def device(self) -> str:
        """The device for its tasks: "cuda" moves each model to the GPU, and "cpu" leaves it be."""
        return "cuda" if self.gpu and self.gpu.moves_models else "cpu"

    def roots(self) -> dict[str, Any]:
        """Return the user's objects that a fit depends on, by the names that messages give them."""
        return {}

    @cached_property
    def references(self) -> References:
        """The code and values that the `roots` refer to. It is cached, so complete those first."""
        return References(self.roots())

    def __getstate__(self) -> dict[str, Any]:
        """Leave out the cached `references`, which a worker finds again among its own copies."""
        return {name: value for name, value in vars(self).items() if name != "references"}

    def failed_result(
        self, number: int, fold: int, error: BaseException, seconds: float
    ) -> FitResult:
        """Turn what the candidate `number` raised into a failed result, even a `sys.exit`.

        This raises instead for Ctrl-C, and for a lack of GPU memory that other models caused.
        """
        if isinstance(error, KeyboardInterrupt) and not self.in_worker:
            raise error  # It is the user's Ctrl-C.
        raise_if_card_is_full(error)
        return FitResult.failed(number, fold, Failure.of(error), seconds)

    def answer(self, question: bytes) -> bytes:
        """In the calling process, answer what a task sent to `ask_caller`, on any thread."""
        raise NotImplementedError

    def before_workers(self) -> None:
        """Put the data in the form that costs workers least, before any has a copy."""
        return

    def preload(self) -> Preload:
        """Name the modules that a fork server should import before it forks this one's workers."""
        return Preload(modules=(type(self).__module__,))

    def seconds_allowed(self, task: FitTask) -> float:
        """Return the time after which a task is stopped from outside, or 0 for never.

        A shared fit watches its own timeout, and may then give each candidate a plain fit.
        """
        is_shared = task.sharing and task.sharing.strategy
        most_fits = 1 + len(task.candidates) if is_shared else 1
        return self.timeout_seconds * most_fits

    def copy(self) -> Self:
        """Return a trainer for another thread, with the same data and a state of its own."""
        return copy.copy(self)


def _with_error_pickled(result: FitResult) -> FitResult:
    """Return a result whose exception, if any, is pickled with its traceback for the caller."""
    if isinstance(result.exception, BaseException):
        return result._replace(exception=dumps_error(result.exception))
    return result
