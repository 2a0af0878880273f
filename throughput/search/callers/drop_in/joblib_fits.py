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

# Takes the calls of one `Parallel`, and returns their results. Each call's arguments are built only
# when the iterator reaches it.
RunFits = Callable[[Iterator[FitCall]], list[Any]]


@contextmanager
def fits_run_by(
    run: RunFits, before_refit: Callable[[ExitStack], None] = lambda stack: None
) -> Iterator[None]:
    """Have `run` make the calls of the first `joblib.Parallel` in the block, in joblib's place.

    `before_refit` is called when that `Parallel` ends. The contexts that it enters on the stack
    that it is given last until the end of the block.
    """
    with ExitStack() as config_stack, ExitStack() as refit_stack:
        backend = _TakeOver(
            run, on_chosen=config_stack.close, on_ended=lambda: before_refit(refit_stack)
        )
        config_stack.enter_context(joblib.parallel_config(backend=backend))
        yield


class _TakeOver(ParallelBackendBase):  # type: ignore[misc]
    """A joblib backend that runs nothing, and has its `Parallel` hand all of its calls to `run`.

    For an ordinary backend, joblib would build every call's arguments at once, which is minutes of
    cloning in a large search. So this one changes the class of the `Parallel` that opens it, and
    gets the calls as a lazy iterator. It calls `on_chosen` then, and `on_ended` at the end.
    """

    def __init__(
        self, run: RunFits, on_chosen: Callable[[], None], on_ended: Callable[[], None]
    ) -> None:
        super().__init__(nesting_level=0)
        self._run = run
        self._on_chosen = on_chosen
        self._on_ended = on_ended

    def configure(self, n_jobs: int = 1, parallel: Any = None, **options: Any) -> int:
        """Take over the `Parallel` that is opening this backend, and tell it to use one job."""
        self._on_chosen()  # Any later `Parallel`, as in a fit or refit, gets the user's backend.
        parallel.__class__ = _with_calls_handed_over(parallel.__class__)
        parallel.run_fits = self._run
        return 1

    def effective_n_jobs(self, n_jobs: int | None) -> int:
        return 1

    def terminate(self) -> None:
        self._on_ended()


class _HandsOverCalls(joblib.Parallel):  # type: ignore[misc]
    """A `Parallel` that gives its calls to `run_fits` in place of running them."""

    run_fits: RunFits

    def __call__(self, calls: Iterable[tuple[Any, Any, Any]]) -> list[Any]:
        """Hand over a search's calls. A search opens its `Parallel` before it calls it."""
        return self.run_fits(FitCall(*call) for call in calls)

    def _get_sequential_output(self, calls: Iterable[tuple[Any, Any, Any]]) -> Iterator[Any]:
        """Hand over the calls of a cross-validation function.

        Such a function does not open its `Parallel` first. So joblib's own `__call__` is already
        under way when the class changes, and with one job it comes here for the results.
        """
        yield None  # joblib drops the first item.
        yield from self.run_fits(FitCall(*call) for call in calls)


@cache
def _with_calls_handed_over(parallel: type) -> type:
    """Return a subclass of a `Parallel` class, with `_HandsOverCalls` mixed in.

    scikit-learn's own subclass stays in front, to add its settings to each call.
    """
    return type(parallel.__name__, (parallel, _HandsOverCalls), {})


def run_with_joblib(
    calls: Iterable[tuple[FitCall, Seeds]], n_jobs: int, pre_dispatch: Any, references: References
) -> Iterator[Any]:
    """Make the calls on joblib's active backend, and yield what each returns, in order.

    A call that runs in another process gets its seeds, the caller's settings, and the values of the
    variables in `references`. Its warnings are shown here. `references` describes the code that the
    calls use, and `pre_dispatch` is joblib's own.
    """
    backend, _ = get_active_backend()
    return_as = "generator" if backend.supports_return_generator else "list"
    parallel = joblib.Parallel(n_jobs, pre_dispatch=pre_dispatch, return_as=return_as)

    caller_state = None
    if n_jobs > 1 and not getattr(backend, "uses_threads", False):
        pickled, buffers = Snapshot.of((Settings(), references.is_library_code), references)
        # joblib pickles the snapshot again, so it must hold copies and not views of memory.
        caller_state = Snapshot(pickled, [bytearray(buffer) for buffer in buffers])

    jobs = (
        joblib.delayed(_make_call)(call, os.getpid(), caller_state, seed) for call, seed in calls
    )
    for returned, caught in parallel(jobs):
        caught_warnings.show(caught)
        yield returned


def _make_call(
    call: FitCall, caller_pid: int, caller_state: Snapshot | None, seed: Seeds
) -> tuple[Any, list[CaughtWarning]]:
    """Make one of scikit-learn's calls, and return its result and the warnings to show for it.

    Only in a process other than the caller's are the state and seed applied, and warnings caught.
    """
    function, arguments, options = call
    if caller_state is None or os.getpid() == caller_pid:
        return function(*arguments, **options), []

    settings, is_library_code = caller_state.restore()
    # The process may be the user's own worker, so it is changed only for the user's own code.
    if not is_library_code:
        settings.apply_to_process()
    seed.set_globally()
    with settings.in_force(), settings.filters.in_force() as caught:
        return function(*arguments, **options), caught
