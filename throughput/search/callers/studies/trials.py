"""An Optuna study as a source of tasks. All of Optuna's own code runs on the calling thread.

The driver asks a source for tasks, sends them to workers, and tells the source each result. The
caller is the process that called `optimize`. Trials run there if workers would give other results.
"""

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
    """The `n_trials` and `timeout` of `optimize`. None means no limit."""

    trials: int | None
    seconds: float | None


class _Running(NamedTuple):
    """A trial that has begun.

    It has its own `generators` for the sampler if other trials may run beside it, and a `seeding`
    for the global generators if it runs in a worker. Closing `heartbeat` ends the trial's signs of
    life to the storage.
    """

    trial: Any
    generators: OwnGenerators | None
    heartbeat: ExitStack
    seeding: Seeding | None


class Trials(TaskSource):
    """Gives out a task for each trial of an Optuna study, and tells the study of each result.

    A task gets its trial only as it is sent, so work that can't be sent uses up none. After an
    error that is not in `catch`, no more tasks are given out, and the running trials are finished.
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
        self._tasks_given_out = 0
        # By each trial's key, which is its task's candidate number.
        self._running: dict[int, _Running] = {}
        self._error: BaseException | None = None
        # A callback may set what the objective reads, and a worker would not see that.
        self._watch = None
        if self._callbacks:
            self._watch = Watch(self._trainer.references, self._trainer.watched_roots)
        self._changed_by_callback: str | None = None

        optuna_internals.enter_loop(study)
        self._bar = optuna_internals.ProgressBar(shows_progress, limits.trials, limits.seconds)
        self._started = monotonic()

    def work(self) -> Work:
        """Return the study as work for the driver. The study itself stores the results."""
        # Use a worker even for one trial at a time, so that a crash spares the caller. Pin each
        # worker to its own CPUs, since an objective may choose its threads by the CPUs that it
        # sees.
        needs = Needs(
            caller_only_reason=self._why_caller_only(), needs_workers=True, pins_workers=True
        )
        return Work(self._trainer, source=self, store=lambda results: None, needs=needs)

    def close(self) -> None:
        """End the study's loop, and fail any trials that still run, as after Ctrl-C."""
        for key in list(self._running):
            with suppress(Exception):
                self._finish_trial(key, _raise_interrupted, catch=(MeasurementError,))
        optuna_internals.leave_loop(self._study)
        self._bar.close()

        if self.workers > 1:
            # The trials drew only in workers, so the next study would have the same seeds.
            self._seed.advance_global_generators(self._trainer.references.may_use_pythons_generator)

    def raise_any_error(self) -> None:
        """Raise the first uncaught error of a trial or a callback, if there was one."""
        if self._error:
            raise self._error

    def ask(self, after: FitTask | None) -> FitTask | None:
        """Return a task with a new key and no trial yet, or None if no more trials may begin."""
        if not self.remaining().tasks:
            return None
        self._tasks_given_out += 1
        return FitTask({self._tasks_given_out: {}}, is_repeatable=False)

    def with_data(self, tasks: Sequence[FitTask]) -> Sequence[FitTask]:
        """Begin the trial of a task that is about to be sent, and give the task its seeding."""
        (task,) = tasks
        (key,) = task.candidates
        # If a worker refused the trial, it runs again in the caller as the same trial and seeds.
        if key not in self._running:
            self._running[key] = self._begin_trial()
        return [replace(task, work=self._running[key].seeding)]

    def tell(self, result: FitResult) -> None:
        """Finish a trial with its objective's value or error, and run the user's callbacks."""
        key = result.record.candidate
        result.show()
        outcome = partial(_replay_objective, result, self._running[key].trial, self.is_in_caller)
        try:
            self._finish_trial(key, outcome, catch=self._catch, callbacks=self._callbacks)
        except Exception as error:
            self._error = self._error or error

        self._bar.update(monotonic() - self._started, self._study)
        if self._watch and not self.is_in_caller and not self._changed_by_callback:
            self._changed_by_callback = self._watch.changed()

    def needs_caller(self) -> str | None:
        """Say why the remaining trials must run in the caller, or return None if they need not.

        They must once a callback has changed a variable of which each worker has an old copy.
        """
        changed_name = self._changed_by_callback
        if not changed_name or self.is_in_caller or not self.remaining().tasks:
            return None
        return f"a callback has changed {changed_name}, which the objective uses"

    def remaining(self) -> WorkLeft:
        """Count the trials yet to begin: none after an error, the timeout or `study.stop`."""
        max_trials, max_seconds = self._limits
        is_late = max_seconds is not None and monotonic() - self._started >= max_seconds
        if self._error or is_late or optuna_internals.is_stopped(self._study):
            return WorkLeft(0, 0)

        if max_trials is None:
            return WorkLeft(_MANY_TRIALS, _MANY_TRIALS)
        trials_left = max(0, max_trials - self._tasks_given_out)
        return WorkLeft(trials_left, trials_left)

    def _begin_trial(self) -> _Running:
        """Ask the study for a trial, start its heartbeat, and decide how its draws are seeded.

        Trials that run one at a time draw just as they would in `study.optimize`. Those that run
        together each get their own generators and seeds.
        """
        trial = optuna_internals.begin_trial(self._study)
        heartbeat = ExitStack()
        heartbeat.enter_context(optuna_internals.heartbeat(self._study, trial))
        if self.is_in_caller:
            return _Running(trial, generators=None, heartbeat=heartbeat, seeding=None)

        seed = self._seed.plus(trial.number)
        # A cluster may have grown since its start, so the count of workers is not enough.
        runs_alone = self.workers == 1 and not self._running
        if runs_alone:
            generators = None
            seeding = Seeding(seed, state=seeds.global_state())
        else:
            generators = OwnGenerators(self._study.sampler)
            seeding = Seeding(seed, state=None)
        return _Running(trial, generators, heartbeat, seeding)

    def _finish_trial(self, key: int, outcome: Callable[[], Any], **options: Any) -> None:
        """End a trial with what `outcome` returns or raises. `options` are `study.optimize`'s."""
        running = self._running.pop(key)
        running.heartbeat.close()
        optuna_internals.finish_trial(self._study, running.trial, outcome, **options)

    @contextmanager
    def _using_trial(self, key: int) -> Iterator[Any]:
        """Yield a running trial, with the sampler drawing from that trial's generators, if any."""
        running = self._running[key]
        with running.generators.in_use() if running.generators else nullcontext():
            yield running.trial

    def _why_caller_only(self) -> str | None:
        """Say why the objective can't go to a worker, if it refers to a study or a storage.

        A worker's copy of the study would be stale, and what was written to it would be lost.
        """
        holder_name = self._trainer.references.holder_of(
            (optuna.Study, optuna.storages.BaseStorage)
        )
        if not holder_name:
            return None
        return f"the objective reaches the study through {holder_name}; use trial.study"


def _replay_objective(result: FitResult, trial: Any, ran_in_caller: bool) -> Any:
    """Return or raise what the objective did, as its `result` records.

    In the caller, the result's `details` is a tuple of just the value. From a worker, it is the
    state in which the trial left the global generators, if the caller is to go on from that.
    """
    if result.details and not ran_in_caller:
        seeds.set_global_state(result.details)
    result.raise_exception()

    if ran_in_caller:
        return result.details[0]
    if result.returned is None:
        raise WorkerDied(result.record.error)
    return loads_for(trial, result.returned)


def _raise_interrupted() -> None:
    """Stand in for the objective of a trial that was still running when the study ended."""
    raise MeasurementError("the study was ended")
