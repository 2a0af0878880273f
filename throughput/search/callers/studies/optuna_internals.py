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
    """From now on `study.stop` may be called, as inside `study.optimize`."""
    if study._thread_local.in_optimize_loop:
        raise RuntimeError("Nested invocation of `Study.optimize` method isn't allowed.")
    study._thread_local.in_optimize_loop = True
    study._stop_flag = False


def leave_loop(study: Any) -> None:
    study._thread_local.in_optimize_loop = False


def is_stopped(study: Any) -> bool:
    return bool(study._stop_flag)


def begin_trial(study: Any) -> Any:
    if is_heartbeat_enabled(study._storage):
        with warnings.catch_warnings(action="ignore"):  # Optuna calls it experimental.
            optuna.storages.fail_stale_trials(study)
    return study.ask()


def heartbeat(study: Any, trial: Any) -> Any:
    """Return the context in which a storage with heartbeats is shown that the trial is alive."""
    return get_heartbeat_thread(trial._trial_id, study._storage)


def finish_trial(study: Any, trial: Any, outcome: Callable[[], Any], **options: Any) -> None:
    """Have Optuna's own loop tell, log and call back for a trial that has already run."""
    was_stopped = is_stopped(study)
    users_ask = vars(study).pop("ask", None)

    def give_trial() -> Any:
        del study.ask
        if users_ask:
            study.ask = users_ask
        return trial

    study.ask = give_trial
    leave_loop(study)
    try:
        study.optimize(lambda _: outcome(), n_trials=1, **options)
    finally:
        if vars(study).get("ask") is give_trial:
            give_trial()
        study._thread_local.in_optimize_loop = True
        study._stop_flag |= was_stopped


class OwnGenerators:
    """A trial's own random generators, seeded from those of the sampler.

    Trials that run together ask for their parameters in any order. With these, that order does not
    change what a random trial draws.
    """

    def __init__(self, sampler: Any) -> None:
        holders = {id(own): own for own in _generators_in(sampler, _MAX_SAMPLER_DEPTH)}
        self._pairs = [
            (holder, np.random.RandomState(holder.rng.randint(2**31, size=4)))
            for holder in holders.values()
        ]

    @contextmanager
    def in_use(self) -> Iterator[None]:
        samplers = [holder.rng for holder, _ in self._pairs]
        for holder, own in self._pairs:
            holder._rng = own
        try:
            yield
        finally:
            for (holder, _), generator in zip(self._pairs, samplers, strict=True):
                holder._rng = generator


def _generators_in(value: Any, depth: int) -> Iterator[LazyRandomState]:
    if isinstance(value, LazyRandomState):
        yield value
    elif depth and not isinstance(value, optuna.Study):
        for part in getattr(value, "__dict__", {}).values():
            yield from _generators_in(part, depth - 1)
