"""Where the fits of a drop-in search run: here, on workers, on a cluster or through joblib."""

import multiprocessing
import threading
from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass
from functools import partial
from typing import Any, NamedTuple

import joblib
from joblib.parallel import get_active_backend
from msgspec.structs import replace

from throughput.errors import InputError
from throughput.records.layout import Layout
from throughput.records.machine import Machine
from throughput.records.run import Fitted
from throughput.search import joblib_fits
from throughput.search.backends import Backend
from throughput.search.backends.in_process import CallerBackend, ThreadBackend, threads_can_take
from throughput.search.backends.pool import PoolBackend
from throughput.search.backends.processes import guess_layout, worker_for_each_card
from throughput.search.cross_validation import CrossValidation
from throughput.search.engine import run_search
from throughput.search.joblib_fits import joblib_is_configured
from throughput.search.module_state import own_modules_state
from throughput.search.results import SearchResults
from throughput.search.sharing.planner import TaskPlanner
from throughput.search.sklearn_internals import FitCall
from throughput.search.sources import TaskSource, WorkLeft
from throughput.search.sources.longest_first import LongestFirst
from throughput.search.tasks import FitResult, FitTask
from throughput.system import SYSTEM
from throughput.workloads.layout_params import are_library_values, require_layout_for

_MAX_SPARE_THREADS = 3
# A cluster's size changes, so what must not depend on timing takes it to be this.
_USUAL_CLUSTER_WORKERS = 16


class Work(NamedTuple):
    """A search's fits. `tasks` are all that it lacks, of which `source` may give out only some.

    Work that `is_plain` is just what scikit-learn asked for, and so can be handed back to joblib.
    `on_unlike_workers` hears of a cluster whose libraries are not this process's.
    """

    calls: Sequence[FitCall]
    seed: int
    trainer: CrossValidation
    planner: TaskPlanner
    tasks: Sequence[FitTask]
    source: TaskSource
    results: SearchResults
    suits_joblib: bool
    must_be_stoppable: bool
    on_unlike_workers: Callable[[str], None]


