"""Starts this package's own processes, calls their methods, and makes sure that they end.

Every child is told of its parent's death, and adopts its own orphaned descendants. So whichever
process of the chain caller > supervisor > fork server > worker is killed, all below it end.
"""

import json
import os
import pickle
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

from throughput.errors import (
    Failure,
    InputError,
    MeasurementError,
    ProcessError,
    describe_exit,
    tail,
)
from throughput.system import SYSTEM

# `-c` leaves the user's main script alone, so that it needs no `__main__` guard. The import path
# goes as an argument because PYTHONPATH would leak into a `command` workload's own interpreter.
_BOOT = (
    "import json, sys; sys.path[:] = json.loads(sys.argv[1]); "
    "from throughput.local.children import boot; boot(*sys.argv[2:])"
)
_IDLE_SECONDS = 0.2

# These are run, in order, when this process is told to end.
exit_handlers: list[Callable[[], object]] = []


class Child:
    """A process that runs `main(connection)` of a module, with its output in a log.

    If the process ends too soon, a ProcessError finishes the sentence "The process ...".
    """

    def __init__(
        self, module: str, env: Mapping[str, str], log: Path, keep_fds: Collection[int] = ()
    ) -> None:
        self.log = log
        self._connection, childs_end = Pipe()
        arguments = [module, str(childs_end.fileno()), str(os.getpid())]
        path = json.dumps([str(Path(entry).absolute()) for entry in sys.path])
        with childs_end, log.open("a+b") as output:
            self._process = subprocess.Popen(
                [sys.executable, "-P", "-c", _BOOT, path, *arguments],
                stdin=subprocess.DEVNULL,
                stdout=output,
                stderr=output,
                env=env,
                pass_fds=(childs_end.fileno(), *keep_fds),
                start_new_session=True,  # Ctrl-C reaches the caller alone, which then cleans up.
            )
        self.pid = self._process.pid

    def call(self, method: str, *arguments: Any) -> Any:
        """Call a method of the object that the child has given to `serve`."""
        self.send((method, arguments))
        return self.receive()

    def send(self, message: object) -> None:
        self.send_bytes(pickle.dumps(message))

    def receive(self, timeout_seconds: float | None = None) -> Any:
        return answer_from(self.receive_bytes(timeout_seconds))

    def send_bytes(self, message: bytes) -> None:
        with suppress(OSError):  # Receiving says what became of the process.
            self._connection.send_bytes(message)

    def receive_bytes(self, timeout_seconds: float | None = None) -> bytes:
        try:
            if not self.has_answered(timeout_seconds):
                raise ProcessError(Failure.plain(f"gave no answer in {timeout_seconds:g} s"))
            return self._connection.recv_bytes()
        except (EOFError, OSError):
            self.close()
            raise ProcessError(exit_failure(self._process.returncode, self.log)) from None

    def has_answered(self, timeout_seconds: float | None) -> bool:
        while timeout_seconds is None and not self._connection.poll(1):
            if self._process.poll() is not None:  # What it forked holds the connection open.
                raise EOFError
        return self._connection.poll(timeout_seconds)

    def terminate(self) -> None:
        self._process.terminate()

    def kill(self) -> None:
        """End it at once, with its process group. Any thread may call this."""
        if self._process.returncode is None:
            with suppress(ProcessLookupError, PermissionError):
                os.killpg(self.pid, signal.SIGKILL)

    def close(self) -> None:
        if self._connection.closed:
            return  # Its process id may be another's by now.
        self._connection.close()
        self.terminate()
        with suppress(subprocess.TimeoutExpired):
            self._process.wait(5)
        # This is for a child that hangs, and for what one that was killed has left running.
        with suppress(ProcessLookupError, PermissionError):
            os.killpg(self.pid, signal.SIGKILL)
        self._process.wait()


def answer_from(message: bytes) -> Any:
    """Return what a method returned in a child, or raise what it raised."""
    if isinstance(answer := pickle.loads(message), Exception):
        raise answer
    return answer


def exit_failure(status: int, log: Path) -> Failure:
    """Say how a process ended, with the end of its output."""
    output = ""
    with suppress(OSError), log.open("rb") as file:
        output = tail(file)
    return Failure.with_output(describe_exit(status), output)


def serve(
    connection: Connection, target: object, when_idle: Callable[[], None] | None = None
) -> NoReturn:
    """Answer the parent's calls of an object's methods, for as long as the parent is there."""
    while True:
        while when_idle and not connection.poll(_IDLE_SECONDS):
            when_idle()
        method, arguments = connection.recv()
        try:
            answer = getattr(target, method)(*arguments)
        except (InputError, MeasurementError, OSError) as error:
            answer = error
        connection.send(answer)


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
    """Get a signal when the parent dies, or now if it already has."""
    SYSTEM.follow_parent(signal_number)
    if os.getppid() != parent:
        os.kill(os.getpid(), signal_number)


def end(status: int = 0) -> NoReturn:
    signal.signal(signal.SIGTERM, signal.SIG_IGN)
    try:
        kill_descendants()
        for handler in exit_handlers:
            handler()
    finally:
        os._exit(status)


def kill_descendants(spared: Collection[int] = ()) -> None:
    """Kill and reap everything below this process, except `spared` children and their own."""
    me = psutil.Process()
    # Each pass hands the next generation to this process, with anything forked meanwhile.
    while children := [child for child in me.children() if child.pid not in spared]:
        for child in children:
            with suppress(psutil.Error):
                # Where orphans are not adopted, this is the last moment to find them.
                orphans = [] if SYSTEM.adopts_orphans else child.children(recursive=True)
                for process in (child, *orphans):
                    process.kill()
        for child in children:
            with suppress(ChildProcessError):
                os.waitpid(child.pid, 0)
