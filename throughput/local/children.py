"""Starts this package's own processes, and makes sure that none outlives the one that started it.

Every child is a subreaper and is told of its parent's death. Whichever process of the chain
caller > host > fork_server > worker is killed, its neighbours in the chain end what is below it.
"""

import ctypes
import json
import os
import signal
import subprocess
import sys
from collections.abc import Callable, Collection, Mapping
from contextlib import suppress
from importlib import import_module
from multiprocessing.connection import Connection, Pipe
from pathlib import Path
from typing import Any, NoReturn

import psutil

from throughput.workloads.endings import describe_exit, tail

# `-c` leaves the user's main script alone, so that it needs no `__main__` guard. The import path
# goes as an argument because PYTHONPATH would leak into a `command` workload's own interpreter.
_BOOT = (
    "import json, sys; sys.path[:] = json.loads(sys.argv[1]); "
    "from throughput.local.children import boot; boot(*sys.argv[2:])"
)
_PR_SET_PDEATHSIG, _PR_SET_CHILD_SUBREAPER = 1, 36

# Run, in order, when this process is told to end.
exit_handlers: list[Callable[[], object]] = []


class ChildEnded(Exception):
    """The message finishes the sentence "The process ..."."""


class Child:
    """A process that runs `main(connection)` of a module, with its output in a log."""

    def __init__(
        self, module: str, env: Mapping[str, str], log: Path, keep_fds: Collection[int] = ()
    ) -> None:
        self._log = log
        self._connection, theirs = Pipe()
        arguments = [module, str(theirs.fileno()), str(os.getpid())]
        path = json.dumps([str(Path(entry).absolute()) for entry in sys.path])
        with theirs, log.open("a+b") as output:
            self._process = subprocess.Popen(
                [sys.executable, "-P", "-c", _BOOT, path, *arguments],
                stdin=subprocess.DEVNULL,
                stdout=output,
                stderr=output,
                env=env,
                pass_fds=(theirs.fileno(), *keep_fds),
                start_new_session=True,  # Ctrl-C reaches the caller alone, which then cleans up.
            )
        self.pid = self._process.pid

    def send(self, message: object) -> None:
        with suppress(OSError):  # `receive` says what became of it.
            self._connection.send(message)

    def receive(self, timeout_seconds: float | None = None) -> Any:
        try:
            if not self._connection.poll(timeout_seconds):
                raise ChildEnded(f"gave no answer in {timeout_seconds:g} s")
            return self._connection.recv()
        except (EOFError, OSError):
            self.close()
            raise ChildEnded(epitaph(self._process.returncode, self._log)) from None

    def ask(self, message: object) -> Any:
        self.send(message)
        return self.receive()

    def terminate(self) -> None:
        self._process.terminate()

    def close(self) -> None:
        self._connection.close()
        self.terminate()
        try:
            self._process.wait(5)
        except subprocess.TimeoutExpired:
            os.killpg(self.pid, signal.SIGKILL)
            self._process.wait()


def epitaph(status: int, log: Path) -> str:
    """Say how a process ended, with the end of its output."""
    with suppress(OSError), log.open("rb") as file:
        if words := tail(file):
            return f"{describe_exit(status)}; its output ends: {words}"
    return describe_exit(status)


def boot(module: str, fd: str, parent: str) -> NoReturn:
    """The first thing that a child runs."""
    del sys.argv[1:]  # A user's module may parse these when it is imported.
    signal.signal(signal.SIGTERM, lambda *_: end())
    follow_parent(int(parent), signal.SIGTERM)
    os.set_inheritable(int(fd), False)
    try:
        import_module(module).main(Connection(int(fd)))
    except (EOFError, ConnectionError):
        pass  # The parent has gone.
    except BaseException:
        sys.excepthook(*sys.exc_info())
        end(1)
    end()


def follow_parent(parent: int, signal_number: int) -> None:
    """Adopt orphaned descendants, and get a signal when the parent dies. Both need Linux."""
    if sys.platform == "linux":
        libc = ctypes.CDLL(None)
        libc.prctl(_PR_SET_CHILD_SUBREAPER, 1, 0, 0, 0)
        libc.prctl(_PR_SET_PDEATHSIG, int(signal_number), 0, 0, 0)
    if os.getppid() != parent:
        os.kill(os.getpid(), signal_number)


def end(status: int = 0) -> NoReturn:
    signal.signal(signal.SIGTERM, signal.SIG_IGN)
    try:
        kill_descendants()
        for act in exit_handlers:
            act()
    finally:
        os._exit(status)


def kill_descendants(spared: Collection[int] = ()) -> None:
    """Kill and reap everything below this process, except `spared` children and their own."""
    me = psutil.Process()
    # Each pass hands the next generation to this process, with anything forked meanwhile.
    while heads := [child for child in me.children() if child.pid not in spared]:
        for head in heads:
            with suppress(psutil.Error):
                # Where orphans are not adopted, this is the last moment to find them.
                for process in [head, *([] if sys.platform == "linux" else head.children(True))]:
                    process.kill()
        for head in heads:
            with suppress(ChildProcessError):
                os.waitpid(head.pid, 0)
