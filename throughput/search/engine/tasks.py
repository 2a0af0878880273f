"""What a search is made of: a task, its results, and the trainer that runs it."""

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
from throughput.search.engine.card import GpuUse, give_way_if_full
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
# During a task: sends the worker's question to the caller's `Trainer.answer`, and returns that.
ask_caller: ContextVar[Callable[[bytes], bytes]] = ContextVar("ask_caller")

# Names something that is built from a fold. A number means the same only within one search. A text
# is a hash of all that it depends on, so what it names can be kept for later calls.
Key = int | str


class Stage(NamedTuple):
    """A Pipeline's steps before `end`. Candidates with equal keys agree in all of those steps."""

    end: int
    key: Key


class Sharing(Struct, frozen=True):
    """What a task shares between its candidates, and with other tasks of the same fold.

    The `strategy` trains the candidates as one, and can reuse what it built for an equal
    `data_key`. `duplicates` maps a candidate to another of the task's that is the same model.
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
        """Whether a Pipeline's fitted steps may serve later calls."""
        return any(isinstance(stage.key, str) for stage in self.stages)


class Fold(NamedTuple):
    """The data, and the numbers of one fold's rows. The parameters are for all of the rows.

    With early stopping, the `held_out` rows have been taken from those in `train`.
    """

    X: Any
    y: Any
    train: Any
    test: Any
    fit_params: Mapping[str, Any]
    score_params: Mapping[str, Any]
    held_out: Any = None


def of_metric(score: Any, metric: Any) -> Any:
    """Of a score for each of several metrics, return that of `metric`, or else the first."""
    if not isinstance(score, dict):
        return score
    return score[metric] if metric in list(score) else next(iter(score.values()))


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
        return bool(self.record.error or (self.scores and self.scores["fit_error"]))

    def score(self, metric: Any = None) -> float:
        """Return the test score, or NaN if it has none. Of several, it is `metric` or the first."""
        given = self.scores["test_scores"] if self.scores else self.record.results.get("test_score")
        score = of_metric(given, metric)
        is_number = score is not None and not self.has_failed and math.isfinite(score)
        return float(score or 0) if is_number else math.nan

    def show(self) -> None:
        """Give the caller what was printed and warned of."""
        for stream, text in ((sys.stdout, self.output), (sys.stderr, self.error_output)):
            if text:
                print(text.decode(errors="replace"), end="", file=stream)
        caught_warnings.show(self.warnings)

    def raise_exception(self) -> None:
        if isinstance(self.exception, bytes):
            raise pickle.loads(self.exception)
        if self.exception is not None:
            raise self.exception

    @classmethod
    def failed(cls, candidate: int, fold: int, failure: Failure, seconds: float = 0) -> "FitResult":
        return cls(Fitted(candidate, fold, seconds, error=failure.reason, cause=failure.cause))


class FitTask(Struct, frozen=True):
    """One fold of one candidate, or of several that a single fit can answer for.

    `candidates` has the parameters of each, by the number that its result is to have. It
    gets the `threads` and `device` of its worker as it is sent. With `threads` None, the model
    keeps its own settings, and so it does on any device but "cuda". `cost` is a guess at the time,
    in any unit. Tasks with the same `affinity` do best on one worker. `reason` says why no more is
    shared.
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
        return [FitResult.failed(candidate, self.fold, failure) for candidate in self.candidates]

    @property
    def shares_work(self) -> bool:
        """Whether it has work in common with another candidate, in this task or in another."""
        shared = self.sharing or Sharing()
        has_keys = shared.data_key is not None or shared.stages
        return len(self.candidates) > 1 or bool(has_keys)

    def split(self) -> "list[FitTask]":
        """Return a new task for each candidate."""
        cost = self.cost / len(self.candidates)
        sharing = self.sharing and replace(self.sharing, duplicates={})
        return [
            replace(
                self, candidates={number: params}, cost=cost, sharing=sharing, id=next(_task_ids)
            )
            for number, params in self.candidates.items()
        ]


class Cancelled(BaseException):
    """Ends a task whose result is no longer wanted. It is no error of the model's."""


class Trainer(ABC):
    """Holds a search's model and data, and trains one task at a time. It is made in the caller."""

    data_bytes = 0
    # The workload, if the search comes from an experiment. Its code goes to a cluster's workers.
    loader: "WorkloadLoader | None" = None
    # The memory that it may count on.
    memory_limit_bytes = 0
    # For one model, or 0 for none.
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
        """Return a result for each of the task's candidates. A model's error is a result too.

        Wherever it can, it asks `is_cancelled`, and raises `Cancelled` if the answer is yes.
        """

    def run(self, task: FitTask, is_cancelled: Callable[[], bool]) -> list[FitResult]:
        """Train a task as the caller would, or return nothing if it is cancelled."""
        try:
            if is_cancelled():
                return []
            if not self.in_worker:
                return self.train(task, is_cancelled)
            catching = self.settings.filters.in_force() if self.forwards_warnings else nullcontext()
            with self.settings.in_force(), catching as caught:
                first, *others = map(_ready_to_send, self.train(task, is_cancelled))
            return [first._replace(warnings=tuple(caught or ())), *others]
        except Cancelled:
            return []

    @property
    def streams(self) -> int:
        return self.gpu.streams if self.gpu else 1

    @property
    def device(self) -> str:
        """The device of its tasks."""
        return "cuda" if self.gpu and self.gpu.moves_models else "cpu"

    def roots(self) -> dict[str, Any]:
        """Return all that the user gave it, each under the name that a message would call it."""
        return {}

    @cached_property
    def references(self) -> References:
        """All that its `roots` refer to. Ask only when those are complete."""
        return References(self.roots())

    def __getstate__(self) -> dict[str, Any]:
        """A worker finds the references among its own copies."""
        return {name: value for name, value in vars(self).items() if name != "references"}

    def failure(self, number: int, fold: int, error: BaseException, seconds: float) -> FitResult:
        """Turn what a model raised into a result, even if that is its `sys.exit`."""
        if isinstance(error, KeyboardInterrupt) and not self.in_worker:
            raise error  # It is the user's Ctrl-C.
        give_way_if_full(error)
        return FitResult.failed(number, fold, Failure.of(error), seconds)

    def answer(self, question: bytes) -> bytes:
        """In the caller, answer what a task has asked. Any thread may call this."""
        raise NotImplementedError

    def before_workers(self) -> None:
        """Put the data in the form that costs workers least."""
        return

    def preload(self) -> Preload:
        """Name what a fork server should import for it."""
        return Preload(modules=(type(self).__module__,))

    def seconds_allowed(self, task: FitTask) -> float:
        """Return the time after which a task is stopped from outside, or 0 for never.

        A shared fit watches its own timeout, and may then give each candidate a plain fit.
        """
        is_shared = task.sharing and task.sharing.strategy
        return self.timeout_seconds * (1 + len(task.candidates) if is_shared else 1)

    def copy(self) -> Self:
        """Return a trainer for another thread, with the same data and a state of its own."""
        return copy.copy(self)


def _ready_to_send(result: FitResult) -> FitResult:
    if isinstance(result.exception, BaseException):
        return result._replace(exception=dumps_error(result.exception))
    return result
