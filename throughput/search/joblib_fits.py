"""Takes over the fits of scikit-learn's own `fit`, through joblib's interface for backends.

scikit-learn then checks the arguments, routes the metadata, draws the candidates and the folds,
ranks the results and refits the best. Fits that must run as scikit-learn would run them are handed
back to joblib.
"""

import os
from collections.abc import Callable, Iterator, Sequence
from contextlib import ExitStack, contextmanager, suppress
from typing import Any

import cloudpickle
import joblib
from joblib.parallel import LokyBackend, ParallelBackendBase, get_active_backend

from throughput.search import caught_warnings
from throughput.search.caught_warnings import CallersFilters, CaughtWarning
from throughput.search.cross_validation import seed_for_fold
from throughput.search.sklearn_internals import FitCall

_USUAL_DATA = ("builtins", "numpy", "pandas", "polars", "pyarrow", "scipy")


RunFits = Callable[[Sequence[FitCall]], list[dict[str, Any]]]


@contextmanager
def fits_run_by(run: RunFits, before_refit: Callable[[ExitStack], None]) -> Iterator[None]:
    """Give all the calls of the block's first `Parallel` to `run`, in one list.

    `before_refit` is called when that `Parallel` ends. What it enters lasts to the block's end.
    """
    with ExitStack() as selection, ExitStack() as refit:
        backend = _Collector(run, selection.close, lambda: before_refit(refit))
        selection.enter_context(joblib.parallel_config(backend=backend))
        yield


class _Collector(ParallelBackendBase):  # type: ignore[misc]
    """Holds every batch until joblib asks for the first result."""

    def __init__(self, run: RunFits, chosen: Callable[[], None], ended: Callable[[], None]) -> None:
        super().__init__(nesting_level=0)
        self._run, self._chosen, self._ended = run, chosen, ended
        self._calls: list[FitCall] = []
        self._results: list[dict[str, Any]] = []

    def configure(self, n_jobs: int = 1, parallel: Any = None, **options: Any) -> int:
        self._chosen()  # Any later `Parallel`, as in a fit or the refit, gets the user's backend.
        parallel.pre_dispatch = "all"
        return self.effective_n_jobs(n_jobs)

    def effective_n_jobs(self, n_jobs: int | None) -> int:
        return 2  # With 1, joblib would make the calls itself.

    def start_call(self) -> None:
        self._calls, self._results = [], []

    def submit(self, batch: Any, callback: Any = None) -> tuple[slice, Any]:
        first = len(self._calls)
        self._calls += (FitCall(*item) for item in batch.items)
        return slice(first, len(self._calls)), callback

    def retrieve_result(self, job: tuple[slice, Any], timeout: float | None = None) -> list[Any]:
        positions, callback = job
        self._results = self._results or self._run(self._calls)
        callback()
        return self._results[positions]

    def terminate(self) -> None:
        self._calls = []
        self._ended()


def joblib_is_configured() -> bool:
    """Whether the user has chosen a backend or a number of jobs, or this is inside a `Parallel`."""
    backend, n_jobs = get_active_backend()
    return type(backend) is not LokyBackend or bool(backend.nesting_level) or n_jobs is not None


def can_be_sent(calls: Sequence[FitCall]) -> bool:
    """Whether a search can go to other processes. Arrays, frames and lists are taken to."""
    parameters = [call.candidate for call in calls]
    with suppress(Exception):
        estimator, *data = calls[0].arguments
        unusual = [part for part in data if not type(part).__module__.startswith(_USUAL_DATA)]
        code = estimator, unusual, calls[0].scorer, calls[0].metadata, parameters
        return bool(cloudpickle.dumps(code, 5, lambda buffer: None))
    return False


def run_with_joblib(
    calls: Sequence[FitCall], n_jobs: int | None, seed: int, pre_dispatch: Any
) -> Iterator[dict[str, Any]]:
    """Do just what `n_jobs` and joblib's configuration say, and yield the scores in order."""
    form = "generator" if get_active_backend()[0].supports_return_generator else "list"
    parallel = joblib.Parallel(n_jobs, pre_dispatch=pre_dispatch, return_as=form)
    caller, filters = os.getpid(), CallersFilters()
    for scores, caught in parallel(
        joblib.delayed(_fit)(call, caller, filters, seed) for call in calls
    ):
        caught_warnings.show(caught)
        yield scores


def _fit(
    call: FitCall, caller: int, filters: CallersFilters, seed: int
) -> tuple[dict[str, Any], list[CaughtWarning]]:
    """Make one call. In another process, seed it and catch its warnings for the caller."""
    function, arguments, options = call
    if os.getpid() == caller:
        return function(*arguments, **options), []
    seed_for_fold(seed, call.fold_and_folds[0], globally=True)
    with filters.in_force() as caught:
        return function(*arguments, **options), caught
