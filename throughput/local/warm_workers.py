"""Worker processes that outlast a search, so that the next one in this process starts at once.

A worker is used again only by a search that would have started it in the very same way.
"""

import atexit
import os
import sys
import threading
from collections.abc import Callable, Iterable, Mapping, Sequence
from concurrent.futures import Future, wait
from contextlib import suppress
from functools import partial
from pathlib import Path
from queue import Empty, SimpleQueue
from typing import Any, NamedTuple, Self

from throughput.local.children import Child

# As long as joblib keeps its own.
IDLE_SECONDS = 300.0


class SerialExecutor:
    """Makes calls in the order of their submission, on whichever thread runs `serve`.

    The exceptions that it is `catching` go to a call's future, and any other ends `serve`.
    """

    def __init__(self, catching: type[BaseException] = Exception) -> None:
        self._catching = catching
        self._calls: SimpleQueue[tuple[Future[Any], Callable[[], Any]] | None] = SimpleQueue()

    def submit(self, call: Callable[[], Any]) -> Future[Any]:
        self._calls.put((future := Future[Any](), call))
        return future

    def stop(self) -> None:
        """Have `serve` return, after the calls that were submitted before."""
        self._calls.put(None)

    def serve(self) -> None:
        while item := self._next():
            future, call = item
            if future.set_running_or_notify_cancel():
                try:
                    future.set_result(call())
                except self._catching as error:
                    future.set_exception(error)
            del item, future, call  # An idle thread must not keep a search's data alive.

    def _next(self) -> tuple[Future[Any], Callable[[], Any]] | None:
        while True:
            with suppress(Empty):  # On Windows, Ctrl-C does not end a wait.
                return self._calls.get(timeout=0.25)


class Question(NamedTuple):
    """What a worker sends in the middle of a call. It then waits for the answer."""

    pickled: bytes


class WorkerSpec(NamedTuple):
    """All that a process takes from the moment of its start."""

    module: str
    env: frozenset[tuple[str, str]]
    cpus: tuple[int, ...]
    folder: str
    path: tuple[str, ...]

    @classmethod
    def here(cls, module: str, env: Mapping[str, str], cpus: tuple[int, ...]) -> Self:
        return cls(module, frozenset(env.items()), cpus, str(Path.cwd()), tuple(sys.path))


class WarmWorker:
    """A child process, and the thread that starts it and waits for its answers.

    Linux ends a child with the thread that started it, so that thread must be the worker's own.
    """

    def __init__(self, spec: WorkerSpec, log: Path) -> None:
        self.spec, self.is_new = spec, True
        self._calls = SerialExecutor()
        start = partial(Child, spec.module, dict(spec.env), log, spec.cpus)
        self._child: Future[Child] = self._calls.submit(start)
        threading.Thread(target=self._calls.serve, name="throughput-worker", daemon=True).start()
        _open.add(self)

    @property
    def pid(self) -> int:
        return self._child.result().pid

    def call(
        self,
        method: str,
        *arguments: Any,
        log: Path | None = None,
        answer: Callable[[bytes], bytes] | None = None,
    ) -> Future[Any]:
        """Queue a call of a method in the process. `log` is where its errors go from then on."""

        def call_and_wait() -> Any:
            child = self._child.result()
            child.log = log or child.log
            child.send((method, arguments))
            while isinstance(message := child.receive(), Question) and answer:
                child.send_bytes(answer(message.pickled))
            return message

        return self._calls.submit(call_and_wait)

    def close(self) -> Future[Any]:
        """Kill the process. The future ends when that has gone."""
        _open.discard(self)
        with suppress(Exception):  # It may have failed to start.
            self._child.result().kill()
        gone = self._calls.submit(lambda: self._child.result().close())
        self._calls.stop()
        return gone


_lock = threading.Lock()
_open: set[WarmWorker] = set()
_idle: list[WarmWorker] = []
_timer: threading.Timer | None = None


def take_idle(specs: Sequence[WorkerSpec]) -> list[WarmWorker | None]:
    """Return an idle worker for each spec that has one, and end those that suit none."""
    with _lock:
        unsuited = [worker for worker in _idle if worker.spec not in specs]
        taken = []
        for spec in specs:
            taken.append(found := next((idle for idle in _idle if idle.spec == spec), None))
            if found:
                _idle.remove(found)
        _idle[:] = [worker for worker in _idle if worker not in unsuited]
    close_all(unsuited)
    return taken


def keep(workers: Iterable[WarmWorker]) -> None:
    """Keep workers until `IDLE_SECONDS` have passed since the latest search."""
    global _timer
    with _lock:
        for worker in workers:
            worker.is_new = False
            _idle.append(worker)
        if _timer:
            _timer.cancel()
        if _idle:
            _timer = threading.Timer(IDLE_SECONDS, close_idle)
            _timer.daemon = True
            _timer.start()


def close_idle() -> None:
    take_idle([])


def close_all(workers: Iterable[WarmWorker]) -> None:
    wait([worker.close() for worker in workers], timeout=5)


def _reset_after_fork() -> None:
    global _lock, _timer
    _lock, _timer = threading.Lock(), None
    _idle.clear()
    _open.clear()


atexit.register(lambda: close_all(list(_open)))
if hasattr(os, "register_at_fork"):
    os.register_at_fork(after_in_child=_reset_after_fork)
