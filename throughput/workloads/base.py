"""What every workload is given, and what it must do.

A workload says what to train, and a worker is a process that trains its models. A layout is how a
machine is divided among workers: their number, threads and GPUs. Streams are models that one
process trains at once on a GPU, each on its own thread. A trial times one layout, and the grid is
all the layouts and parameters to time. A sweep trains real models, and a candidate is one set of
parameters in its search.
"""

import math
from abc import ABC, abstractmethod
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from contextvars import ContextVar
from dataclasses import dataclass, field
from time import perf_counter
from typing import TYPE_CHECKING, Any, NamedTuple

from throughput.records.layout import Layout

if TYPE_CHECKING:
    from throughput.data.arrays import Form
    from throughput.data.dataset import Dataset

NO_THREADS = "a program is a process of its own, so it can't run on a thread"


class GpuProblems(NamedTuple):
    """Why a workload can't use a GPU at all, and why it can't use streams. None means it can."""

    any_gpu: str | None = None
    streams: str | None = None

    def at(self, layout: Layout) -> str | None:
        """Return why the workload can't run at this layout, or None if it can."""
        if layout.gpus and self.any_gpu:
            return self.any_gpu
        return self.streams if layout.streams > 1 else None


@dataclass(frozen=True)
class Job:
    """What a user's `fit` and `setup` receive. `device` is "cpu" or "cuda".

    `index` numbers the model, and `state` is what `setup` returned. In a sweep with `by`, which
    trains a model for each group of rows, `group` is the key and `frame` has that group's raw rows.
    """

    index: int
    threads: int
    device: str
    params: dict[str, Any]
    state: Any = None
    X: Any = None
    y: Any = None
    group: Any = None
    frame: Any = None


@dataclass
class Outcome:
    """What one model leaves behind, besides its time."""

    score: float | None = None
    phases: dict[str, float] = field(default_factory=dict)
    # What a function returned in place of a score.
    returned: Any = None

    @contextmanager
    def phase(self, name: str) -> Iterator[None]:
        """Time the block, and record its seconds in `phases` under this name.

        A phase is a step of one model, such as "train" or "predict".
        """
        start = perf_counter()
        yield
        self.phases[name] = perf_counter() - start

    def keep_score(self, score: float) -> None:
        """Record the model's score, or None if it is not finite."""
        self.score = float(score) if math.isfinite(score) else None


# Trains the model with this index.
Fit = Callable[[int], Outcome]

# Where a command puts what it printed, if its model is a real one and not only timed.
kept_output: ContextVar[list[bytes] | None] = ContextVar("kept_output", default=None)
# In a timed trial, a workload that can tell calls this with the share of its training that is
# done, starting with 0. It may raise, to end a model whose time is no longer wanted.
report_progress: ContextVar[Callable[[float], None] | None] = ContextVar("progress", default=None)


class Workload(ABC):
    """What to train: a workload checks its settings, and gives each worker a function to time.

    The constructor imports and must not train: workers are forked from a process that ran it.
    """

    # A hash of a model that was given in Python, and so has no files. With it, a resumed run never
    # mixes two models.
    fingerprint: str | None = None
    # Whether every thread that a model is given does some work, so that the threads seen to be busy
    # show how many it had.
    uses_all_threads = False

    def gpu_problems(self) -> GpuProblems:
        """Return what keeps this workload from a GPU. Asking may start CUDA in this process."""
        return GpuProblems()

    def check(self, jobs: Sequence[Job], sample: "Dataset | None") -> "list[Form]":
        """Refuse what can't work, and return the conversions that the data needs.

        There is a job for each combination of parameters, threads and device in the grid. `sample`
        is a few rows of the data, if there is any. A `Form` names a conversion, such as "dense".
        """
        return []

    @abstractmethod
    def prepare(self, job: Job, data: "Dataset | None") -> Fit:
        """Do a worker's untimed set-up, and return the function that trains one model."""


class EstimatorWorkload(Workload):
    """A workload that a sweep can cross-validate, as an estimator with scikit-learn's interface."""

    # Whether it trains on any form of a table, so that no trial fits are needed to choose one.
    takes_every_form = False
    # The parameters that can decide between classes and a quantity.
    task_params: tuple[str, ...] = ()

    @abstractmethod
    def needs_classes(self, params: dict[str, Any]) -> bool | None:
        """Whether a model with these parameters is for classes, or None if it does not say."""

    @abstractmethod
    def estimator(self, first_candidate: dict[str, Any], classes: int) -> Any:
        """Return the unfitted estimator that a sweep starts from, with a fixed seed.

        `first_candidate` has parameters that the constructor may require. `classes` is how many the
        target has, or 0 for a quantity.
        """

    def estimator_params(self, params: dict[str, Any]) -> dict[str, Any]:
        """Give an experiment's parameters the names that the estimator has for them."""
        return params

    def names_a_gpu(self, params: dict[str, Any]) -> bool:
        """Whether a model with these parameters asks for a GPU by itself."""
        return str(params.get("device")).startswith(("cuda", "gpu"))

    def check_params(self, jobs: Sequence[Job]) -> None:
        """Refuse what can be seen to be wrong without any data."""


def one_for_each_variant(jobs: Sequence[Job]) -> list[Job]:
    """Return one job for each distinct set of parameters.

    A check of the parameters need not be repeated for each number of threads and each device.
    """
    job_by_params = {repr(job.params): job for job in jobs}
    return list(job_by_params.values())
