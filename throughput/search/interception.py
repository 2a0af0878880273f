"""Takes over the fits of scikit-learn's own `fit`, through joblib's interface for backends.

scikit-learn then checks the arguments, routes the metadata, draws the candidates and the folds,
ranks the results and refits the best. Only where each fit runs is decided here.
"""

from collections.abc import Callable, Iterator, Sequence
from contextlib import ExitStack, contextmanager
from typing import Any, NamedTuple

import joblib
from joblib.parallel import ParallelBackendBase


class FitCall(NamedTuple):
    """One call of scikit-learn's `_fit_and_score`, whose arguments are the estimator, X and y."""

    function: Callable[..., dict[str, Any]]
    arguments: tuple[Any, Any, Any]
    options: dict[str, Any]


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
