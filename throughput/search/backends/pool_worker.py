"""What runs in a worker of the search classes, which serves one search after another."""

import gc
import os
from collections.abc import Iterable
from contextlib import suppress
from importlib import import_module, invalidate_caches
from multiprocessing.connection import Connection
from pathlib import Path
from time import time

from throughput.errors import MeasurementError
from throughput.local.children import importing_libraries, send_output_to, serve
from throughput.local.warm_workers import Question
from throughput.search.backends import Batch, local_worker
from throughput.search.module_state import ModuleState, first_difference, imported_files
from throughput.search.tasks import ask_caller


def main(connection: Connection) -> None:
    def ask(question: bytes) -> bytes:
        connection.send(Question(question))
        return connection.recv_bytes()

    ask_caller.set(ask)
    serve(connection, _Worker())


class _Worker:
    def __init__(self) -> None:
        self._started, self._folder = time(), Path.cwd()
        self._environment: dict[str, str] = {}

    def preload(self, modules: Iterable[str]) -> None:
        with importing_libraries():
            for module in modules:
                import_module(module)

    def is_up_to_date(self) -> bool:
        """Whether no module that it has imported has been edited or upgraded since it began."""
        invalidate_caches()
        for _, file, _ in imported_files():
            with suppress(OSError):
                status = os.stat(file)  # noqa: PTH116 (a Path for each of thousands is slow)
                # On Windows, ctime is when the file was made.
                if max(status.st_ctime, status.st_mtime) > self._started:
                    return False
        return True

    def load(self, folder: Path, output: Path, errors: Path, callers: ModuleState) -> None:
        with output.open("a+b") as output_file, errors.open("a+b") as errors_file:
            send_output_to(output_file, errors_file)
        self._environment = dict(os.environ)
        local_worker.load_trainer(folder)
        if name := first_difference(callers):
            raise MeasurementError(
                f"{name} has been set since its import; if no fit reads it, set n_jobs=-1"
            )

    def train(self, folder: Path, pickled_tasks: bytes) -> Batch:
        return local_worker.train(folder, pickled_tasks)

    def unload(self) -> None:
        """Free a search's data, and undo what its code is most likely to have changed."""
        local_worker.load_trainer.cache_clear()
        gc.collect()
        os.chdir(self._folder)
        if self._environment:
            os.environ.clear()
            os.environ |= self._environment
