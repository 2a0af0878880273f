"""`choose_backend`: where some work is to run, as a pure function of the work and the machine."""

import math
from typing import Literal, NamedTuple

from msgspec.structs import replace

from throughput.errors import InputError
from throughput.records.layout import Layout
from throughput.records.machine import Machine
from throughput.search.engine.backends.memory import guessed_worker_bytes
from throughput.search.engine.card import KEPT_MEMORY_SHARE, GpuUse

# About what workers cost the caller. After a fork, it takes a fault on each page that it writes to.
FORKED_START_SECONDS = 0.3
FRESH_START_SECONDS = 3.0
WARM_START_SECONDS = 0.03
# With no more data than this, a fit is likely to take less than that: any fit, or a simple model's.
SMALL_DATA_BYTES = 2_000_000
TINY_DATA_BYTES = 250_000
_MAX_SPARE_THREADS = 3
# On an H100, more models at once than this gain nothing.
MAX_STREAMS = 8


class Devices(NamedTuple):
    """The devices that the models name, each "cpu" or "gpu", and how they can use a GPU.

    With `has_own_card`, they name a certain card or their data is on one. `may_draw` says whether
    they may draw from NumPy's global generator.
    """

    named: frozenset[str] = frozenset()
    has_own_card: bool = False
    can_use_streams: bool = False
    may_draw: bool = False


class Needs(NamedTuple):
    """All that the choice depends on, apart from the machine."""

    tasks: int = 0
    data_bytes: int = 0

    # What the user asked for. `max_cpus` is their `n_jobs`, unless that means all.
    layout: Layout | None = None
    has_scheduler: bool = False
    max_cpus: int | None = None
    # The jobs of a `joblib.parallel_config` that the call is inside, or 0 if there is none.
    joblib_jobs: int = 0
    # Whether the call is inside another's worker, or has callbacks that keep a state.
    is_bound_here: bool = False
    # The CPUs that it must keep to, if it is in another's worker or beside other threads' calls.
    own_cpus: int | None = None

    # The code: whether it is all of known libraries, whether a worker that has run it can be
    # kept for later work, and where it trains.
    is_library_code: bool = False
    is_stateless: bool = False
    devices: Devices = Devices()
    # Why it can run only in the caller, why it can't be forked, and why it can't be sent to a
    # fresh process.
    caller_only: str | None = None
    fork_hazard: str | None = None
    fork_only: str | None = None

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
    has_warm_workers: bool = False

    @property
    def on_gpu(self) -> bool:
        return "gpu" in self.devices.named

    @property
    def is_thread_safe(self) -> bool:
        return self.is_library_code and not self.devices.may_draw


class Choice(NamedTuple):
    """A backend and its layout. With no layout, the caller leaves each model its own threads.

    `reason` says why the work is not on workers, and `warns` whether the user should hear that.
    With `seconds_in_caller`, it begins in the caller, and moves only if it will take longer. With
    `keeps_forks`, forked workers wait a moment for the next call, which sends them its data.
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
    """The first rule that fits applies."""
    if needs.is_sweep:
        return _for_sweep(needs, machine)
    if needs.has_scheduler:
        return _on_cluster(needs)
    if needs.caller_only:
        return _in_caller(needs, needs.caller_only)
    if needs.layout:
        return _on_processes(needs, needs.layout, is_guess=False)
    if needs.own_cpus and not needs.on_gpu:
        return _in_one_process(needs._replace(max_cpus=needs.own_cpus), machine)
    if needs.joblib_jobs > 1 and needs.is_plain:
        layout = Layout(needs.joblib_jobs, pin=False)
        return Choice("joblib", layout, reason="they ran on the backend that joblib was given")
    if needs.max_cpus == 1 or needs.joblib_jobs or needs.is_bound_here:
        return _in_caller(needs)
    if needs.on_gpu:
        return _on_gpus(needs, machine)
    return _on_cpus(needs, machine)


def _on_cpus(needs: Needs, machine: Machine) -> Choice:
    if needs.runs_on_threads or (needs.scales_with_threads and needs.fork_hazard):
        return _in_one_process(needs, machine)
    layout = guess_layout(machine, needs)
    if layout.workers == 1 and not needs.needs_workers:
        return Choice("caller", layout, is_guess=True)
    choice = _on_processes(needs, layout, is_guess=True)
    if needs.max_cpus is None and choice.layout:
        choice = choice._replace(spare_threads=min(layout.workers - 1, _MAX_SPARE_THREADS))
    return choice


def guess_layout(machine: Machine, needs: Needs) -> Layout:
    """Take a worker for each CPU. With few tasks or little memory, the spare CPUs are threads.

    Workers are pinned only where they must be, since other searches may run beside this one.
    """
    if needs.max_cpus:
        machine = replace(machine, quota_cpus=min(needs.max_cpus, machine.usable_cpus))
    with_room = machine.available_bytes // guessed_worker_bytes(needs.data_bytes)
    workers = max(1, min(machine.whole_cpus, needs.tasks, with_room))
    # Threads on sibling CPUs gain little, and lose much when they spin.
    threads = max(1, int(machine.usable_cores) // workers)
    return Layout(workers, threads, pin=needs.pins_workers or needs.is_sweep)


def guess_gpu_layout(machine: Machine, needs: Needs) -> Layout:
    """Give each card one process, since several would take turns on it, and fill it with streams.

    Each stream needs a CPU, and room on the card and the host for a fold of its own.
    """
    cpus = min(needs.max_cpus or machine.whole_cores, machine.whole_cores)
    cards = max(1, min(len(machine.gpus.cards), cpus, needs.tasks))
    if needs.devices.has_own_card or needs.fork_only:
        cards = 1
    streams = 1
    if needs.devices.can_use_streams and (needs.is_thread_safe or needs.shares_work):
        for_training = (1 - KEPT_MEMORY_SHARE) * _free_gpu_bytes(machine)
        on_card = for_training / max(1, needs.data_bytes)
        on_host = machine.available_bytes / guessed_worker_bytes(needs.data_bytes)
        each = min(cpus, needs.tasks, on_host) / cards
        streams = max(1, int(min(MAX_STREAMS, each, on_card)))
    return Layout(cards, cpus // (cards * streams), cards, pin=False, streams=streams)


def gpu_use(needs: Needs, machine: Machine, layout: Layout) -> GpuUse:
    """Say how each process of a layout is to use its card on this machine."""
    cpus = layout.cpus_per_worker
    if not needs.layout:
        cpus = min(needs.max_cpus or machine.whole_cores, machine.whole_cores) // layout.workers
    return GpuUse(
        layout.streams,
        max(1, cpus),
        _free_gpu_bytes(machine) / layout.procs_per_gpu,
        takes_turns=layout.streams > 1 and needs.shares_work and not needs.is_thread_safe,
        moves_models=bool(needs.layout) or needs.is_sweep,
    )


def _free_gpu_bytes(machine: Machine) -> float:
    """Return the least that any card has. Where that can't be read, running out must tell."""
    known = (card.free_bytes for card in machine.gpus.cards if card.free_bytes is not None)
    return min(known, default=math.inf)


