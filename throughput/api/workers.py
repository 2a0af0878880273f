"""`throughput.cluster`, and the choice of a layout that it shares with the searches.

A layout is how a machine is divided among models: "8x2" is 8 workers with 2 threads each. With
streams, a GPU worker trains several models at once, each on a thread. The supervisor is a child
process that runs the Dask scheduler and the workers.
"""

import math
from collections.abc import Iterator
from contextlib import ExitStack, closing, contextmanager
from typing import TYPE_CHECKING, Any

from throughput.errors import InputError, located
from throughput.machine.environment import restoring_environment
from throughput.machine.resources import this_machine
from throughput.placement import require_room
from throughput.records.layout import Layout
from throughput.records.machine import GpuSet, Machine
from throughput.system import SYSTEM
from throughput.units import plural

if TYPE_CHECKING:
    from distributed import Client

    from throughput.api.run import Run


@contextmanager
def cluster(layout: Layout | str, *, dashboard: str | None = "off") -> Iterator["Client"]:
    """Start Dask workers that are placed as in a measurement, for as long as a `with` block lasts.

    Each worker runs one task at a time, or one on each of its streams, with the layout's CPUs,
    thread variables and GPU. One that dies is replaced.

    Parameters
    ----------
    layout : Layout or str
        The workers, their threads and their GPUs, as in "8x2".
    dashboard : str or None, default "off"
        "HOST:PORT", "off", or None for port 8787 or a free one. Its link, with the token that it
        needs, is the client's `dashboard_link`.

    Yields
    ------
    distributed.Client
        Inside the block it is Dask's default client, so joblib's "dask" backend finds it.

    Examples
    --------
    >>> import os, throughput
    >>> with throughput.cluster("1x2") as client:
    ...     client.submit(os.getenv, "OMP_NUM_THREADS").result()
    '2'
    """
    import dask

    from throughput.local import dashboard as dashboards
    from throughput.local.preload import Preload
    from throughput.local.supervisor import PoolPlan, Supervisor

    machine = this_machine()
    chosen = usable_layout(layout, machine)
    with ExitStack() as stack:
        listener = stack.enter_context(dashboards.listening(dashboard))
        with restoring_environment():  # Libraries may add to `os.environ` as they load.
            plan = PoolPlan(Preload(), chosen, for_user_tasks=True)
            supervisor = stack.enter_context(closing(Supervisor(machine, listener, plan)))
            client = supervisor.start_pool(chosen)
        if listener:
            # The link opens a run's progress page. There is no run, so it leads on to Dask's own.
            listener.publish('<meta http-equiv="refresh" content="0; url=/status">')
            stack.enter_context(dask.config.set({"distributed.dashboard.link": listener.link}))
        yield client


def usable_layout(layout: Layout | str, machine: Machine | None) -> Layout:
    """Parse a layout, and check that `machine` has room for it. For a cluster, pass None."""
    from throughput.experiment.read import parse_layout  # A search with no layout needs none of it.

    with located("layout"):
        chosen = parse_layout(str(layout))
        if machine:
            require_room(machine, chosen)
    return chosen


def machine_and_layout(
    layout: Layout | str | None, scheduler: Any
) -> tuple[Machine, Layout | None]:
    """Return this machine, and a search's `layout` once it has been checked.

    With no layout, the machine's GPUs are not read. With a `scheduler`, the layout need not fit
    here.
    """
    if layout is None:  # Asking the driver for its cards would slow a small fit.
        return SYSTEM.read_machine(GpuSet()), None
    machine = this_machine()
    return machine, usable_layout(layout, machine if scheduler is None else None)


def best_for_here(run: "Run", machine: Machine) -> Layout:
    """Return a run's best layout, for use on this machine.

    It is refused if it was measured on a larger machine, and needs more CPUs than this one has.
    """
    best = run.best
    cpus = len(machine.cpus)
    measured_cpus = run._figures.cpus or math.inf
    if best.cpus > cpus and measured_cpus > cpus:
        raise InputError(
            f"{best} was best on a larger machine than this one, which has {plural(cpus, 'CPU')}; "
            "tune here, or insist with --layout"
        )
    return best
