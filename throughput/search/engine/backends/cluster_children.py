"""Child processes of a cluster's worker, for the code that must have a process to itself.

A module's values, the working folder and the global generators belong to a whole process. The
worker's own are the user's, and its threads share them.
"""

from collections.abc import Callable, Collection, Mapping
from tempfile import TemporaryFile

from throughput.machine.environment import thread_variables
from throughput.search.engine.backends import Batch
from throughput.search.engine.backends.pool_worker import Assignment
from throughput.search.engine.backends.worker_process import WorkerProcess, close_all
from throughput.search.engine.tasks import Cancelled
from throughput.state.snapshot import Snapshot
from throughput.system import SYSTEM

_POLL_SECONDS = 0.1


class Children:
    """A child for each batch in progress. Making this shows that one can load the snapshot."""

    def __init__(self, snapshot: Snapshot, env: Mapping[str, str], folder: str) -> None:
        cpus = SYSTEM.affinity() or ()
        self._assignment = Assignment({**env, **thread_variables(1)}, cpus, 1, cpus)
        self._file = TemporaryFile(dir=folder)  # noqa: SIM115
        snapshot.write(self._file)
        self._all: list[WorkerProcess] = []
        self._is_closed = False
        try:
            self._idle = [self._start()]
        except BaseException:
            self.close()
            raise

    def train(
        self, pickled_tasks: bytes, cancelled: Collection[int], ask: Callable[[bytes], bytes]
    ) -> Batch:
        """Raise `ProcessError` if the child dies. Another thread may add to `cancelled`."""
        try:
            child = self._idle.pop()
        except IndexError:
            child = self._start()
        child.send("train", (0, pickled_tasks))
        passed_on: set[int] = set()
        while True:
            for task_id in set(cancelled) - passed_on:
                child.send("cancel", task_id)
                passed_on.add(task_id)
            if self._is_closed:
                raise Cancelled
            if child.connection.poll(_POLL_SECONDS) or child.has_ended:
                word, content = child.receive()
                if word == "trained":
                    self._idle.append(child)
                    _, batch = content
                    return Batch(*batch)
                child.send("answer", ask(content))

    def close(self) -> None:
        self._is_closed = True
        close_all(self._all)
        self._file.close()

    def _start(self) -> WorkerProcess:
        child = WorkerProcess(self._assignment)
        self._all.append(child)
        child.begin(["numpy"], checks_versions=False)
        child.receive()
        child.send_snapshot(self._file)
        child.receive()
        return child
