"""The names of Dask that this package uses and Dask's documentation does not promise.

Each has a test, which CI runs on Dask's oldest and newest versions.
"""

from collections.abc import Collection
from typing import Any

_GIVEN_UP = ("released", "cancelled", "forgotten", "error")
_HEARTBEAT_MILLISECONDS = 5000


def has_joined(scheduler: Any, name: str) -> bool:
    """Whether the worker with this name has registered with a scheduler."""
    return name in scheduler.aliases


def count_running(scheduler: Any) -> int:
    """Count a scheduler's workers that are ready for tasks."""
    return len(scheduler.running)


def set_task_seconds(prefix: str, seconds: float, dask_scheduler: Any) -> None:
    """Tell a scheduler how long the tasks of one name take, which it would learn by running one.

    An adaptive cluster is sized by that time, and placeholder tasks never run. Dask passes
    `dask_scheduler`.
    """
    task_prefix = dask_scheduler.task_prefixes.get(prefix)
    if task_prefix:
        task_prefix.duration_average = seconds


def forget_services(scheduler: Any, address: str) -> None:
    """Keep a scheduler's pages from linking to a worker's own pages, which are turned off."""
    scheduler.workers[address].services.clear()


def http_server(server: Any) -> Any:
    """Return the Tornado server that a scheduler or a worker opens, even with no dashboard."""
    return server.http_server


def http_pages(scheduler: Any) -> Any:
    """Return the Tornado application that has a scheduler's routes."""
    return scheduler.http_application


def add_charts(scheduler: Any) -> None:
    """Add Dask's Bokeh pages to a scheduler that started without them."""
    from distributed.dashboard.scheduler import connect

    connect(http_pages(scheduler), http_server(scheduler), scheduler)


def slow_heartbeat(worker: Any) -> None:
    """Make a worker send a heartbeat only every five seconds.

    The scheduler asks for two a second, which cost a small machine 1% of its time.
    """
    from tornado.ioloop import PeriodicCallback

    worker.periodic_callbacks["heartbeat"].stop()
    PeriodicCallback(worker.heartbeat, _HEARTBEAT_MILLISECONDS).start()


def load_certificates() -> None:
    """Have Tornado read the system's certificates now, and not at the first TLS connection.

    A process calls this before it forks workers, so that each of them need not spend 30 ms on it.
    """
    from tornado import netutil

    # Before version 6.6, Tornado does so as it is imported.
    load = getattr(netutil, "_client_ssl_defaults", None)
    if callable(load):
        load()


def extensions(worker: Any) -> dict[str, Any]:
    """Return where a worker keeps objects from one task to the next."""
    by_name: dict[str, Any] = worker.extensions
    return by_name


def thread_count(worker: Any) -> int:
    return int(worker.state.nthreads)


def memory_limit_bytes(worker: Any) -> int | None:
    """Return the limit that Dask sets on a worker's memory, or None if it sets none."""
    limit: int | None = worker.memory_manager.memory_limit
    return limit


def holds_key(worker: Any, key: str) -> bool:
    """Whether a worker has a key or is computing it, and is not closing."""
    task = worker.state.tasks.get(key)
    is_closing = worker.status.name in ("closing", "closed")
    return task is not None and task.state not in _GIVEN_UP and not is_closing


async def fetch(worker: Any, sender: str, key: str) -> Collection[object] | None:
    """Have a worker fetch a key as Dask would. Return the keys that came, or None if it is busy.

    `sender` is the address of the worker that has the key, and the one that may be busy. The data
    is dropped, since only its transfer is being timed.
    """
    from distributed.worker import get_data_from_worker

    answer = await get_data_from_worker(worker.rpc, [key], sender, who=worker.address)
    return answer["data"].keys() if answer["status"] == "OK" else None


async def unpaused_workers(client: Any) -> set[str]:
    """Return the addresses of the workers that are running, and not paused or closing."""
    return set(await client.scheduler.ncores_running())


async def server_type(address: str, security: Any, timeout_seconds: float) -> str:
    """Ask what listens at an address, such as "Scheduler", without becoming its client."""
    from distributed.core import rpc

    keys = security.get_connection_args("client")
    async with rpc(address, timeout=timeout_seconds, connection_args=keys) as server:
        identity = await server.identity()
        return str(identity["type"])