@dataclass
class Routing:
    """The fields are the search's own arguments. Afterwards, `layout_used` says where it ran."""

    machine: Machine
    layout: Layout | None
    scheduler: Any
    n_jobs: int | None
    pre_dispatch: Any
    scoring: Any
    has_callbacks: bool
    layout_used: Layout | None = None

    @property
    def likely_workers(self) -> int:
        """How many fits will run at once, as far as the arguments and the machine tell."""
        if self.layout:
            return self.layout.workers
        if self.scheduler is not None:
            return _USUAL_CLUSTER_WORKERS
        return self._guess(tasks=self.machine.whole_cpus, data_bytes=0).workers

    def run(self, work: Work) -> None:
        devices = work.planner.devices
        require_layout_for(devices, self.layout)
        if not work.source.remaining().tasks:
            self.layout_used = self.layout or self._guess(len(work.calls), work.trainer.data_bytes)
            return
        must_stay, on_gpu = self._must_stay(work.calls), "gpu" in devices
        if on_gpu and not must_stay and not self._has_own_workers:
            self.layout = self._worker_for_each_card(work.calls[0], work.planner, len(work.tasks))
        if self.scheduler is not None:
            self._run_on_cluster(work, on_gpu)
        elif reason := self._reason_for_joblib(work, on_gpu, must_stay):
            self._run_with_joblib(work, reason, on_gpu)
        elif must_stay or (on_gpu and not self.layout):  # The fits also keep their own threads.
            self.layout_used = Layout(pin=False)
            work.trainer.memory_limit_bytes = self.machine.available_bytes
            _run_on(CallerBackend(work.trainer.in_caller()), work)
        else:
            self._run_on_this_machine(work)

    @property
    def _has_own_workers(self) -> bool:
        return bool(self.layout) or self.scheduler is not None

    @property
    def _has_whole_machine(self) -> bool:
        return self.n_jobs in (None, -1)

    def _must_stay(self, calls: Sequence[FitCall]) -> bool:
        """Whether the fits belong in this process, as they would in scikit-learn."""
        # A callback may keep state, and a process of a pool has only a share of the machine.
        is_bound_here = self.has_callbacks or multiprocessing.parent_process() is not None
        return not self._has_own_workers and (
            self.n_jobs == 1
            or (self.n_jobs is None and is_bound_here)
            or joblib_is_configured()
            or not joblib_fits.can_be_sent(calls)
        )

    def _worker_for_each_card(
        self, call: FitCall, planner: TaskPlanner, tasks: int
    ) -> Layout | None:
        """Return None where this process can do as well, by training one model at a time."""
        from throughput.machine.gpus import find_gpus

        is_on_a_card = any(hasattr(data, "__cuda_array_interface__") for data in call.arguments)
        if planner.devices != {"gpu"} or planner.name_a_card or is_on_a_card:
            return None
        self.machine = machine = replace(self.machine, gpus=find_gpus())
        cpus = (
            machine.whole_cores if self._has_whole_machine else joblib.effective_n_jobs(self.n_jobs)
        )
        return worker_for_each_card(machine, cpus, tasks)

    def _reason_for_joblib(self, work: Work, on_gpu: bool, must_stay: bool) -> str:
        """Say why the fits are made just as scikit-learn would make them, if they are."""
        if self._has_own_workers:
            return ""
        # The user may have given joblib a cluster, or a part of this machine.
        is_joblibs = joblib_is_configured() and joblib.effective_n_jobs(self.n_jobs) > 1
        if not work.suits_joblib:
            if is_joblibs and not get_active_backend()[0].nesting_level:
                raise InputError(
                    "prune, cache, time_budget and early_stopping_rounds can't run on a backend of "
                    "joblib's; search outside its parallel_config, or give a scheduler or a layout"
                )
            return ""
        if is_joblibs:
            return "they ran on the backend that joblib was given"
        if on_gpu:
            return "the estimator has a GPU, and the search has no layout"
        shares_work = any(task.shares_work for task in work.tasks)
        return work.tasks[0].reason if must_stay and not shares_work else ""

    def _run_with_joblib(self, work: Work, reason: str, on_gpu: bool) -> None:
        n_jobs, calls, results = self.n_jobs, work.calls, work.results
        if n_jobs not in (None, 1) and not joblib_is_configured():
            # Processes would all take the same card, and each a share of its memory.
            n_jobs = 1 if on_gpu or not joblib_fits.can_be_sent(calls) else n_jobs
        self.layout_used = Layout(joblib.effective_n_jobs(n_jobs), pin=False)
        results.progress.set_capacity(self.layout_used.workers)
        folds = calls[0].fold_and_folds[1]
        for number, scores in enumerate(
            joblib_fits.run_with_joblib(calls, n_jobs, work.seed, self.pre_dispatch)
        ):
            seconds, left = scores["fit_time"] + scores["score_time"], len(calls) - number - 1
            record = Fitted(number // folds, number % folds, seconds, not_saved=reason)
            results.progress.record([FitTask({})], seconds, WorkLeft(left, left))
            results.add([FitResult(record, scores)], with_lines=False)
            results.progress.report()

    def _run_on_this_machine(self, work: Work) -> None:
        machine, given, trainer, source = self.machine, self.layout, work.trainer, work.source
        is_known_code = work.planner.are_library_code and not self.has_callbacks
        is_known_code = is_known_code and _is_library_call(work.calls[0], self.scoring)
        self.layout_used = layout = given or self._guess(len(work.tasks), trainer.data_bytes)
        source.set_layout(layout)
        if not given and is_known_code and _suits_threads(trainer, layout, work.tasks):
            placed = replace(layout, pin=self._has_whole_machine and SYSTEM.pins_threads)
            _run_on(ThreadBackend(machine, placed, trainer.in_caller), work)
            if not source.remaining().tasks:
                self.layout_used = placed
                return
        if not given and self._has_whole_machine and isinstance(source, LongestFirst):
            source.last_tasks = layout.workers
            source.spare_threads = min(layout.workers - 1, _MAX_SPARE_THREADS)
        # With an `n_jobs`, scikit-learn spares the caller from a crash of the user's code.
        may_train = not given and (self.n_jobs is None or is_known_code)
        is_main = threading.current_thread() is threading.main_thread()
        trains_too = may_train and is_main and not work.must_be_stoppable
        callers_trainer = trainer.in_caller() if trains_too else None
        state = own_modules_state() if trains_too and not is_known_code else {}
        pool = PoolBackend(machine, layout, trainer, not given, callers_trainer, state)
        work.results.in_caller = pool.in_caller
        pool.run(partial(_run_on, pool, work))
        self.layout_used = pool.layout

    def _run_on_cluster(self, work: Work, on_gpu: bool) -> None:
        from throughput.search.backends.cluster import on_cluster

        tasks = len(work.tasks)
        with on_cluster(self.scheduler, self.layout, work.trainer, tasks, on_gpu) as backend:
            if backend.has_unlike_libraries:
                work.on_unlike_workers("the cluster's libraries are not the same as this process's")
            work.source.set_layout(backend.layout)
            _run_on(backend, work)
            self.layout_used = backend.layout

    def _guess(self, tasks: int, data_bytes: int) -> Layout:
        """Workers are not pinned, since other searches may run beside this one."""
        machine = self.machine
        if not self._has_whole_machine:
            cpus = min(joblib.effective_n_jobs(self.n_jobs), machine.usable_cpus)
            machine = replace(machine, quota_cpus=cpus)
        return replace(guess_layout(machine, tasks, data_bytes), pin=False)


def _run_on(backend: Backend, work: Work) -> None:
    run_search(work.source, backend, work.results.add, work.results.progress)


def _is_library_call(call: FitCall, scoring: Any) -> bool:
    """Whether the scorers are given by name, and no function of the user's is given to the fits."""
    are_named = all(isinstance(scorer, str | None) for scorer in scorers_in(scoring))
    return are_named and are_library_values(call.metadata[0])


def _suits_threads(trainer: CrossValidation, layout: Layout, tasks: Sequence[FitTask]) -> bool:
    names = {task.sharing and task.sharing.strategy for task in tasks}
    return threads_can_take(layout, trainer.data_bytes) and all(
        name and trainer.strategies[name].suits_threads for name in names
    )


def scorers_in(scoring: Any) -> Iterable[Any]:
    if isinstance(scoring, dict):
        return scoring.values()
    return scoring if isinstance(scoring, list | tuple | set) else [scoring]
