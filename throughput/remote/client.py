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
_REFRESH_SECONDS, _CLEARING_SECONDS = 0.5, 3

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
        self.client, self.demand = client, Demand(client, self.run_in_loop)
        self._threads, self._refreshed_at = dict[str, int](), -_REFRESH_SECONDS

    def threads(self) -> dict[str, int]:
        """Return the threads of each worker, by its address, as of half a second ago at most."""
        is_stale = monotonic() - self._refreshed_at > _REFRESH_SECONDS
        return self.refresh_threads() if is_stale else self._threads

    def refresh_threads(self) -> dict[str, int]:
        """As `threads`, but as of now. So it also shows whether the scheduler is still there."""
        self._threads = dict(self.ask_scheduler(self.client.nthreads))
        self._refreshed_at = monotonic()
        return self._threads

    def other_work(self) -> Iterator[str]:
        """Warn of the tasks that are running. Call it while none is ours."""
        if tasks := sum(map(len, self.ask_scheduler(self.client.processing).values())):
            yield (
                f"The cluster is busy: its workers have {plural(tasks, 'task')} of other work, "
                "which competes with this for their CPUs."
            )

    def ask_scheduler(self, question: Callable[[], Any]) -> Any:
        """Call a method of the client that only the scheduler has to answer."""
        answer, deadline = self.run_in_loop(question), monotonic() + ANSWER_SECONDS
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
            return (await self.client.run(function, *arguments, workers=[address]))[address]

        return self.run_in_loop(call)

    def wait_for(
        self, address: str, answer: Future[Any], wanted: Callable[[], bool] = lambda: True
    ) -> Any:
        """Wait for as long as the worker stays, and the answer is wanted."""
        try:
            while not wait([answer], _REFRESH_SECONDS).done:
                if not wanted() or address not in self.threads():
                    raise WorkerLost(address)
            return answer.result()
        except (OSError, CancelledError):
            self.refresh_threads()  # To tell whose connection broke.
            raise WorkerLost(address) from None
        finally:
            answer.cancel()

    def scatter_to(self, address: str, value: Any) -> Any:
        """Return a Dask future of a value on one worker. It is freed when this client goes."""
        scatter: Callable[..., Any] = self.client.scatter
        placing = self.run_in_loop(
            lambda: scatter([value], workers=[address], hash=False, direct=False)
        )
        try:
            return self.wait_for(address, placing)[0]
        except KeyError:  # The scheduler no longer knows the address.
            raise WorkerLost(address) from None

    def end_leases(self, leases: Sequence[tuple[str, Any]]) -> None:
        """Free leases by worker and Dask future, and give the workers a moment to clear up."""
        with suppress(SchedulerLost):
            asked = [
                self.run_on_worker(address, release_state, lease.key) for address, lease in leases
            ]
            for answer in wait(asked, _CLEARING_SECONDS).not_done:
                answer.cancel()
        for _, lease in leases:
            lease.release()

    def run_in_loop(self, call: Callable[[], Any]) -> Future[Any]:
        """In the client's own loop its methods are coroutines, which can be given up on."""

        async def in_loop() -> Any:
            return await call()

        if self.client.status != "running":
            raise SchedulerLost
        loop: Any = self.client.loop
        return asyncio.run_coroutine_threadsafe(in_loop(), loop.asyncio_loop)


@contextmanager
def connected(scheduler: Any, dashboard: str | None, observer: Observer) -> Iterator[ClusterClient]:
    """Reach a cluster and, unless `dashboard` is "off", tell of the cluster's own."""
    if dashboard is not None and not is_off(dashboard):
        raise InputError("--dashboard: a cluster has its own; leave this out, or write off")
    with _client_of(scheduler) as client:
        if dashboard is None and client.dashboard_link:
            observer.dashboard(client.dashboard_link)
        cluster = ClusterClient(client)
        try:
            yield cluster
        finally:
            cluster.demand.withdraw()


@contextmanager
def _client_of(scheduler: Any) -> Iterator["Client"]:
    """Connect to an address or through a scheduler file, or borrow a client and leave it open."""
    import_distributed()
    from distributed import Client

    if isinstance(scheduler, Client):
        if scheduler.asynchronous or scheduler.status != "running":
            raise InputError("scheduler: this client is closed, or asynchronous; give another")
        yield scheduler
    elif isinstance(scheduler, str | os.PathLike):
        client = _connect(_address(os.fspath(scheduler).strip()))
        try:
            yield client
        finally:
            client.close(CONNECT_SECONDS)
    else:
        raise InputError(
            f"scheduler: expected an address, a scheduler file or a Client, not {scheduler!r}"
        )


def _address(text: str) -> str:
    """The file is read here, because Dask would wait for ever for one that is missing."""
    if not os.path.lexists(text) and re.fullmatch(r"\w+://.+|[^/]+:\d+", text):
        return text
    try:
        return str(json.loads(Path(text).expanduser().read_bytes())["address"])
    except (OSError, ValueError, KeyError, TypeError) as error:
        reason = getattr(error, "strerror", "it names no address")
        raise InputError(
            f'--scheduler: "{text}" is neither an address like tcp://10.0.0.1:8786 nor a file '
            f"that `dask scheduler --scheduler-file` wrote ({reason})"
        ) from None


def _connect(address: str) -> "Client":
    from distributed import Client, Security

    if address.startswith(("http://", "https://")):
        raise InputError(f"--scheduler: {address} is a dashboard; give the tcp:// or tls:// one")
    try:
        security: Any = Security()
        if address.startswith("tls://") and not security.tls_client_cert:
            raise InputError(f"--scheduler: {address} needs a certificate; set {_TLS_KEYS}")
        with ThreadPoolExecutor(1) as thread:  # A notebook's own thread already has a loop.
            # A client would wait for ever on a port that accepts and says nothing.
            asking = dask_internals.server_type(address, security, CONNECT_SECONDS)
            found = thread.submit(
                asyncio.run, asyncio.wait_for(asking, CONNECT_SECONDS + 1)
            ).result()
            if found != "Scheduler":
                raise InputError(f"--scheduler: {address} is a {found}; give its scheduler")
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
        remedy = (
            f"check that it is running, and {_TLS_KEYS}"
            if address.startswith("tls://")
            else "check that it is running, and write tls:// if it uses TLS"
        )
        cause = describe(error.__cause__ or error).rpartition(">: ")[2]
        cause = "no answer" if cause in ("TimeoutError", "CancelledError") else cause
        raise InputError(f"--scheduler: can't reach {address} ({cause}); {remedy}") from None
