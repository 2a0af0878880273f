"""`choose_backend`: where some work is to run, as a pure function of the work and the machine.

A layout divides a machine into workers, and gives each worker's models some threads. A stream is a
thread that trains one model at a time on a GPU, beside other streams. The caller is the user's own
process. A fresh worker is a new Python process, and not a fork of the caller. Tasks share work if
one fit, or one fold's prepared data, serves several candidates. A sweep is a run of `throughput
sweep`.
"""

import math
from typing import Literal, NamedTuple

from msgspec.structs import replace

from throughput.errors import InputError
from throughput.records.layout import Layout
from throughput.records.machine import Machine
from throughput.search.engine.backends.memory import guessed_worker_bytes
from throughput.search.engine.card import KEPT_MEMORY_SHARE, GpuUse

# About how long it takes to start workers: forked ones, fresh processes, or those that an earlier
# call left waiting. A fork's figure includes the caller's fault on each page that it then writes.
FORKED_START_SECONDS = 0.3
FRESH_START_SECONDS = 3.0
WARM_START_SECONDS = 0.03
# With no more data than this, any fit is likely to take less time than starting fresh workers.
SMALL_DATA_BYTES = 2_000_000
# With no more than this, a simple model's fit is likely to take less time than forking workers.
TINY_DATA_BYTES = 250_000
# The most extra threads that a fit is offered near the end of a search, when workers fall idle.
_MAX_SPARE_THREADS = 3
# On an H100, more models at once than this gain nothing.
MAX_STREAMS = 8


class Devices(NamedTuple):
    """The devices that some models name, and how those models can use a GPU.

    `named` holds "cpu", "gpu" or both. With `has_own_card`, the models name a certain card or their
    data is on one. With `can_use_streams`, several can train on one card from one process's
    threads. `may_draw` says whether they may draw from NumPy's global generator.
    """

    named: frozenset[str] = frozenset()
    has_own_card: bool = False
    can_use_streams: bool = False
    may_draw: bool = False


class Needs(NamedTuple):
    """All that the choice of a backend depends on, apart from the machine."""

    tasks: int = 0
    data_bytes: int = 0

    # What the user asked for. `max_cpus` is their `n_jobs`, unless that means all.
    layout: Layout | None = None
    has_scheduler: bool = False
    max_cpus: int | None = None
    # The jobs of a `joblib.parallel_config` that the call is inside, or 0 if there is none.
    joblib_jobs: int = 0
    # Whether the call is inside another's worker, or has callbacks that keep a state.
    stays_in_caller: bool = False
    # The CPUs that it must keep to, if it is in another's worker or beside other threads' calls.
    own_cpus: int | None = None

    # The code: whether it is all of known libraries, whether a worker that has run it can be
    # kept for later work, and where it trains.
    is_library_code: bool = False
    is_stateless: bool = False
    devices: Devices = Devices()
    # Why the code can run only in the calling process.
    caller_only_reason: str | None = None
    # Why the calling process can't safely be forked.
    fork_hazard: str | None = None
    # Why the code can't be sent to a fresh process, so that only a forked worker can run it.
    fork_only_reason: str | None = None

    # The work: whether it is just scikit-learn's own fits, and whether its tasks share any work.
    is_plain: bool = False
    shares_work: bool = False
    # Whether its models are as quick as a linear one, a single tree or a query for neighbours.
    has_simple_models: bool = False
    # What the same work took the last time, over all of its tasks.
    last_seconds: float | None = None
    # Whether its models are the same on any number of threads, and are trained sooner on more.
    scales_with_threads: bool = False
    # Whether its tasks hardly need the GIL, and may run side by side in one process.
    runs_on_threads: bool = False
    # Whether a crash must spare the caller, or a fit may have to be stopped.
    needs_workers: bool = False
    # Whether workers must have CPUs of their own, as when the code picks its threads by those.
    pins_workers: bool = False
    # Whether it is a sweep, which never trains in the caller, and one that must have Dask.
    is_sweep: bool = False
    needs_dask: bool = False
    # Whether workers that an earlier call left waiting could run it.
    has_warm_workers: bool = False

    @property
    def on_gpu(self) -> bool:
        """Whether any of the models names a GPU as its device."""
        return "gpu" in self.devices.named

    @property
    def is_thread_safe(self) -> bool:
        """Whether the models are known to be unaffected by others that train on other threads."""
        return self.is_library_code and not self.devices.may_draw


