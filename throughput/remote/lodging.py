"""Keeps things on a user's worker for exactly as long as a client wants them.

A lease is a Dask key on that worker. The scheduler frees a client's keys when it goes, however it
goes, and a thread here then puts everything away.
"""

import asyncio
import os
import threading
from collections.abc import Callable
from concurrent.futures import Future
from contextlib import AbstractContextManager
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import Any

from throughput.errors import MeasurementError

_GIVEN_UP = ("released", "cancelled", "forgotten", "error")
_lodgers: dict[str, Any] = {}
_evictions: dict[str, threading.Event] = {}


class Evicted(MeasurementError):
    def __str__(self) -> str:
        return "the worker is closing, or another client has moved its keys"


def lodge(
    worker: Any, lease: str, opening: Callable[[Path], AbstractContextManager[Any]]
) -> Future[None]:
    """Enter a context with a private folder. The future says when `lodger` has its value."""
    entered, evicted = Future[None](), threading.Event()

    def keep() -> None:
        try:
            with (
                TemporaryDirectory(
                    prefix="throughput-", dir=worker.local_directory, ignore_cleanup_errors=True
                ) as folder,
                opening(Path(folder)) as _lodgers[lease],
            ):
                entered.set_result(None)
                while not evicted.wait(0.2) and _is_held(worker, lease):
                    pass
                del _lodgers[lease]
        except BaseException as error:
            if not entered.done():
                entered.set_exception(error)
        finally:
            _lodgers.pop(lease, None)
            _evictions.pop(lease, None)

    _evictions[lease] = evicted
    threading.Thread(target=keep, name="throughput", daemon=True).start()
    return entered


def lodger(lease: str) -> Any:
    if lease not in _lodgers:
        raise Evicted
    return _lodgers[lease]


async def evict(lease: str) -> None:
    """Return when everything has been put away."""
    while evicted := _evictions.get(lease):
        evicted.set()
        await asyncio.sleep(0.01)


def hosts_variables(worker: Any) -> dict[str, str]:
    """Return a worker's variables less its Nanny's, one of which slows malloc."""
    import dask

    nannys = dask.config.get("distributed.nanny.pre-spawn-environ") if worker.nanny else {}
    return {name: value for name, value in os.environ.items() if name not in nannys}


def _is_held(worker: Any, lease: str) -> bool:
    task = worker.state.tasks.get(lease)
    closing = worker.status.name in ("closing", "closed")
    return task is not None and task.state not in _GIVEN_UP and not closing
