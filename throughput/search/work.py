"""What a sweep is made of, and who can train it."""

from abc import ABC, abstractmethod
from collections.abc import Callable, Collection, Mapping
from concurrent.futures import Future
from typing import TYPE_CHECKING, Any, NamedTuple, Protocol

from throughput.records.layout import Layout
from throughput.records.run import Fitted
from throughput.workloads.loader import WorkloadLoader

if TYPE_CHECKING:
    from throughput.search.relay import Caught


class FitResult(NamedTuple):
    """All that comes back of one model. Only the `record` is stored as it is."""

    record: Fitted
    # What scikit-learn's `_fit_and_score` returned or, pickled, raised.
    scores: dict[str, Any] | None = None
    exception: bytes | None = None
    # What was warned of and printed while its unit was trained.
    warnings: "tuple[Caught, ...]" = ()
    output: bytes = b""
    # What a function returned, pickled, unless that was only a score.
    returned: bytes | None = None


class Unit(NamedTuple):
    """The least that is sent to a worker: one fold of the candidates that are trained as one.

    `cost` is a guess, in any unit. Units with the same `matrix` and fold can share a matrix.
    """

    candidates: tuple[int, ...]
    fold: int = 0
    cost: float = 1
    matrix: int | None = None

    def failed(self, error: str, cause: str | None = None) -> list[FitResult]:
        return [
            FitResult(Fitted(at, self.fold, 0, error=error, cause=cause or error))
            for at in self.candidates
        ]

    def parts(self) -> "list[Unit]":
        """Return a unit for each candidate."""
        cost = self.cost / len(self.candidates)
        return [self._replace(candidates=(at,), cost=cost) for at in self.candidates]


class Abandoned(BaseException):
    """Ends a unit whose result nobody waits for. It is no error of the model's."""


class Trainer(ABC):
    """Lives in a worker for the whole sweep, and trains one unit at a time.

    `arrays` travel apart from the rest, so that they can be shared and not copied.
    """

    arrays: Any = None
    loader: WorkloadLoader | None = None
    threads = 1
    device = "cpu"
    # The memory that it may count on.
    room_bytes = 0
    # For one model, or 0 for none.
    timeout_seconds = 0.0
    # Whether nothing else runs in its process, so that it may seed the global generators.
    owns_process = False
    _abandoned = False

    @abstractmethod
    def train(self, unit: Unit) -> list[FitResult]:
        """Return a result for each of the unit's candidates. A model's error is a result too."""

    def seconds_allowed(self, unit: Unit) -> float:
        """Shared boosting watches its own timeout, and may then give each candidate a plain fit."""
        return self.timeout_seconds * (1 if unit.matrix is None else 1 + len(unit.candidates))

    def place(self, layout: Layout) -> None:
        self.threads, self.device = layout.threads, "cuda" if layout.gpus else "cpu"

    def abandon(self) -> None:
        """Ask another thread's `train` to end at its next `stop_if_abandoned`."""
        self._abandoned = True

    def stop_if_abandoned(self) -> None:
        if self._abandoned:
            raise Abandoned

    def __getstate__(self) -> dict[str, Any]:
        return {name: value for name, value in vars(self).items() if name != "arrays"}


# What a task returns: its results, and the seconds that its units took.
Batch = tuple[list[FitResult], float]


class Seat(NamedTuple):
    """A worker that is ready to train `models` at once.

    With `may_queue`, further tasks wait there for their turn and don't start beside those.
    """

    submit: Callable[[list[Unit]], Future[Batch]]
    models: int = 1
    may_queue: bool = True


class Crew(Protocol):
    """Workers, which may come and go. Each is known by its address."""

    def seats(self) -> Mapping[str, Seat]:
        """Return those that are ready now. It is asked ten times a second."""

    def drop(self, worker: str) -> None:
        """A task has shown that it is gone, or else that the scheduler is, which is an error."""

    def fate(self, worker: str) -> str:
        """Finish the sentence "The worker ...", of one that has gone."""

    def finished(self, worker: str) -> Mapping[Unit, list[FitResult]]:
        """Return what can be saved of the results of one that has gone."""
        return {}

    def stuck(self, worker: str) -> Collection[Unit]:
        """Return its units that are past their timeout and still run or, if it has gone, ran."""