class Choice(NamedTuple):
    """A backend and its layout. With no layout, the caller leaves each model its own threads.

    `is_guess` says that the layout was not the user's. With `seconds_in_caller`, the work begins in
    the calling process, and moves to the backend only if it will take longer than that. With
    `sees_callers_gpus`, workers that train on CPUs can still see the GPUs. `reason` says why the
    work is not on workers, and `warns` whether the user should hear that. `spare_threads` may be
    added to a fit when other workers are idle. With `keeps_forks`, forked workers wait a moment for
    the next call, which sends them its data.
    """

    backend: Literal["caller", "threads", "forked", "fresh", "dask", "cluster", "joblib"]
    layout: Layout | None = None
    is_guess: bool = False
    seconds_in_caller: float = 0
    sees_callers_gpus: bool = False
    reason: str = ""
    warns: bool = False
    spare_threads: int = 0
    keeps_forks: bool = False


def choose_backend(needs: Needs, machine: Machine) -> Choice:
    """Decide where some work runs, and on what layout. The first rule that fits applies."""
    if needs.is_sweep:
        return _for_sweep(needs, machine)
    if needs.has_scheduler:
        return _on_cluster(needs)
    if needs.caller_only_reason:
        return _in_caller(needs, needs.caller_only_reason)
    if needs.layout:
        return _on_processes(needs, needs.layout, is_guess=False)
    if needs.own_cpus and not needs.on_gpu:
        return _in_one_process(needs._replace(max_cpus=needs.own_cpus), machine)
    if needs.joblib_jobs > 1 and needs.is_plain:
        layout = Layout(needs.joblib_jobs, pin=False)
        return Choice("joblib", layout, reason="they ran on the backend that joblib was given")
    if needs.max_cpus == 1 or needs.joblib_jobs or needs.stays_in_caller:
        return _in_caller(needs)
    if needs.on_gpu:
        return _on_gpus(needs, machine)
    return _on_cpus(needs, machine)


def _on_cpus(needs: Needs, machine: Machine) -> Choice:
    """Choose a backend and a layout for work on this machine's CPUs, where the user gave none."""
    if needs.runs_on_threads or (needs.scales_with_threads and needs.fork_hazard):
        return _in_one_process(needs, machine)

    layout = guess_layout(machine, needs)
    if layout.workers == 1 and not needs.needs_workers:
        return Choice("caller", layout, is_guess=True)

    choice = _on_processes(needs, layout, is_guess=True)
    if needs.max_cpus is None and choice.layout:
        spare_threads = min(layout.workers - 1, _MAX_SPARE_THREADS)
        choice = choice._replace(spare_threads=spare_threads)
    return choice


