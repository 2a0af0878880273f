"""Questions for a scheduler and its workers, none of which can hang for ever."""

import asyncio
from collections.abc import Callable, Iterator, Sequence
from concurrent.futures import CancelledError, Future, wait
from contextlib import suppress
from time import monotonic
from typing import TYPE_CHECKING, Any

from throughput.errors import MeasurementError
from throughput.remote.worker_state import release_state
from throughput.units import plural

if TYPE_CHECKING:
    from distributed import Client

ANSWER_SECONDS = 60
_ROLL_SECONDS, _CLEARING_SECONDS = 0.5, 3


class SchedulerLost(MeasurementError):
    def __init__(self) -> None:
        super().__init__("the connection to the scheduler was lost")


class WorkerLost(MeasurementError):
    def __init__(self, address: str) -> None:
        super().__init__(f"the worker at {address} has left the cluster")


class ClusterClient:
    """Any thread may use it."""

    def __init__(self, client: "Client") -> None:
        self.client = client
        self._roll: tuple[float, dict[str, int]] = (-_ROLL_SECONDS, {})

    def threads(self) -> dict[str, int]:
        """Return the threads of each worker, by its address, as of half a second ago at most."""
        if monotonic() - self._roll[0] > _ROLL_SECONDS:
            return self.refresh_threads()
        return self._roll[1]

    def refresh_threads(self) -> dict[str, int]:
        """As `threads`, but as of now. So it also shows whether the scheduler is still there."""
        threads: dict[str, int] = self.ask(self.client.nthreads)
        self._roll = monotonic(), threads
        return threads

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

    def outcome(
        self, address: str, answer: Future[Any], wanted: Callable[[], bool] = lambda: True
    ) -> Any:
        """Wait for as long as the worker stays, and the answer is wanted."""
        try:
            while not wait([answer], _ROLL_SECONDS).done:
                if not wanted() or address not in self.threads():
                    raise WorkerLost(address)
            return answer.result()
        except (OSError, CancelledError):
            self.refresh_threads()  # To tell whose connection broke.
            raise WorkerLost(address) from None
        finally:
            answer.cancel()

    def place_on(self, address: str, value: Any) -> Any:
        """Return a Dask future of a value on one worker. It is freed when this client goes."""
        scatter: Callable[..., Any] = self.client.scatter
        placing = self.start(lambda: scatter([value], workers=[address], hash=False, direct=False))
        try:
            return self.outcome(address, placing)[0]
        except KeyError:  # The scheduler no longer knows the address.
            raise WorkerLost(address) from None

    def end_leases(self, leases: Sequence[tuple[str, Any]]) -> None:
        """Free leases by worker and Dask future, and give the workers a moment to clear up."""
        with suppress(SchedulerLost):
            asked = [self.begin_on(address, release_state, lease.key) for address, lease in leases]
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
