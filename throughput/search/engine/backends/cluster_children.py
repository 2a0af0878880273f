"""Child processes of a cluster's worker, for the code that must have a process to itself.

A module's values, the working folder and the global generators belong to a whole process. The
worker's own are the user's, and its threads share them.

A snapshot is a pickle of the search's model and data, with the variables that its code uses.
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
    """A Dask worker's child processes: one for each batch in progress, kept for later batches.

    The first is started at once, which shows that a child can load the `snapshot` of the search.
    """

    def __init__(self, snapshot: Snapshot, env: Mapping[str, str], folder: str) -> None:
        cpus = SYSTEM.affinity() or ()
        child_env = {**env, **thread_variables(1)}
        self._assignment = Assignment(child_env, cpus, threads=1, all_cpus=cpus)
        self._snapshot_file = TemporaryFile(dir=folder)  # noqa: SIM115
        snapshot.write(self._snapshot_file)
        self._all_children: list[WorkerProcess] = []
        self._is_closed = False
        try:
            self._idle = [self._start_child()]
        except BaseException:
            self.close()
            raise

    def train(
        self, pickled_tasks: bytes, cancelled: Collection[int], ask: Callable[[bytes], bytes]
    ) -> Batch:
        """Train a batch in a child, and raise `ProcessError` if that dies.

        Another thread may add task ids to `cancelled` meanwhile. `ask` returns the calling
        process's answer to a task's question, such as an Optuna trial's `suggest_int`.
        """
        try:
            child = self._idle.pop()
        except IndexError:
            child = self._start_child()
        stream = 0  # This numbers a process's concurrent batches, and a child has only one.
        child.send("train", (stream, pickled_tasks))

        cancels_sent: set[int] = set()
        while True:
            for task_id in set(cancelled) - cancels_sent:
                child.send("cancel", task_id)
                cancels_sent.add(task_id)
            if self._is_closed:
                raise Cancelled

            if child.connection.poll(_POLL_SECONDS) or child.has_ended:
                word, content = child.receive()
                if word == "trained":
                    self._idle.append(child)
                    _, batch = content
                    return Batch(*batch)
                child.send("answer", ask(content))  # The only other message is a question.

    def close(self) -> None:
        self._is_closed = True
        close_all(self._all_children)
        self._snapshot_file.close()

    def _start_child(self) -> WorkerProcess:
        """Start a fresh process, and wait until it has loaded the snapshot."""
        child = WorkerProcess(self._assignment)
        self._all_children.append(child)
        # The child imports NumPy now, and the rest as it loads the snapshot. A cluster's library
        # versions may differ from the caller's, which was warned of when the search began.
        child.begin(["numpy"], checks_versions=False)
        child.receive()  # "imported"
        child.send_snapshot(self._snapshot_file)
        child.receive()  # "ready"
        return child
