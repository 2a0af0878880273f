"""What runs in a Dask worker on this machine, and the files that it shares with the caller."""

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
_loading = Lock()


def cancellation_file(folder: Path, task_id: int) -> Path:
    return folder / f"cancelled-{task_id}"


def read_journal(folder: Path, pid: int) -> Journal:
    journal = Journal()
    for path in folder.glob(f"journal-{pid}-*"):
        with suppress(OSError), path.open("rb") as file:
            journal.read(file)
    return journal


def train(folder: Path, pickled_tasks: bytes) -> Batch:
    """The Dask task that trains one batch."""
    with _loading:
        loop = _loop_for(folder)
    tasks = pickle.loads(pickled_tasks)
    thread = get_ident()
    path = folder / f"journal-{os.getpid()}-{thread}-{next(_journal_turns[thread])}"
    with path.open("wb", 0) as journal:
        return loop.train(tasks, journal, lambda id: cancellation_file(folder, id).exists())


@lru_cache(maxsize=1)
def _loop_for(folder: Path) -> WorkerLoop:
    with (folder / SNAPSHOT).open("rb") as file:
        # The arrays are read-only, so that no model can change what the next one sees.
        return WorkerLoop(*Snapshot.mapped(file).restore())
