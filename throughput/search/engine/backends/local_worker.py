"""What runs in a Dask worker on this machine, and the files that it shares with the caller."""

import os
import pickle
from contextlib import suppress
from functools import lru_cache
from itertools import cycle
from pathlib import Path

from throughput.search.engine.backends import Batch
from throughput.search.engine.backends.worker_loop import Journal, WorkerLoop
from throughput.state.snapshot import Snapshot

SNAPSHOT = "snapshot"
# The last batch's results may still be on their way, so two journal files are used in turn.
_JOURNALS = (0, 1)
_journal_turns = cycle(_JOURNALS)


def cancellation_file(folder: Path, task_id: int) -> Path:
    return folder / f"cancelled-{task_id}"


def read_journal(folder: Path, pid: int) -> Journal:
    journal = Journal()
    for turn in _JOURNALS:
        with suppress(OSError), _journal_file(folder, pid, turn).open("rb") as file:
            journal.read(file)
    return journal


def train(folder: Path, pickled_tasks: bytes) -> Batch:
    """The Dask task that trains one batch."""
    loop = _loop_for(folder)
    tasks = pickle.loads(pickled_tasks)
    with _journal_file(folder, os.getpid(), next(_journal_turns)).open("wb", 0) as journal:
        return loop.train(tasks, journal, lambda id: cancellation_file(folder, id).exists())


@lru_cache(maxsize=1)
def _loop_for(folder: Path) -> WorkerLoop:
    with (folder / SNAPSHOT).open("rb") as file:
        # The arrays are read-only, so that no model can change what the next one sees.
        return WorkerLoop(*Snapshot.mapped(file).restore())


def _journal_file(folder: Path, pid: int, turn: int) -> Path:
    return folder / f"journal-{pid}-{turn}"
