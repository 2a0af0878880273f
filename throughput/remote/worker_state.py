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
from throughput.local import dask_internals

# Both are by lease.
_states: dict[str, Any] = {}
_release_requests: dict[str, threading.Event] = {}


class StateReleased(MeasurementError):
    """The lease has ended, so what it kept on this worker has gone."""

    def __str__(self) -> str:
        return "the worker is closing, or another client has moved its keys"


def hold_state(
    worker: Any, lease: str, opening: Callable[[Path], AbstractContextManager[Any]]
) -> Future[None]:
    """Enter the context `opening(folder)` on a new thread, and stay in it while a lease lasts.

    The folder is private and temporary. The future that is returned is done once `get_state` can
    give the context's value, or has the error of entering it.
    """
    entered = Future[None]()
    release_requested = threading.Event()

    def keep() -> None:
        try:
            with (
                TemporaryDirectory(
                    prefix="throughput-", dir=worker.local_directory, ignore_cleanup_errors=True
                ) as folder,
                opening(Path(folder)) as _states[lease],
            ):
                entered.set_result(None)
                while not release_requested.wait(0.2) and dask_internals.holds_key(worker, lease):
                    pass
                del _states[lease]
        except BaseException as error:
            if not entered.done():
                entered.set_exception(error)
        finally:
            _states.pop(lease, None)
            _release_requests.pop(lease, None)

    _release_requests[lease] = release_requested
    threading.Thread(target=keep, name="throughput", daemon=True).start()
    return entered


def get_state(lease: str) -> Any:
    """Return the value of the context that `hold_state` entered for a lease."""
    if lease not in _states:
        raise StateReleased
    return _states[lease]


async def release_state(lease: str) -> None:
    """End a lease's context, and return when everything has been put away."""
    while release_requested := _release_requests.get(lease):
        release_requested.set()
        await asyncio.sleep(0.01)


def variables_before_nanny(worker: Any) -> dict[str, str]:
    """Return a worker's environment without its Nanny's variables, one of which slows malloc.

    It is for a process whose speed is to be measured. A Nanny is Dask's parent of a worker.
    """
    import dask

    from_nanny = dask.config.get("distributed.nanny.pre-spawn-environ") if worker.nanny else {}
    return {name: value for name, value in os.environ.items() if name not in from_nanny}
