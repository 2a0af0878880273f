"""`train`: the one way in which searches, groups, studies and sweeps run their tasks.

A layout divides a machine into workers, and gives each worker's models some threads. A stream is a
thread that trains one model at a time on a GPU, beside other streams. A trainer holds a search's
model and data, and trains its tasks. Its `references` describe the code and the variables that its
fits use. A sweep is a run of `throughput sweep`.
"""

import logging
from collections.abc import Callable
from contextlib import ExitStack
from dataclasses import dataclass, field
from functools import cache
from typing import TYPE_CHECKING, Any, NamedTuple

from msgspec.structs import replace

from throughput.errors import InputError, NeedsCaller
from throughput.local.forking import fork_hazard
from throughput.machine.environment import restoring_environment
from throughput.observer import Logging
from throughput.records.layout import Layout
from throughput.records.machine import Machine
from throughput.search.engine.backends import Backend, worker_process
from throughput.search.engine.backends.caller import CallerBackend
from throughput.search.engine.backends.pool import PoolBackend
from throughput.search.engine.choice import Choice, Needs, choose_backend, gpu_use
from throughput.search.engine.dispatcher import Dispatcher, StoreResults
from throughput.search.engine.joblib_config import configured_jobs, cpus_for
from throughput.search.engine.own_cpus import is_inside_worker
from throughput.search.engine.progress import Progress
from throughput.search.engine.sources import TaskSource
from throughput.search.engine.tasks import Trainer
from throughput.state.settings import Settings
from throughput.workloads.layout_params import require_layout_for

if TYPE_CHECKING:
    from throughput.local.dashboard import Dashboard
    from throughput.local.supervisor import Supervisor
    from throughput.remote.client import ClusterClient

# A cluster's size changes, so what must not depend on timing takes it to be this.
_USUAL_CLUSTER_WORKERS = 16


class Where(NamedTuple):
    """Where work may run: this machine, and the user's `layout`, Dask `scheduler` and `n_jobs`.

    A sweep also gives what it has opened already: a `cluster`, a `dashboard` or a `supervisor`.
    """

    machine: Machine
    layout: Layout | None = None
    scheduler: Any = None
    n_jobs: int | None = None
    cluster: "ClusterClient | None" = None
    dashboard: "Dashboard | None" = None
    supervisor: "Supervisor | None" = None

    @property
    def asks_for_workers(self) -> bool:
        """Whether the user gave any of `layout`, `scheduler` and `n_jobs`."""
        return bool(self.layout) or self.scheduler is not None or self.n_jobs is not None

    @property
    def likely_workers(self) -> int:
        """How many fits will run at once, as far as the arguments and the machine tell."""
        if self.layout:
            return self.layout.models_at_once
        if self.scheduler is not None:
            return _USUAL_CLUSTER_WORKERS
        allowed_cpus = cpus_for(self.n_jobs) or self.machine.whole_cpus
        return min(self.machine.whole_cpus, allowed_cpus)


@dataclass
class Work:
    """What to train, and what to do with the results.

    The `source` gives out tasks, the `trainer` runs them, and `store` takes their results. `needs`
    has the facts that only the maker of the work knows, and the driver fills in the rest.
    `plain_fits`, if given, hands the whole work back to joblib. `warn` shows each warning once.
    `on_unlike_libraries` is called if a cluster's libraries differ from this process's.
    """

    trainer: Trainer
    source: TaskSource
    store: StoreResults
    progress: Progress = field(default_factory=Progress)
    needs: Needs = field(default_factory=Needs)
    plain_fits: Callable[[Choice], None] | None = None
    warn: Callable[[str], None] = field(default_factory=lambda: cache(Logging().warn))
    on_unlike_libraries: Callable[[str], None] = lambda reason: None


class Outcome(NamedTuple):
    """Where some work ran: the `planned` layout, the `layout` used, and the most hosts at once.

    The layout used has fewer workers than were planned if memory ran short.
    """

    planned: Layout
    layout: Layout
    hosts: int = 1