def _on_cluster(needs: Needs) -> Choice:
    if obstacle := needs.caller_only or needs.fork_only:
        raise InputError(f"scheduler: the work can't be sent to workers, because {obstacle}")
    return Choice("cluster", needs.layout)


def _for_sweep(needs: Needs, machine: Machine) -> Choice:
    if needs.has_scheduler:
        return Choice("cluster", needs.layout)
    guess = guess_gpu_layout if needs.on_gpu else guess_layout
    layout = needs.layout or guess(machine, needs)
    can_fork = _can_fork(needs, layout) and not needs.caller_only
    backend: Literal["forked", "dask"] = "forked" if can_fork and not needs.needs_dask else "dask"
    return Choice(backend, layout, is_guess=not needs.layout)


def _in_caller(needs: Needs, obstacle: str = "") -> Choice:
    """With nothing to share, the fits are made just as scikit-learn would make them."""
    if obstacle and needs.layout and needs.layout.gpus:
        raise InputError(f"layout: the work can't be sent to workers, because {obstacle}")
    was_meant_for_workers = needs.layout or not (needs.max_cpus == 1 or needs.is_bound_here)
    warns = bool(obstacle and was_meant_for_workers)
    has_other_gpu_model = needs.on_gpu and not needs.devices.can_use_streams
    if needs.is_plain and (has_other_gpu_model or not needs.shares_work):
        reason = "this library shares no work on a GPU" if has_other_gpu_model else ""
        return Choice("joblib", Layout(pin=False), reason=obstacle or reason, warns=warns)
    return Choice("caller", reason=obstacle, warns=warns)


def _in_one_process(needs: Needs, machine: Machine) -> Choice:
    """Train on the caller's threads, or else one model at a time with all of the CPUs."""
    if not needs.runs_on_threads:
        return Choice("caller", guess_layout(machine, needs._replace(tasks=1)), is_guess=True)
    layout = guess_layout(machine, needs)
    if not needs.scales_with_threads:
        layout = replace(layout, threads=1)
    return Choice("threads" if layout.workers > 1 else "caller", layout, is_guess=True)


def _on_gpus(needs: Needs, machine: Machine) -> Choice:
    """One card needs no worker, which would take seconds to start."""
    layout = guess_gpu_layout(machine, needs)
    if not machine.gpus.cards or layout.models_at_once == 1:
        return _in_caller(needs)
    return Choice("threads" if layout.workers == 1 else "fresh", layout, is_guess=True)


def _on_processes(needs: Needs, layout: Layout, is_guess: bool) -> Choice:
    # A process that sees a card may take seconds to open it, even if it trains on CPUs.
    sees_gpus = is_guess and not needs.is_library_code
    may_begin_here = is_guess and not needs.needs_workers
    if _can_fork(needs, layout):
        is_repeated = needs.last_seconds is not None and needs.is_stateless
        stays_warm = is_guess and is_repeated and needs.data_bytes <= SMALL_DATA_BYTES
        is_tiny = needs.has_simple_models and 0 < needs.data_bytes <= TINY_DATA_BYTES
        if needs.last_seconds is not None:
            least_seconds = WARM_START_SECONDS if stays_warm else FORKED_START_SECONDS
            is_tiny = needs.last_seconds < least_seconds
        seconds = FORKED_START_SECONDS if may_begin_here and is_tiny else 0
        return Choice("forked", layout, is_guess, seconds, sees_gpus, keeps_forks=stays_warm)
    if needs.fork_only:
        why = needs.fork_hazard or f"{layout} needs fresh workers"
        return _in_caller(needs, f"{needs.fork_only}, and {why}")
    is_small = 0 < needs.data_bytes <= SMALL_DATA_BYTES
    if needs.last_seconds is not None:
        is_small = needs.last_seconds < FRESH_START_SECONDS
    begins_here = may_begin_here and is_small and not needs.has_warm_workers
    seconds = FRESH_START_SECONDS if begins_here else 0
    return Choice("fresh", layout, is_guess, seconds, sees_gpus)


def _can_fork(needs: Needs, layout: Layout) -> bool:
    """Libraries read a layout's variables only as they load, and CUDA does not survive a fork."""
    return not needs.fork_hazard and not layout.env and not layout.gpus
