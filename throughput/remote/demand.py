"""Shows a scheduler the tasks that wait in this client, so that an adaptive cluster grows for them.

A search keeps its own queue, and Dask sizes a cluster by the tasks that it can see. So it is sent
placeholders, which need a resource that no worker has. They count as waiting, and never run.
"""

from collections.abc import Callable
from typing import TYPE_CHECKING, Any
from uuid import uuid4

from throughput.local.dask_internals import set_task_seconds

if TYPE_CHECKING:
    from distributed import Client, Future

_NAME = "waiting_models"
# A placeholder asks for one more thread at most. Dask asks again when those have come.
MAX_PLACEHOLDERS = 2000
# What a task is taken to need until one has been timed. It is enough to ask for a thread for each.
_GUESSED_SECONDS = 60.0


class Demand:
    """The placeholder tasks that stand for this client's waiting work on the scheduler.

    `run_in_loop` makes a call of the client without waiting for it.
    """

    def __init__(self, client: "Client", run_in_loop: Callable[[Callable[[], Any]], Any]) -> None:
        self._client = client
        self._run_in_loop = run_in_loop
        self._placeholders: list[Future[Any]] = []

    def request_threads(self, threads: int, seconds_each: float | None = None) -> None:
        """Tell the scheduler how many more threads could be put to work, and for how long each."""
        count = min(max(0, threads), MAX_PLACEHOLDERS)
        while len(self._placeholders) > count:
            self._placeholders.pop().release()
        missing = count - len(self._placeholders)
        if missing:
            keys = [f"{_NAME}-{uuid4().hex}" for _ in range(missing)]
            # The function is never called, so any will do.
            self._placeholders += self._client.map(
                int, range(missing), key=keys, resources={_NAME: 1}
            )

        if count:
            # If there are fewer placeholders than threads, each stands for that much more work.
            seconds = (seconds_each or _GUESSED_SECONDS) * threads / count
            self._run_in_loop(
                lambda: self._client.run_on_scheduler(set_task_seconds, _NAME, seconds)
            )

    def withdraw(self) -> None:
        """Release all the placeholders."""
        self.request_threads(0)