def train(work: Work, where: Where) -> Outcome:
    """Choose a backend for the work, and run all of its tasks. Results go to `work.store`."""
    # This raises if the layout is for GPUs and a model names the CPU, or the other way round.
    require_layout_for(work.needs.devices.named, where.layout)
    if work.needs.on_gpu and not where.layout and where.scheduler is None:
        from throughput.machine.gpus import find_gpus  # NVML's bindings are slow to import.

        where = where._replace(machine=replace(where.machine, gpus=find_gpus()))

    needs = _complete_needs(work, where)
    choice = choose_backend(needs, where.machine)
    if choice.warns:
        _warn_of_training_alone(choice.reason)

    if choice.backend == "joblib":
        assert work.plain_fits and choice.layout
        work.plain_fits(choice)
        return Outcome(choice.layout, choice.layout)

    _configure_work(work, needs, choice, where.machine)
    return _dispatch(work, needs, choice, where)


def _configure_work(work: Work, needs: Needs, choice: Choice, machine: Machine) -> None:
    """Tell the trainer and the source of the caller's settings, and of the resources they have."""
    trainer = work.trainer
    trainer.settings = Settings()
    trainer.memory_limit_bytes = machine.available_bytes
    if needs.is_library_code:
        # There is no code of the user's, whose writes to variables a worker would lose.
        trainer.watches_variables = False

    if choice.layout and choice.layout.gpus:
        trainer.gpu = gpu_use(needs, machine, choice.layout)
    elif choice.is_guess:
        # The layout is not the user's, so a task may be lent the CPUs of idle workers.
        work.source.lendable_cpus = machine.whole_cores


def _dispatch(work: Work, needs: Needs, choice: Choice, where: Where) -> Outcome:
    """Run the tasks on the chosen backend.

    Work that may be quick begins in the calling process. If a worker finds that it can't do a task
    as the caller would, the rest goes back to the caller, where the user's arguments allow that.
    """
    trainer = work.trainer
    dispatcher = Dispatcher(work.source, work.store, work.progress)
    # Imports during the fits may add environment variables, which are removed afterwards.
    with restoring_environment(), ExitStack() as stack:
        if choice.seconds_in_caller:
            caller = CallerBackend(
                trainer, choice.layout, seeds_fits=True, max_seconds=choice.seconds_in_caller
            )
            dispatcher.run(caller)
            if not dispatcher.has_work():
                return Outcome(caller.layout, caller.layout)

        backend = _make_backend(choice, work, needs, where, stack)
        planned = backend.layout
        try:
            dispatcher.run(backend)
        except NeedsCaller as refusal:
            asked_for_gpus = needs.layout and planned.gpus
            if needs.is_sweep or needs.has_scheduler or asked_for_gpus:
                raise InputError(f"the work can't be done on workers, because {refusal}") from None

            _warn_of_training_alone(str(refusal))
            trainer.gpu = None
            backend = CallerBackend(trainer, seeds_fits=True)
            dispatcher.run(backend)
    return Outcome(planned, backend.layout, max(1, backend.hosts))


def shared_generator_reason(trainer: Trainer) -> str | None:
    """Return why the fits must run in order in the caller, if they share a random generator.

    Return None if they share none.
    """
    generator_name = trainer.references.shared_generator
    if not generator_name:
        return None
    return f"{generator_name} is a random generator, whose draws each worker would repeat"


