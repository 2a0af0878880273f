"""The private names of Optuna that `optimize` uses. `tests/test_private_names.py` checks them."""

import warnings
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import Any

import numpy as np
import optuna
from optuna.progress_bar import _ProgressBar
from optuna.samplers._lazy_random_state import LazyRandomState
from optuna.storages._heartbeat import get_heartbeat_thread, is_heartbeat_enabled

ProgressBar = _ProgressBar
# A sampler may hold another, which holds its own strategies.
_MAX_SAMPLER_DEPTH = 3


def enter_loop(study: Any) -> None:
    """Mark the study as inside `study.optimize`, so that `study.stop` may be called."""
    if study._thread_local.in_optimize_loop:
        raise RuntimeError("Nested invocation of `Study.optimize` method isn't allowed.")
    study._thread_local.in_optimize_loop = True
    study._stop_flag = False


def leave_loop(study: Any) -> None:
    """Mark the study as no longer inside `study.optimize`."""
    study._thread_local.in_optimize_loop = False


def is_stopped(study: Any) -> bool:
    """Whether `study.stop` has been called."""
    return bool(study._stop_flag)


def begin_trial(study: Any) -> Any:
    """Return a new trial. As Optuna's own loop does, first fail those whose heartbeat has ended."""
    if is_heartbeat_enabled(study._storage):
        with warnings.catch_warnings(action="ignore"):  # Optuna calls it experimental.
            optuna.storages.fail_stale_trials(study)
    return study.ask()


def heartbeat(study: Any, trial: Any) -> Any:
    """Return the context in which a storage with heartbeats is shown that the trial is alive."""
    return get_heartbeat_thread(trial._trial_id, study._storage)


def finish_trial(study: Any, trial: Any, outcome: Callable[[], Any], **options: Any) -> None:
    """Have Optuna's own loop tell, log and call back for a trial that has already run.

    This runs `study.optimize`, with `options`, for one trial. `study.ask` is replaced for one call,
    so that the loop gets this `trial`. In the objective's place, `outcome` returns or raises what
    the objective did.
    """
    was_stopped = is_stopped(study)
    users_ask = vars(study).pop("ask", None)  # The user may have replaced it too.

    def restore_ask() -> None:
        del study.ask
        if users_ask:
            study.ask = users_ask

    def give_trial() -> Any:
        restore_ask()
        return trial

    study.ask = give_trial
    leave_loop(study)  # Otherwise `optimize` would refuse to be nested.
    try:
        study.optimize(lambda _: outcome(), n_trials=1, **options)
    finally:
        if vars(study).get("ask") is give_trial:
            restore_ask()
        study._thread_local.in_optimize_loop = True
        study._stop_flag |= was_stopped  # `optimize` clears the flag as it starts.


class OwnGenerators:
    """A trial's own random generators, seeded from those of the sampler.

    Trials that run together ask for their parameters in any order. With these, that order does not
    change what a random trial draws.
    """

    def __init__(self, sampler: Any) -> None:
        holders_by_id = {
            id(holder): holder for holder in _generators_in(sampler, _MAX_SAMPLER_DEPTH)
        }
        # Each of Optuna's holders of a generator, with the generator that this trial puts in it.
        self._replacements: list[tuple[LazyRandomState, np.random.RandomState]] = []
        for holder in holders_by_id.values():
            seed = holder.rng.randint(2**31, size=4)
            self._replacements.append((holder, np.random.RandomState(seed)))

    @contextmanager
    def in_use(self) -> Iterator[None]:
        """Have the sampler draw from this trial's generators during the block."""
        originals = [(holder, holder.rng) for holder, _ in self._replacements]
        for holder, generator in self._replacements:
            holder._rng = generator
        try:
            yield
        finally:
            for holder, generator in originals:
                holder._rng = generator


def _generators_in(value: Any, depth: int) -> Iterator[LazyRandomState]:
    """Yield Optuna's holders of random generators, up to `depth` attributes away from `value`."""
    if isinstance(value, LazyRandomState):
        yield value
    elif depth and not isinstance(value, optuna.Study):
        for part in getattr(value, "__dict__", {}).values():
            yield from _generators_in(part, depth - 1)
