"""Starts this package's own processes, calls their methods, and makes sure that they end.

Whichever process of the chain caller > supervisor > fork server > worker is killed, all below it
end. `system.processes` has each operating system's means to that.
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
from io import TextIOWrapper
from multiprocessing.connection import Connection
from pathlib import Path
from socket import socket
from typing import IO, Any, NoReturn, cast

from throughput.errors import (
    Failure,
    InputError,
    MeasurementError,
    ProcessError,
    describe_exit,
    tail,
)
from throughput.garbage import importing_libraries
from throughput.system import PROCESSES, SYSTEM
from throughput.system.processes import GRACE_SECONDS, ProcessGroup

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

    If the process ends too soon, a ProcessError finishes the sentence "The process ...". With
    `cpus`, it is pinned before it imports the module. One that `tidies_up` has `exit_handlers`.
    """

    def __init__(
        self,
        module: str,
        env: Mapping[str, str],
        log: Path,
        cpus: Collection[int] = (),
        tidies_up: bool = False,
    ) -> None:
        self.log = log
        with log.open("a+b") as output:
            self._group, self._connection = start_module(module, env, output, cpus, tidies_up)
        self._process = self._group.leader
        self.pid = self._process.pid

    @property
    def exit_status(self) -> int | None:
        """The process's exit status, or None while it runs."""
        return self._process.poll()

    def call(self, method: str, *arguments: Any) -> Any:
        """Call a method of the object that the child has given to `serve`."""
        self.send((method, arguments))
        return self.receive()

    def send(self, message: object) -> None:
        self.send_bytes(pickle.dumps(message))

    def receive(self, timeout_seconds: float | None = None) -> Any:
        """Wait for the child's next answer, and return it or, if it is an exception, raise it."""
        return answer_from(self.receive_bytes(timeout_seconds))

    def send_bytes(self, message: bytes) -> None:
        with suppress(OSError):  # Receiving says what became of the process.
            self._connection.send_bytes(message)

    def send_socket(self, server: socket) -> None:
        """Give the child a copy of a listening socket. If it has ended, receiving says so."""
        with suppress(OSError):
            PROCESSES.send_socket(self._connection, server, self.pid)

    def receive_bytes(self, timeout_seconds: float | None = None) -> bytes:
        """Wait for the child's next message. Raise ProcessError if it ends or the time runs out."""
        try:
            if not self.has_answered(timeout_seconds):
                raise ProcessError(Failure.plain(f"gave no answer in {timeout_seconds:g} s"))
            return self._connection.recv_bytes()
        except (EOFError, OSError):
            self.close()
            raise ProcessError(exit_failure(self._process.returncode, self.log)) from None

    def has_answered(self, timeout_seconds: float | None) -> bool:
        """Wait for a message, and return whether one has come.

        With no timeout, wait for as long as the process lives, and raise EOFError if it ends.
        """
        while timeout_seconds is None and not self._connection.poll(1):
            if self._process.poll() is not None:  # What it forked holds the connection open.
                raise EOFError
        return self._connection.poll(timeout_seconds)

    def terminate(self) -> None:
        """Ask the process to end, and don't wait for it."""
        self._group.terminate()

    def kill(self) -> None:
        """End the process at once, with its process group. Any thread may call this."""
        self._group.kill()

    def close(self) -> None:
        """Ask the process to end, wait a few seconds, and kill whatever is left of its group."""
        if self._connection.closed:
            return  # Its process id may be another's by now.
        self._connection.close()
        self.terminate()
        with suppress(subprocess.TimeoutExpired):
            self._process.wait(GRACE_SECONDS)
        # This is for a child that hangs, and for what one that was killed has left running.
        self._group.close()


def start_module(
    module: str,
    env: Mapping[str, str],
    output: IO[bytes],
    cpus: Collection[int],
    tidies_up: bool = False,
) -> tuple[ProcessGroup, Connection]:
    """Start a fresh process that runs `main(connection)` of a module.

    Return its process group, and this end of the connection. All that it prints goes to `output`.
    It is pinned to `cpus`, if there are any. One that `tidies_up` has `exit_handlers` to run.
    """
    path = json.dumps([str(Path(entry).absolute()) for entry in sys.path])
    arguments = ["-P", "-c", _BOOT, path, module, str(os.getpid()), json.dumps(list(cpus))]
    return PROCESSES.start_python(arguments, env, output, tidies_up)


def answer_from(message: bytes) -> Any:
    """Return what a method returned in a child, or raise what it raised."""
    answer = pickle.loads(message)
    if isinstance(answer, Exception):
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
    """Answer the parent's calls of `target`'s methods, for as long as the parent is there.

    An expected error is sent as the answer. `when_idle` is called again and again between calls.
    """
    while True:
        while when_idle and not connection.poll(_IDLE_SECONDS):
            when_idle()
        method, arguments = connection.recv()
        try:
            answer = getattr(target, method)(*arguments)
        except (InputError, MeasurementError, OSError) as error:
            answer = error
        connection.send(answer)


def boot(module: str, parent: str, cpus: str, connection: str) -> NoReturn:
    """Set a new child process up, and run `main` of a module. `_BOOT` calls this.

    The arguments come from the command line: the parent's process id, a JSON list of the CPUs to
    pin to, and what identifies the connection to the parent.
    """
    del sys.argv[1:]  # A user's module may parse these when it is imported.
    signal.signal(signal.SIGTERM, lambda *_: end())
    PROCESSES.follow_parent(int(parent))
    own_cpus = json.loads(cpus)
    if own_cpus:
        SYSTEM.set_affinity(own_cpus)
    for stream in (sys.stdout, sys.stderr):  # The parent decodes the log, whatever the locale.
        cast(TextIOWrapper, stream).reconfigure(
            encoding="utf-8", errors="backslashreplace", newline="\n"
        )

    # This name keeps the connection open, so the parent sees its end only when the status is set.
    to_parent = PROCESSES.parents_connection(connection)
    try:
        with importing_libraries():  # This pauses the garbage collector, which slows imports.
            main = import_module(module).main
        main(to_parent)
    except (EOFError, ConnectionError):
        pass  # The parent has gone.
    except BaseException:
        sys.excepthook(*sys.exc_info())
        exit_handlers.clear()  # The parent reads the log, and then tidies up itself.
        end(1)
    end()


def send_output_to(output: IO[bytes], errors: IO[bytes]) -> None:
    """Redirect all that this process prints, from Python or from C."""
    os.dup2(output.fileno(), 1)
    os.dup2(errors.fileno(), 2)


def end(status: int = 0) -> NoReturn:
    """End this process, after killing its descendants and running `exit_handlers`."""
    signal.signal(signal.SIGTERM, signal.SIG_IGN)
    try:
        PROCESSES.kill_descendants()
        with Path(os.devnull).open("wb") as nowhere:  # Windows can't remove a log that is open.
            send_output_to(nowhere, nowhere)
        for handler in exit_handlers:
            handler()
    finally:
        os._exit(status)
