"""Reaches a user's scheduler, and asks it and its workers questions that can't hang for ever."""

import asyncio
import json
import os
import re
from collections.abc import Callable, Iterator, Sequence
from concurrent.futures import CancelledError, Future, ThreadPoolExecutor, wait
from contextlib import contextmanager, suppress
from pathlib import Path
from time import monotonic
from typing import TYPE_CHECKING, Any

from throughput.errors import InputError, MeasurementError, describe
from throughput.local import dask_internals
from throughput.local.dashboard import is_off
from throughput.local.dask_setup import import_distributed
from throughput.observer import Observer
from throughput.remote.demand import Demand
from throughput.remote.worker_state import release_state
from throughput.units import plural

if TYPE_CHECKING:
    from distributed import Client

ANSWER_SECONDS = 60
_REFRESH_SECONDS = 0.5
_CLEARING_SECONDS = 3

CONNECT_SECONDS = 5
_TLS_KEYS = "distributed.comm.tls.ca-file, .client.cert and .client.key in Dask's configuration"


class SchedulerLost(MeasurementError):
    def __init__(self) -> None:
        super().__init__("the connection to the scheduler was lost")


class WorkerLost(MeasurementError):
    def __init__(self, address: str) -> None:
        super().__init__(f"the worker at {address} has left the cluster")


class ClusterClient:
    """A Dask client whose calls give up when the scheduler or a worker goes. It is thread-safe."""

    def __init__(self, client: "Client") -> None:
        self.client = client
        # It shows the scheduler how much work waits here, so that an adaptive cluster grows.
        self.demand = Demand(client, self.run_in_loop)
        self._threads: dict[str, int] = {}
        self._refreshed_at = -_REFRESH_SECONDS

    def threads(self) -> dict[str, int]:
        """Return the threads of each worker, by its address, as of half a second ago at most."""
        is_stale = monotonic() - self._refreshed_at > _REFRESH_SECONDS
        return self.refresh_threads() if is_stale else self._threads

    def refresh_threads(self) -> dict[str, int]:
        """Ask the scheduler now for each worker's threads. Raise SchedulerLost if it has gone."""
        self._threads = dict(self.ask_scheduler(self.client.nthreads))
        self._refreshed_at = monotonic()
        return self._threads

    def busy_warnings(self) -> Iterator[str]:
        """Yield a warning if the cluster is running tasks. Call this while none of them is ours."""
        tasks_by_worker = self.ask_scheduler(self.client.processing)
        tasks = sum(len(keys) for keys in tasks_by_worker.values())
        if tasks:
            yield (
                f"The cluster is busy: its workers have {plural(tasks, 'task')} of other work, "
                "which competes with this for their CPUs."
            )

    def ask_scheduler(self, question: Callable[[], Any]) -> Any:
        """Call a method of the client that only the scheduler has to answer, and return its result.

        Raise SchedulerLost if the connection breaks or no answer comes in time.
        """
        answer = self.run_in_loop(question)
        deadline = monotonic() + ANSWER_SECONDS
        while not wait([answer], 0.2).done:
            if self.client.status != "running" or monotonic() > deadline:
                answer.cancel()
                break
        try:
            return answer.result()
        except (OSError, CancelledError):
            raise SchedulerLost from None

    def run_on_worker(
        self, address: str, function: Callable[..., Any], *arguments: Any
    ) -> Future[Any]:
        """Call a function on a worker's event loop, where it needs none of the worker's threads."""

        async def call() -> Any:
            by_address = await self.client.run(function, *arguments, workers=[address])
            return by_address[address]

        return self.run_in_loop(call)

    def wait_for(
        self, address: str, answer: Future[Any], wanted: Callable[[], bool] = lambda: True
    ) -> Any:
        """Wait for the answer of the worker at an address, and return it.

        Raise WorkerLost if the worker leaves first, or once `wanted()` is false.
        """
        try:
            while not wait([answer], _REFRESH_SECONDS).done:
                if not wanted() or address not in self.threads():
                    raise WorkerLost(address)
            return answer.result()
        except (OSError, CancelledError):
            self.refresh_threads()  # This raises if it was the scheduler's connection that broke.
            raise WorkerLost(address) from None
        finally:
            answer.cancel()

    def scatter_to(self, address: str, value: Any) -> Any:
        """Return a Dask future of a value on one worker. It is freed when this client goes."""
        # Unhashed, equal values get keys of their own. The value goes by way of the scheduler,
        # since this client may be unable to reach the worker.
        scatter: Callable[..., Any] = self.client.scatter
        placing = self.run_in_loop(
            lambda: scatter([value], workers=[address], hash=False, direct=False)
        )
        try:
            return self.wait_for(address, placing)[0]
        except KeyError:  # The scheduler no longer knows the address.
            raise WorkerLost(address) from None

    def end_leases(self, leases: Sequence[tuple[str, Any]]) -> None:
        """Free some leases, and give their workers a moment to clear up.

        Each is a worker's address and the Dask future that keeps something alive there.
        `release_state` ends that thing at once, and returns when its files and processes have gone.
        """
        with suppress(SchedulerLost):
            asked = [
                self.run_on_worker(address, release_state, lease.key) for address, lease in leases
            ]
            for answer in wait(asked, _CLEARING_SECONDS).not_done:
                answer.cancel()
        for _, lease in leases:
            lease.release()

    def run_in_loop(self, call: Callable[[], Any]) -> Future[Any]:
        """Start a call of the client in its own event loop, and return a future of the result.

        There the client's methods are coroutines, so a call can be cancelled.
        """

        async def in_loop() -> Any:
            return await call()

        if self.client.status != "running":
            raise SchedulerLost
        loop: Any = self.client.loop
        return asyncio.run_coroutine_threadsafe(in_loop(), loop.asyncio_loop)


