"""Takes over the fits of scikit-learn's own code, through joblib's interface for backends.

scikit-learn then checks the arguments, routes the metadata, draws the candidates and the folds,
ranks the results and refits the best. Fits that must run as scikit-learn would run them are handed
back to joblib.
"""

import os
from collections.abc import Callable, Iterable, Iterator
from contextlib import ExitStack, contextmanager
from functools import cache
from typing import Any

import joblib
from joblib.parallel import ParallelBackendBase, get_active_backend

from throughput.search.training.sklearn_internals import FitCall
from throughput.state import caught_warnings
from throughput.state.caught_warnings import CaughtWarning
from throughput.state.references import References
from throughput.state.seeds import Seeds
from throughput.state.settings import Settings
from throughput.state.snapshot import Snapshot

# Takes the calls of one `Parallel`, which are made only as they are asked for.
RunFits = Callable[[Iterator[FitCall]], list[Any]]


@contextmanager
def fits_run_by(
    run: RunFits, before_refit: Callable[[ExitStack], None] = lambda stack: None
) -> Iterator[None]:
    """Give the calls of the block's first `Parallel` to `run`.

    `before_refit` is called when that `Parallel` ends. What it enters lasts to the block's end.
    """
    with ExitStack() as selection, ExitStack() as refit:
        backend = _TakeOver(run, selection.close, lambda: before_refit(refit))
        selection.enter_context(joblib.parallel_config(backend=backend))
        yield


class _TakeOver(ParallelBackendBase):  # type: ignore[misc]
    """joblib would make every call's arguments at once, which is minutes of cloning in a large
    search. So this changes the class of the `Parallel` that opens it, and gets the calls unmade.
    """

    def __init__(self, run: RunFits, chosen: Callable[[], None], ended: Callable[[], None]) -> None:
        super().__init__(nesting_level=0)
        self._run = run
        self._chosen = chosen
        self._ended = ended

    def configure(self, n_jobs: int = 1, parallel: Any = None, **options: Any) -> int:
        self._chosen()  # Any later `Parallel`, as in a fit or the refit, gets the user's backend.
        parallel.__class__ = _with_calls_handed_over(parallel.__class__)
        parallel.run_fits = self._run
        return 1

    def effective_n_jobs(self, n_jobs: int | None) -> int:
        return 1

    def terminate(self) -> None:
        self._ended()


class _HandsOverCalls(joblib.Parallel):  # type: ignore[misc]
    run_fits: RunFits

    def __call__(self, calls: Iterable[tuple[Any, Any, Any]]) -> list[Any]:
        """A search opens its `Parallel` before it calls that."""
        return self.run_fits(FitCall(*call) for call in calls)

    def _get_sequential_output(self, calls: Iterable[tuple[Any, Any, Any]]) -> Iterator[Any]:
        """A function does not, so joblib's own `__call__` is under way, and comes here."""
        yield None  # joblib drops the first.
        yield from self.run_fits(FitCall(*call) for call in calls)


@cache
def _with_calls_handed_over(parallel: type) -> type:
    """scikit-learn's own subclass stays in front, to add its settings to each call."""
    return type(parallel.__name__, (parallel, _HandsOverCalls), {})


def run_with_joblib(
    calls: Iterable[tuple[FitCall, Seeds]], n_jobs: int, pre_dispatch: Any, references: References
) -> Iterator[Any]:
    """Do just what joblib's configuration says, and yield what each call returns, in order."""
    backend = get_active_backend()[0]
    form = "generator" if backend.supports_return_generator else "list"
    parallel = joblib.Parallel(n_jobs, pre_dispatch=pre_dispatch, return_as=form)
    state = None
    if n_jobs > 1 and not getattr(backend, "uses_threads", False):
        pickled, buffers = Snapshot.of((Settings(), references.is_library_code), references)
        state = Snapshot(pickled, list(map(bytearray, buffers)))
    for scores, caught in parallel(
        joblib.delayed(_fit)(call, os.getpid(), state, seed) for call, seed in calls
    ):
        caught_warnings.show(caught)
        yield scores


def _fit(
    call: FitCall, caller: int, state: Snapshot | None, seed: Seeds
) -> tuple[Any, list[CaughtWarning]]:
    """Make one call. In another process, give it the caller's state and catch its warnings."""
    function, arguments, options = call
    if state is None or os.getpid() == caller:
        return function(*arguments, **options), []
    settings, is_library_code = state.restore()
    if not is_library_code:  # The process may be the user's own worker, so it is changed only then.
        settings.apply_to_process()
    seed.set_globally()
    with settings.in_force(), settings.filters.in_force() as caught:
        return function(*arguments, **options), caught
