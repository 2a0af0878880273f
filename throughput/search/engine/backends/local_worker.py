"""What runs in a Dask worker on this machine, and the files that it shares with the caller.

The snapshot is a pickle of the search's trainer, with its model and data. A journal notes each
task's start and results, so that the caller can tell what a dead worker had done.
"""

import os
import pickle
from collections import defaultdict
from collections.abc import Iterator
from contextlib import suppress
from functools import lru_cache
from itertools import cycle
from pathlib import Path
from threading import Lock, get_ident

from throughput.search.engine.backends import Batch
from throughput.search.engine.backends.worker_loop import Journal, WorkerLoop
from throughput.state.snapshot import Snapshot

SNAPSHOT = "snapshot"
# Each of Dask's threads has its own journal files. Its last batch's results may still be on their
# way, so it uses two in turn.
_journal_turns: dict[int, Iterator[int]] = defaultdict(lambda: cycle((0, 1)))
_loading_lock = Lock()


def cancellation_file(folder: Path, task_id: int) -> Path:
    """Return the path of the file that the caller creates to cancel a task."""
    return folder / f"cancelled-{task_id}"


def read_journal(folder: Path, pid: int) -> Journal:
    """Return what the worker with this process id has noted of its latest tasks, in all files."""
    journal = Journal()
    for path in folder.glob(f"journal-{pid}-*"):
        with suppress(OSError), path.open("rb") as file:
            journal.read(file)
    return journal


def train(folder: Path, pickled_tasks: bytes) -> Batch:
    """Train one batch, as a Dask task. `folder` holds the files that the caller shares."""
    with _loading_lock:
        loop = _loop_for(folder)
    tasks = pickle.loads(pickled_tasks)

    def is_cancelled(task_id: int) -> bool:
        return cancellation_file(folder, task_id).exists()

    thread = get_ident()
    turn = next(_journal_turns[thread])
    journal_path = folder / f"journal-{os.getpid()}-{thread}-{turn}"
    with journal_path.open("wb", buffering=0) as journal:
        return loop.train(tasks, journal, is_cancelled)


@lru_cache(maxsize=1)
def _loop_for(folder: Path) -> WorkerLoop:
    """Return this process's worker loop, which is made once from the snapshot in `folder`."""
    with (folder / SNAPSHOT).open("rb") as file:
        # The arrays are read-only, so that no model can change what the next one sees.
        trainer, threads, all_cpus = Snapshot.mapped(file).restore()
        return WorkerLoop(trainer, threads, all_cpus)
