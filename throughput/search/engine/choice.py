"""`choose_backend`: where some work is to run, as a pure function of the work and the machine."""

from typing import Literal, NamedTuple

from msgspec.structs import replace

from throughput.errors import InputError
from throughput.records.layout import Layout
from throughput.records.machine import Machine
from throughput.search.engine.backends.memory import guessed_worker_bytes

# About what workers cost the caller. After a fork, it takes a fault on each page that it writes to.
FORKED_START_SECONDS = 0.3
FRESH_START_SECONDS = 3.0
# With no more data than this, a fit is likely to take less than that: any fit, or a simple model's.
SMALL_DATA_BYTES = 2_000_000
TINY_DATA_BYTES = 250_000
_MAX_SPARE_THREADS = 3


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

    # The code: whether it is all of known libraries, uses a GPU, and can use only a certain card.
    is_library_code: bool = False
    on_gpu: bool = False
    has_own_card: bool = False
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
    # Whether a crash must spare the caller, or a fit may have to be stopped.
    needs_workers: bool = False
    # Whether workers must have CPUs of their own, as when the code picks its threads by those.
    pins_workers: bool = False
    # Whether it is a sweep, which never trains in the caller, and one that must have Dask.
    is_sweep: bool = False
    needs_dask: bool = False
    has_warm_workers: bool = False


class Choice(NamedTuple):
    """A backend and its layout. With no layout, the caller leaves each model its own threads.

    `reason` says why the work is not on workers, and `warns` whether the user should hear that.
    With `seconds_in_caller`, it begins in the caller, and moves only if it will take longer.
    """

    backend: Literal["caller", "forked", "fresh", "dask", "cluster", "joblib"]
    layout: Layout | None = None
    is_guess: bool = False
    seconds_in_caller: float = 0
    sees_callers_gpus: bool = False
    reason: str = ""
    warns: bool = False
    spare_threads: int = 0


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
    if needs.joblib_jobs > 1 and needs.is_plain:
        layout = Layout(needs.joblib_jobs, pin=False)
        return Choice("joblib", layout, reason="they ran on the backend that joblib was given")
    if needs.max_cpus == 1 or needs.joblib_jobs or needs.is_bound_here:
        return _in_caller(needs)
    if needs.on_gpu:
        return _on_gpus(needs, machine)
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


def _on_cluster(needs: Needs) -> Choice:
    if obstacle := needs.caller_only or needs.fork_only:
        raise InputError(f"scheduler: the work can't be sent to workers, because {obstacle}")
    return Choice("cluster", needs.layout)


def _for_sweep(needs: Needs, machine: Machine) -> Choice:
    if needs.has_scheduler:
        return Choice("cluster", needs.layout)
    layout = needs.layout or guess_layout(machine, needs)
    can_fork = _can_fork(needs, layout) and not needs.caller_only
    backend: Literal["forked", "dask"] = "forked" if can_fork and not needs.needs_dask else "dask"
    return Choice(backend, layout, is_guess=not needs.layout)


def _in_caller(needs: Needs, obstacle: str = "") -> Choice:
    """With nothing to share, the fits are made just as scikit-learn would make them."""
    if obstacle and needs.layout and needs.layout.gpus:
        raise InputError(f"layout: the work can't be sent to workers, because {obstacle}")
    was_meant_for_workers = needs.layout or not (needs.max_cpus == 1 or needs.is_bound_here)
    warns = bool(obstacle and was_meant_for_workers)
    if needs.is_plain and (needs.on_gpu or not needs.shares_work):
        reason = "the estimator has a GPU, and the search has no layout" if needs.on_gpu else ""
        return Choice("joblib", Layout(pin=False), reason=obstacle or reason, warns=warns)
    return Choice("caller", reason=obstacle, warns=warns)


def _on_gpus(needs: Needs, machine: Machine) -> Choice:
    """Give each card a worker. Processes that shared a card would each take of its memory."""
    cpus = needs.max_cpus or machine.whole_cores
    cards = min(len(machine.gpus.cards), cpus, needs.tasks)
    if cards < 2 or needs.has_own_card:
        return _in_caller(needs)
    return _on_processes(needs, Layout(cards, cpus // cards, cards, pin=False), is_guess=False)


def _on_processes(needs: Needs, layout: Layout, is_guess: bool) -> Choice:
    # A process that sees a card may take seconds to open it, even if it trains on CPUs.
    sees_gpus = is_guess and not needs.is_library_code
    may_begin_here = is_guess and needs.data_bytes and not needs.needs_workers
    if _can_fork(needs, layout):
        is_tiny = needs.has_simple_models and needs.data_bytes <= TINY_DATA_BYTES
        seconds = FORKED_START_SECONDS if may_begin_here and is_tiny else 0
        return Choice("forked", layout, is_guess, seconds, sees_gpus)
    if needs.fork_only:
        why = needs.fork_hazard or f"{layout} needs fresh workers"
        return _in_caller(needs, f"{needs.fork_only}, and {why}")
    is_small = needs.data_bytes <= SMALL_DATA_BYTES and not needs.has_warm_workers
    seconds = FRESH_START_SECONDS if may_begin_here and is_small else 0
    return Choice("fresh", layout, is_guess, seconds, sees_gpus)


def _can_fork(needs: Needs, layout: Layout) -> bool:
    """Libraries read a layout's variables only as they load, and CUDA does not survive a fork."""
    return not needs.fork_hazard and not layout.env and not layout.gpus
