"""Overrules the thread counts that a worker started with, such as a Nanny's OMP_NUM_THREADS=1."""

import sys
from collections.abc import Iterator
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack, contextmanager
from typing import Any

from threadpoolctl import ThreadpoolController


class ThreadCounts:
    """OpenMP's count belongs to a thread, so each task sets it.

    OpenBLAS's belongs to the process, so it holds until the last task in progress ends. A single
    keeper thread sets it and puts it back, because threadpoolctl ignores a second.
    """

    def __init__(self, count: int) -> None:
        self._count, self._tasks, self._undo = count, 0, ExitStack()
        self._keeper = ThreadPoolExecutor(1, "throughput")
        self._modules = 0
        self._pools: Any = None

    @contextmanager
    def in_force(self) -> Iterator[None]:
        pools = self._keeper.submit(self._enter).result()
        try:
            with pools.limit(limits=self._count):
                yield
        finally:
            self._keeper.submit(self._leave).result()

    def _enter(self) -> Any:
        # Finding the libraries takes milliseconds, so it is done only after an import.
        if imported := (self._modules != len(sys.modules)):
            self._modules, self._pools = len(sys.modules), ThreadpoolController()
        if imported or not self._tasks:
            self._undo.enter_context(self._pools.limit(limits=self._count))
        self._tasks += 1
        return self._pools

    def _leave(self) -> None:
        self._tasks -= 1
        if not self._tasks:
            self._undo.close()
