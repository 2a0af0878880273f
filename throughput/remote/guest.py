"""The connection to a user's scheduler. No question put through it can hang for ever."""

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
from throughput.remote.lodging import evict
from throughput.units import plural

if TYPE_CHECKING:
    from distributed import Client

CONNECT_SECONDS, ANSWER_SECONDS = 5, 60
_ROLL_SECONDS, _CLEARING_SECONDS = 0.5, 3
_TLS_KEYS = "distributed.comm.tls.ca-file, .client.cert and .client.key in Dask's configuration"


class SchedulerLost(MeasurementError):
    def __init__(self) -> None:
        super().__init__("the connection to the scheduler was lost")


class WorkerLost(MeasurementError):
    def __init__(self, address: str) -> None:
        super().__init__(f"the worker at {address} has left the cluster")


class Guest:
    """Any thread may use it."""

    def __init__(self, client: "Client") -> None:
        self.client = client
        self._roll: tuple[float, dict[str, int]] = (-_ROLL_SECONDS, {})

    def threads(self) -> dict[str, int]:
        """Return the threads of each worker, by its address, as of half a second ago at most."""
        if monotonic() - self._roll[0] > _ROLL_SECONDS:
            threads = self.ask(self.client.nthreads)
            self._roll = monotonic(), threads
        return self._roll[1]

    def other_work(self) -> Iterator[str]:
        """Warn of the tasks that are running. Call it while none is ours."""
        if tasks := sum(map(len, self.ask(self.client.processing).values())):
            yield (
                f"The cluster is busy: its workers have {plural(tasks, 'task')} of other work, "
                "which competes with this for their CPUs."
            )

    def ask(self, question: Callable[[], Any]) -> Any:
        """Call a method of the client that only the scheduler has to answer."""
        answer, deadline = self.start(question), monotonic() + ANSWER_SECONDS
        while not wait([answer], 0.2).done:
            if self.client.status != "running" or monotonic() > deadline:
                answer.cancel()
                break
        try:
            return answer.result()
        except (OSError, CancelledError):
            raise SchedulerLost from None

    def begin_on(self, address: str, function: Callable[..., Any], *arguments: Any) -> Future[Any]:
        """Call a function on a worker's event loop, where it needs none of the worker's threads."""

        async def call() -> Any:
            return (await self.client.run(function, *arguments, workers=[address]))[address]

        return self.start(call)

    def outcome(self, address: str, answer: Future[Any]) -> Any:
        """Wait for as long as the worker stays."""
        try:
            while not wait([answer], _ROLL_SECONDS).done:
                if address not in self.threads():
                    raise WorkerLost(address)
            return answer.result()
        except (OSError, CancelledError):
            self.ask(self.client.nthreads)  # To tell whose connection broke.
            raise WorkerLost(address) from None
        finally:
            answer.cancel()

    def place_on(self, address: str, value: Any) -> Any:
        """Return a Dask future of a value on one worker. It is freed when this client goes."""
        scatter: Callable[..., Any] = self.client.scatter
        placing = self.start(lambda: scatter([value], workers=[address], hash=False, direct=False))
        return self.outcome(address, placing)[0]

    def end_leases(self, leases: Sequence[tuple[str, Any]]) -> None:
        """Free leases by worker and Dask future, and give the workers a moment to clear up."""
        with suppress(SchedulerLost):
            asked = [self.begin_on(address, evict, lease.key) for address, lease in leases]
            for answer in wait(asked, _CLEARING_SECONDS).not_done:
                answer.cancel()
        for _, lease in leases:
            lease.release()

    def start(self, call: Callable[[], Any]) -> Future[Any]:
        """In the client's own loop its methods are coroutines, which can be given up on."""

        async def in_loop() -> Any:
            return await call()

        if self.client.status != "running":
            raise SchedulerLost
        loop: Any = self.client.loop
        return asyncio.run_coroutine_threadsafe(in_loop(), loop.asyncio_loop)


@contextmanager
def visit(scheduler: Any) -> Iterator[Guest]:
    """Connect to an address or through a scheduler file, or borrow a client and leave it open."""
    from distributed import Client

    if isinstance(scheduler, Client):
        if scheduler.asynchronous or scheduler.status != "running":
            raise InputError("scheduler: this client is closed, or asynchronous; give another")
        yield Guest(scheduler)
    elif isinstance(scheduler, str | os.PathLike):
        client = _connect(_address(os.fspath(scheduler).strip()))
        try:
            yield Guest(client)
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

    if address.startswith("http"):
        raise InputError(f"--scheduler: {address} is a dashboard; give the tcp:// or tls:// one")
    try:
        security: Any = Security()
        if address.startswith("tls://") and not security.tls_client_cert:
            raise InputError(f"--scheduler: {address} needs a certificate; set {_TLS_KEYS}")
        with ThreadPoolExecutor(1) as thread:  # A notebook's own thread already has a loop.
            if (
                found := thread.submit(asyncio.run, _knock(address, security)).result()
            ) != "Scheduler":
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


async def _knock(address: str, security: Any) -> str:
    """Ask what is there. A client would wait for ever on a port that accepts and says nothing."""
    from distributed.core import rpc

    keys = security.get_connection_args("client")
    async with rpc(address, timeout=CONNECT_SECONDS, connection_args=keys) as server:
        identity = await asyncio.wait_for(server.identity(), CONNECT_SECONDS + 1)
    return str(identity["type"])
