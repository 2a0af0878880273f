"""The source of an Optuna study. All of Optuna's own code runs on the caller's own thread."""

import math
from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import ExitStack, contextmanager, nullcontext, suppress
from functools import partial
from time import monotonic
from typing import Any, NamedTuple

import optuna
from msgspec.structs import replace

from throughput.errors import MeasurementError
from throughput.search.callers.studies import optuna_internals
from throughput.search.callers.studies.objective import Objective, Seeding, loads_for
from throughput.search.callers.studies.optuna_internals import OwnGenerators
from throughput.search.engine.choice import Needs
from throughput.search.engine.driver import Work
from throughput.search.engine.sources import TaskSource, WorkLeft
from throughput.search.engine.tasks import FitResult, FitTask
from throughput.state import seeds
from throughput.state.seeds import Seeds
from throughput.state.watch import Watch

# With no number of trials, a layout is chosen as if for this many.
_MANY_TRIALS = 10_000


class WorkerDied(RuntimeError):
    """A trial's worker died, which fails that trial alone."""


class Limits(NamedTuple):
    trials: int | None
    seconds: float | None


class _Running(NamedTuple):
    trial: Any
    generators: OwnGenerators | None
    heartbeat: ExitStack
    seeding: Seeding | None


class Trials(TaskSource):
    """A task gets its trial only as it is sent, so work that can't be sent uses up none.

    After an error that is not caught, it gives out no more, and the running trials are finished.
    """

    max_batch_tasks = 1

    def __init__(
        self,
        study: Any,
        objective: Callable[[Any], Any],
        limits: Limits,
        catch: tuple[type[Exception], ...],
        callbacks: Iterable[Callable[[Any, Any], None]] | None,
        shows_progress: bool,
    ) -> None:
        self._study = study
        self._limits = limits
        self._catch = (WorkerDied, *catch)
        self._callbacks = list(callbacks or ())
        self._trainer = Objective(objective, self._using_trial)
        self._seed = Seeds.of_global_state()
        self._given_out = 0
        self._running: dict[int, _Running] = {}
        self._error: BaseException | None = None
        # A callback may set what the objective reads, and a worker would not see that.
        self._watch = None
        if self._callbacks:
            self._watch = Watch(self._trainer.references, self._trainer.watched_roots)
        self._changed_by_callback: str | None = None
        optuna_internals.enter_loop(study)
        self._bar = optuna_internals.ProgressBar(shows_progress, *limits)
        self._started = monotonic()

    def work(self) -> Work:
        needs = Needs(caller_only=self._uses_study(), needs_workers=True, pins_workers=True)
        return Work(self._trainer, self, lambda results: None, needs=needs)

    def close(self) -> None:
        """Fail the trials that are still running, as after Ctrl-C."""
        for key in list(self._running):
            with suppress(Exception):
                self._finish(key, _interrupted, catch=(MeasurementError,))
        optuna_internals.leave_loop(self._study)
        self._bar.close()
        if self.workers > 1:
            self._seed.move_on(self._trainer.references.may_use_pythons_generator)

    def raise_any_error(self) -> None:
        if self._error:
            raise self._error

    def ask(self, after: FitTask | None) -> FitTask | None:
        if not self.remaining().tasks:
            return None
        self._given_out += 1
        return FitTask({self._given_out: {}}, is_repeatable=False)

    def with_data(self, tasks: Sequence[FitTask]) -> Sequence[FitTask]:
        (task,) = tasks
        (key,) = task.candidates
        # A trial that is run again, in the caller, has the seeds that it had and reports the same.
        if key not in self._running:
            self._running[key] = self._begin_trial()
        return [replace(task, work=self._running[key].seeding)]

    def tell(self, result: FitResult) -> None:
        key = result.record.candidate
        result.show()
        outcome = partial(_outcome, result, self._running[key].trial, self.is_in_caller)
        try:
            self._finish(key, outcome, catch=self._catch, callbacks=self._callbacks)
        except Exception as error:
            self._error = self._error or error
        self._bar.update(monotonic() - self._started, self._study)
        if self._watch and not self.is_in_caller:
            self._changed_by_callback = self._changed_by_callback or self._watch.changed()

    def needs_caller(self) -> str | None:
        label = self._changed_by_callback
        if not label or self.is_in_caller or not self.remaining().tasks:
            return None
        return f"a callback has changed {label}, which the objective uses"

    def remaining(self) -> WorkLeft:
        trials, seconds = self._limits
        is_late = monotonic() - self._started >= (math.inf if seconds is None else seconds)
        if self._error or is_late or optuna_internals.is_stopped(self._study):
            return WorkLeft(0, 0)
        left = _MANY_TRIALS if trials is None else max(0, trials - self._given_out)
        return WorkLeft(left, left)

    def _begin_trial(self) -> _Running:
        trial = optuna_internals.begin_trial(self._study)
        heartbeat = ExitStack()
        heartbeat.enter_context(optuna_internals.heartbeat(self._study, trial))
        if self.is_in_caller:
            return _Running(trial, None, heartbeat, None)
        seed = self._seed.plus(trial.number)
        if self.workers == 1 and not self._running:  # A cluster may have grown since its start.
            return _Running(trial, None, heartbeat, Seeding(seed, seeds.global_state()))
        return _Running(trial, OwnGenerators(self._study.sampler), heartbeat, Seeding(seed, None))

    def _finish(self, key: int, outcome: Callable[[], Any], **options: Any) -> None:
        running = self._running.pop(key)
        running.heartbeat.close()
        optuna_internals.finish_trial(self._study, running.trial, outcome, **options)

    @contextmanager
    def _using_trial(self, key: int) -> Iterator[Any]:
        trial, generators, *_ = self._running[key]
        with generators.in_use() if generators else nullcontext():
            yield trial

    def _uses_study(self) -> str | None:
        """A worker's copy of the study would be stale, and what was written to it would be lost."""
        label = self._trainer.references.holder_of((optuna.Study, optuna.storages.BaseStorage))
        return label and f"the objective reaches the study through {label}; use trial.study"


def _outcome(result: FitResult, trial: Any, ran_in_caller: bool) -> Any:
    """Return or raise what the objective did."""
    if result.details and not ran_in_caller:
        seeds.set_global_state(result.details)
    result.raise_exception()
    if ran_in_caller:
        return result.details[0]
    if result.returned is None:
        raise WorkerDied(result.record.error)
    return loads_for(trial, result.returned)


def _interrupted() -> None:
    raise MeasurementError("the study was ended")