def guess_layout(machine: Machine, needs: Needs) -> Layout:
    """Return a layout with a worker for each CPU, or fewer if tasks or memory are short.

    The cores that are left over become threads. Workers are pinned to their CPUs only where they
    must be, since other searches may run beside this one.
    """
    if needs.max_cpus:
        machine = replace(machine, quota_cpus=min(needs.max_cpus, machine.usable_cpus))

    workers_in_memory = machine.available_bytes // guessed_worker_bytes(needs.data_bytes)
    workers = max(1, min(machine.whole_cpus, needs.tasks, workers_in_memory))
    # Threads on sibling CPUs gain little, and lose much when they spin.
    threads = max(1, int(machine.usable_cores) // workers)
    return Layout(workers, threads, pin=needs.pins_workers or needs.is_sweep)


def guess_gpu_layout(machine: Machine, needs: Needs) -> Layout:
    """Return a layout with one process for each GPU card, and as many streams as fit on it.

    Several processes on one card would only take turns. Each stream needs a CPU, and room on the
    card and the host for a fold of its own.
    """
    cpus = _allowed_cores(needs, machine)
    cards = max(1, min(len(machine.gpus.cards), cpus, needs.tasks))
    if needs.devices.has_own_card or needs.fork_only_reason:
        cards = 1

    streams = 1
    # Shared work need not be safe on threads, since its streams can take turns in Python.
    if needs.devices.can_use_streams and (needs.is_thread_safe or needs.shares_work):
        # The rest of the card's memory holds prepared data for later models.
        training_bytes = (1 - KEPT_MEMORY_SHARE) * _free_gpu_bytes(machine)
        folds_in_card_memory = training_bytes / max(1, needs.data_bytes)
        folds_in_host_memory = machine.available_bytes / guessed_worker_bytes(needs.data_bytes)
        models_per_card = min(cpus, needs.tasks, folds_in_host_memory) / cards
        streams = max(1, int(min(MAX_STREAMS, models_per_card, folds_in_card_memory)))

    threads = cpus // (cards * streams)
    return Layout(workers=cards, threads=threads, gpus=cards, pin=False, streams=streams)


def gpu_use(needs: Needs, machine: Machine, layout: Layout) -> GpuUse:
    """Say how each process of a layout is to use its GPU card on this machine.

    Streams whose code may not be safe on threads take turns, and overlap only in the library's work
    on the card. Models are moved to the GPU only if the user's layout or a sweep puts them there.
    Otherwise each has named its own device.
    """
    if needs.layout:
        cpus = layout.cpus_per_worker
    else:
        cpus = _allowed_cores(needs, machine) // layout.workers
    return GpuUse(
        streams=layout.streams,
        cpus=max(1, cpus),
        free_bytes=_free_gpu_bytes(machine) / layout.procs_per_gpu,
        takes_turns=layout.streams > 1 and needs.shares_work and not needs.is_thread_safe,
        moves_models=bool(needs.layout) or needs.is_sweep,
    )


def _allowed_cores(needs: Needs, machine: Machine) -> int:
    """Return the number of the machine's cores, or the user's `n_jobs` if that is fewer."""
    return min(needs.max_cpus or machine.whole_cores, machine.whole_cores)


def _free_gpu_bytes(machine: Machine) -> float:
    """Return the free memory of the GPU card that has least.

    If no card's memory can be read, return infinity: running out will then show the limit.
    """
    free_bytes = (card.free_bytes for card in machine.gpus.cards if card.free_bytes is not None)
    return min(free_bytes, default=math.inf)


def _on_cluster(needs: Needs) -> Choice:
    """Choose the user's Dask cluster, or raise if the work can't be sent there."""
    obstacle = needs.caller_only_reason or needs.fork_only_reason
    if obstacle:
        raise InputError(f"scheduler: the work can't be sent to workers, because {obstacle}")
    return Choice("cluster", needs.layout)


def _for_sweep(needs: Needs, machine: Machine) -> Choice:
    """Choose workers for a sweep: the user's cluster, else forked workers, else a local Dask."""
    if needs.has_scheduler:
        return Choice("cluster", needs.layout)

    guess = guess_gpu_layout if needs.on_gpu else guess_layout
    layout = needs.layout or guess(machine, needs)
    is_guess = not needs.layout
    if _can_fork(needs, layout) and not needs.caller_only_reason and not needs.needs_dask:
        return Choice("forked", layout, is_guess)
    return Choice("dask", layout, is_guess)


def _in_caller(needs: Needs, obstacle: str = "") -> Choice:
    """Choose the calling process. `obstacle` says why workers can't be used, if that is the cause.

    Fits with no work to share go back to joblib, to be made just as scikit-learn would make them.
    """
    if obstacle and needs.layout and needs.layout.gpus:
        raise InputError(f"layout: the work can't be sent to workers, because {obstacle}")

    expects_no_workers = needs.max_cpus == 1 or needs.stays_in_caller
    was_meant_for_workers = needs.layout or not expects_no_workers
    warns = bool(obstacle and was_meant_for_workers)

    shares_nothing_on_gpu = needs.on_gpu and not needs.devices.can_use_streams
    if needs.is_plain and (shares_nothing_on_gpu or not needs.shares_work):
        reason = obstacle
        if not reason and shares_nothing_on_gpu:
            reason = "this library shares no work on a GPU"
        return Choice("joblib", Layout(pin=False), reason=reason, warns=warns)
    return Choice("caller", reason=obstacle, warns=warns)


def _in_one_process(needs: Needs, machine: Machine) -> Choice:
    """Choose the caller's threads if the tasks can run on those, or else one model at a time.

    A model that trains alone gets all of the CPUs.
    """
    if not needs.runs_on_threads:
        layout = guess_layout(machine, needs._replace(tasks=1))
        return Choice("caller", layout, is_guess=True)

    layout = guess_layout(machine, needs)
    if not needs.scales_with_threads:
        layout = replace(layout, threads=1)
    return Choice("threads" if layout.workers > 1 else "caller", layout, is_guess=True)


def _on_gpus(needs: Needs, machine: Machine) -> Choice:
    """Choose a backend and a layout for work on this machine's GPUs, where the user gave none.

    One card is fed from the caller's threads, since a worker would take seconds to start. Several
    cards get a fresh process each.
    """
    layout = guess_gpu_layout(machine, needs)
    if not machine.gpus.cards or layout.models_at_once == 1:
        return _in_caller(needs)
    return Choice("threads" if layout.workers == 1 else "fresh", layout, is_guess=True)


def _on_processes(needs: Needs, layout: Layout, is_guess: bool) -> Choice:
    """Choose worker processes for a layout: forked ones where that is safe, or else fresh ones.

    `is_guess` says that the layout is not the user's. Work that looks quicker than starting the
    workers may then begin in the caller.
    """
    # A process that sees a card may take seconds to open it, even if it trains on CPUs.
    sees_gpus = is_guess and not needs.is_library_code
    may_begin_in_caller = is_guess and not needs.needs_workers

    if _can_fork(needs, layout):
        # Work that has come before is likely to come again, and small data is cheap to send.
        is_repeated = needs.last_seconds is not None and needs.is_stateless
        keeps_forks = is_guess and is_repeated and needs.data_bytes <= SMALL_DATA_BYTES
        begins_in_caller = may_begin_in_caller and _is_quicker_than_forking(needs, keeps_forks)
        return Choice(
            "forked",
            layout,
            is_guess,
            seconds_in_caller=FORKED_START_SECONDS if begins_in_caller else 0,
            sees_callers_gpus=sees_gpus,
            keeps_forks=keeps_forks,
        )

    if needs.fork_only_reason:
        why_not_forked = needs.fork_hazard or f"{layout} needs fresh workers"
        return _in_caller(needs, f"{needs.fork_only_reason}, and {why_not_forked}")

    begins_in_caller = may_begin_in_caller and _is_quicker_than_fresh_workers(needs)
    return Choice(
        "fresh",
        layout,
        is_guess,
        seconds_in_caller=FRESH_START_SECONDS if begins_in_caller else 0,
        sees_callers_gpus=sees_gpus,
    )


def _is_quicker_than_forking(needs: Needs, keeps_forks: bool) -> bool:
    """Whether the work is likely to take less time than forked workers take to start.

    With `keeps_forks`, the workers wait from one call to the next, and so start sooner.
    """
    if needs.last_seconds is None:
        return needs.has_simple_models and 0 < needs.data_bytes <= TINY_DATA_BYTES
    start_seconds = WARM_START_SECONDS if keeps_forks else FORKED_START_SECONDS
    return needs.last_seconds < start_seconds


def _is_quicker_than_fresh_workers(needs: Needs) -> bool:
    """Whether the work is likely to take less time than fresh worker processes take to start."""
    if needs.has_warm_workers:  # Those have started already.
        return False
    if needs.last_seconds is None:
        return 0 < needs.data_bytes <= SMALL_DATA_BYTES
    return needs.last_seconds < FRESH_START_SECONDS


def _can_fork(needs: Needs, layout: Layout) -> bool:
    """Whether this layout's workers can be forked from the calling process.

    Libraries read a layout's environment variables only as they load, which is before the fork, and
    CUDA does not survive a fork.
    """
    return not needs.fork_hazard and not layout.env and not layout.gpus