@contextmanager
def connected(scheduler: Any, dashboard: str | None, observer: Observer) -> Iterator[ClusterClient]:
    """Connect to a cluster, given its address, its scheduler file or a Client.

    The observer gets the link of the cluster's own dashboard, unless `dashboard` is "off".
    """
    if dashboard is not None and not is_off(dashboard):
        raise InputError("--dashboard: a cluster has its own; leave this out, or write off")
    with _open_client(scheduler) as client:
        if dashboard is None and client.dashboard_link:
            observer.dashboard(client.dashboard_link)
        cluster = ClusterClient(client)
        try:
            yield cluster
        finally:
            cluster.demand.withdraw()  # Or an adaptive cluster would stay large for no work.


@contextmanager
def _open_client(scheduler: Any) -> Iterator["Client"]:
    """Connect to an address or through a scheduler file, or borrow a client and leave it open."""
    import_distributed()  # On a thread, so that Ctrl-C can't leave it half imported.
    from distributed import Client

    if isinstance(scheduler, Client):
        if scheduler.asynchronous or scheduler.status != "running":
            raise InputError("scheduler: this client is closed, or asynchronous; give another")
        yield scheduler
    elif isinstance(scheduler, str | os.PathLike):
        address = _scheduler_address(os.fspath(scheduler).strip())
        client = _connect(address)
        try:
            yield client
        finally:
            client.close(CONNECT_SECONDS)
    else:
        raise InputError(
            f"scheduler: expected an address, a scheduler file or a Client, not {scheduler!r}"
        )


def _scheduler_address(text: str) -> str:
    """Return the text if it is an address, or else the address in the scheduler file it names.

    The file is read here, because Dask would wait for ever for one that is missing.
    """
    if not os.path.lexists(text) and re.fullmatch(r"\w+://.+|[^/]+:\d+", text):
        return text
    try:
        content = Path(text).expanduser().read_bytes()
        return str(json.loads(content)["address"])
    except (OSError, ValueError, KeyError, TypeError) as error:
        reason = getattr(error, "strerror", "it names no address")
        raise InputError(
            f'--scheduler: "{text}" is neither an address like tcp://10.0.0.1:8786 nor a file '
            f"that `dask scheduler --scheduler-file` wrote ({reason})"
        ) from None


def _connect(address: str) -> "Client":
    """Connect to the scheduler at an address, or raise an InputError that suggests a remedy."""
    from distributed import Client, Security

    if address.startswith(("http://", "https://")):
        raise InputError(f"--scheduler: {address} is a dashboard; give the tcp:// or tls:// one")
    try:
        security: Any = Security()
        if address.startswith("tls://") and not security.tls_client_cert:
            raise InputError(f"--scheduler: {address} needs a certificate; set {_TLS_KEYS}")
        _require_scheduler(address, security)
        return Client(
            address,
            timeout=CONNECT_SECONDS,
            set_as_default=False,
            name="throughput",
            security=security,
        )
    except InputError:
        raise
    except Exception as error:
        if address.startswith("tls://"):
            remedy = f"check that it is running, and {_TLS_KEYS}"
        else:
            remedy = "check that it is running, and write tls:// if it uses TLS"
        # Dask begins its message with the repr of a connection, as in "in <...>: ".
        cause = describe(error.__cause__ or error).rpartition(">: ")[2]
        if cause in ("TimeoutError", "CancelledError"):
            cause = "no answer"
        raise InputError(f"--scheduler: can't reach {address} ({cause}); {remedy}") from None


def _require_scheduler(address: str, security: Any) -> None:
    """Raise unless a Dask scheduler answers at an address within a few seconds.

    A client would wait for ever on a port that accepts and says nothing.
    """
    with ThreadPoolExecutor(1) as thread:  # A notebook's own thread already has a loop.
        question = dask_internals.server_type(address, security, CONNECT_SECONDS)
        with_timeout = asyncio.wait_for(question, CONNECT_SECONDS + 1)
        server_type = thread.submit(asyncio.run, with_timeout).result()
    if server_type != "Scheduler":
        raise InputError(f"--scheduler: {address} is a {server_type}; give its scheduler")