def _complete_needs(work: Work, where: Where) -> Needs:
    """Return `work.needs`, completed from the user's arguments and from the code to be run."""
    references = work.trainer.references
    needs = work.needs._replace(
        tasks=work.source.most_tasks(),
        data_bytes=work.trainer.data_bytes or work.needs.data_bytes,
        layout=where.layout,
        has_scheduler=where.scheduler is not None,
        max_cpus=cpus_for(where.n_jobs),
        joblib_jobs=configured_jobs(where.n_jobs),
        stays_in_caller=where.n_jobs is None and (work.needs.stays_in_caller or is_inside_worker()),
        is_library_code=references.is_library_code,
        is_stateless=references.is_stateless,
        caller_only_reason=work.needs.caller_only_reason or references.unshareable,
        fork_only_reason=references.fork_only_reason,
        is_plain=work.plain_fits is not None,
        has_warm_workers=references.is_stateless and worker_process.has_warm(),
    )

    # Checking that a fork is safe takes milliseconds, so it is done only if a fork is likely. The
    # pool checks again before each one.
    choice = choose_backend(needs, where.machine)
    reuses_forks = (
        choice.keeps_forks and not needs.fork_only_reason and worker_process.has_warm_forks()
    )
    if choice.backend == "forked" and not reuses_forks:
        needs = needs._replace(fork_hazard=fork_hazard(references))
        if needs.fork_hazard:
            logging.getLogger("throughput").info("No worker is forked, as %s.", needs.fork_hazard)
    return needs


def _make_backend(
    choice: Choice, work: Work, needs: Needs, where: Where, stack: ExitStack
) -> Backend:
    """Make the backend that `choice` names. A cluster's connection is closed with the `stack`."""
    trainer = work.trainer
    if choice.backend == "caller":
        return CallerBackend(trainer, choice.layout, seeds_fits=bool(choice.layout))
    if choice.backend == "threads":
        from throughput.search.engine.backends.threads import CpuThreadBackend, GpuThreadBackend

        assert choice.layout
        backend_class = GpuThreadBackend if choice.layout.gpus else CpuThreadBackend
        return backend_class(trainer, choice.layout)
    if choice.backend == "cluster":
        return _cluster_backend(work, needs, where, stack)
    if choice.backend == "dask":
        from throughput.search.engine.backends.local import LocalBackend

        assert choice.layout
        return LocalBackend(
            where.machine,
            choice.layout,
            trainer,
            choice.is_guess,
            where.dashboard,
            where.supervisor,
        )
    return PoolBackend(where.machine, choice, trainer)


def _cluster_backend(work: Work, needs: Needs, where: Where, stack: ExitStack) -> Backend:
    """Connect to the user's Dask cluster, and fit a layout to the first workers that it has.

    A connection that is opened here is closed with the `stack`.
    """
    from throughput.remote.client import connected
    from throughput.search.engine.backends.cluster import ClusterBackend
    from throughput.search.engine.backends.cluster_layout import one_for_each_card
    from throughput.search.engine.backends.cluster_start import first_workers
    from throughput.search.engine.backends.cluster_worker import runs_in_children

    # "off" asks for no link to the cluster's dashboard.
    cluster = where.cluster or stack.enter_context(connected(where.scheduler, "off", Logging()))
    task_count = work.source.most_tasks()
    workers = first_workers(cluster, where.layout, task_count, work.warn) if task_count else []

    layout = where.layout
    if workers and needs.on_gpu and not layout:
        layout = one_for_each_card(workers, needs)
    if layout and layout.streams > 1 and runs_in_children(work.trainer):
        if where.layout:
            work.warn("On a cluster this code needs a process to itself, so it gets no streams.")
        layout = replace(layout, streams=1)
    if workers and layout and layout.gpus:
        gpu_worker = next(worker for worker in workers if worker.card)
        work.trainer.gpu = gpu_use(needs, gpu_worker.machine, layout)

    backend = ClusterBackend(cluster, workers, layout, work.trainer, task_count, work.warn)
    if workers and backend.has_unlike_libraries:
        work.on_unlike_libraries("the cluster's libraries are not the same as this process's")
    return backend


def _warn_of_training_alone(reason: str) -> None:
    Logging().warn(f"This process trains alone, because {reason}.")
