"""What a search is made of: a task, its results, and the trainer that runs it."""

import copy
import math
import pickle
import sys
from abc import ABC, abstractmethod
from collections.abc import Callable, Hashable, Mapping
from contextlib import suppress
from contextvars import ContextVar
from io import BytesIO
from itertools import count
from typing import IO, TYPE_CHECKING, Any, NamedTuple, Self

from msgspec import Struct, field
from msgspec.structs import replace

from throughput.errors import Failure, InputError, describe
from throughput.local.preload import Preload
from throughput.records.run import Fitted
from throughput.search.caught_warnings import CaughtWarning

if TYPE_CHECKING:
    from throughput.workloads.loader import WorkloadLoader

TIMED_OUT = Failure.plain("it ran past its timeout")
NOTHING_IN_COMMON = "no other fit could answer for them"

_task_ids = count()
# During a task: sends the worker's question to the caller's `Trainer.answer`, and returns that.
ask_caller: ContextVar[Callable[[bytes], bytes]] = ContextVar("ask_caller")


class Stage(NamedTuple):
    """A Pipeline's steps before `end`. Candidates with equal keys agree in all of those steps."""

    end: int
    key: int


class Limit(NamedTuple):
    """A candidate's limit, such as on depth. Candidates with equal keys differ in nothing else."""

    key: int
    value: float


class Sharing(Struct, frozen=True):
    """What a task shares between its candidates, and with other tasks of the same fold.

    The `strategy` trains the candidates as one, and can reuse what it built for an equal
    `data_key`. `duplicates` maps a candidate to another of the task's that is the same model.
    """

    strategy: str | None = None
    data_key: int | None = None
    stages: tuple[Stage, ...] = ()
    duplicates: Mapping[int, int] = {}
    limits: Mapping[int, Limit] = {}


class Fold(NamedTuple):
    """The data, and the numbers of one fold's rows. The parameters are for all of the rows."""

    X: Any
    y: Any
    train: Any
    test: Any
    fit_params: Mapping[str, Any]
    score_params: Mapping[str, Any]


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

    def score(self, metric: Any = None) -> float:
        """Return the test score, or NaN if it has none. Of several, it is `metric` or the first."""
        given = self.scores["test_scores"] if self.scores else self.record.results.get("test_score")
        score = of_metric(given, metric)
        has_failed = self.record.error or (self.scores and self.scores["fit_error"])
        is_number = score is not None and not has_failed and math.isfinite(score)
        return float(score or 0) if is_number else math.nan

    def print_output(self) -> None:
        for stream, text in ((sys.stdout, self.output), (sys.stderr, self.error_output)):
            if text:
                print(text.decode(errors="replace"), end="", file=stream)

    @classmethod
    def failed(cls, candidate: int, fold: int, failure: Failure, seconds: float = 0) -> "FitResult":
        return cls(Fitted(candidate, fold, seconds, error=failure.reason, cause=failure.cause))


class FitTask(Struct, frozen=True):
    """One fold of one candidate, or of several that a single fit can answer for.

    `candidates` has the parameters of each, by the number that its result is to have. With
    `threads` None, the model keeps its own settings. `cost` is a guess at the time, in any unit.
    Tasks with the same `affinity` do best on one worker. `reason` says why no more is shared.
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
    # With a model for each group, the group takes the candidate's place, and this is its work.
    # `fold` is then 0 for the group's model, or numbers the parts of a divided search from 1.
    group: Any = None
    # Whether it may be tried again if its worker dies.
    is_repeatable: bool = True
    id: int = field(default_factory=_task_ids.__next__)

    def failed(self, failure: Failure) -> list[FitResult]:
        return [FitResult.failed(candidate, self.fold, failure) for candidate in self.candidates]

    @property
    def shares_work(self) -> bool:
        """Whether it has work in common with another candidate, in this task or in another."""
        shared = self.sharing or Sharing()
        has_keys = shared.data_key is not None or shared.stages or shared.limits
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
    """Holds a search's model and data in a worker, and trains one task at a time."""

    data_bytes = 0
    # The workload, if the search comes from an experiment. Its code goes to a cluster's workers.
    loader: "WorkloadLoader | None" = None
    # The memory that it may count on.
    memory_limit_bytes = 0
    # For one model, or 0 for none.
    timeout_seconds = 0.0
    # Whether its tasks use `ask_caller`.
    asks_caller = False
    # Whether nothing else runs in its process, so that it may seed the global generators.
    owns_process = False

    @abstractmethod
    def train(self, task: FitTask, is_cancelled: Callable[[], bool]) -> list[FitResult]:
        """Return a result for each of the task's candidates. A model's error is a result too.

        Wherever it can, it asks `is_cancelled`, and raises `Cancelled` if the answer is yes.
        """

    def answer(self, question: bytes) -> bytes:
        """In the caller, answer what a task has asked. Any thread may call this."""
        raise NotImplementedError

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

    def dump(self, file: IO[bytes]) -> list[pickle.PickleBuffer]:
        """Pickle it to a file, and return its arrays, which are left apart."""
        buffers: list[pickle.PickleBuffer] = []
        dump_for_workers(self, file, buffers.append)
        return buffers


def dump_for_workers(
    value: object,
    file: IO[bytes],
    take_buffer: Callable[[pickle.PickleBuffer], None] | None = None,
) -> None:
    """Pickle code by value, which reaches what a notebook has defined."""
    import cloudpickle

    try:
        cloudpickle.dump(value, file, 5, take_buffer)
    except OSError:
        raise
    except Exception as error:
        raise InputError(f"the search can't be sent to workers: {describe(error)}") from error


def pickled_for_workers(value: object) -> bytes:
    dump_for_workers(value, file := BytesIO())
    return file.getvalue()


def pickled_error(error: BaseException) -> bytes:
    """Pickle an exception with its traceback and causes or, failing that, a description of it."""
    import cloudpickle
    from tblib import pickling_support

    with suppress(Exception):
        pickling_support.install(error)
        pickle.loads(pickled := bytes(cloudpickle.dumps(error)))
        return pickled
    return pickle.dumps(RuntimeError(f"a fit failed: {describe(error)}"))
