"""What Linux and macOS have in common. macOS has nothing else.

A group's `leader` is the process that was started. `Telemetry` is the record of what was counted
while models were timed.
"""

import ctypes
import os
import resource
import signal
import subprocess
import sys
from collections.abc import Collection, Iterator, Mapping, Sequence
from contextlib import contextmanager, suppress
from multiprocessing.connection import Connection, Pipe
from multiprocessing.reduction import recv_handle, send_handle
from pathlib import Path
from socket import socket
from time import monotonic, sleep
from typing import IO
from uuid import uuid4

import psutil

from throughput.system.base import System
from throughput.system.processes import Processes, ProcessGroup

C_LIBRARY = ctypes.CDLL(None)
_TIDYING_SECONDS = 1
# The name of each counter in `Telemetry`, and its field in what `getrusage` returns.
_USAGE = {
    "voluntary_switches": "ru_nvcsw",
    "involuntary_switches": "ru_nivcsw",
    "minor_faults": "ru_minflt",
    "major_faults": "ru_majflt",
}


class Posix(System):
    """Reads what Linux and macOS both offer: a process's resource use and its limits."""

    def own_usage(self) -> dict[str, int]:
        """Return this process's context switches and page faults, by their names in `Telemetry`.

        They include all its threads, and the children that have been waited for.
        """
        process = resource.getrusage(resource.RUSAGE_SELF)
        children = resource.getrusage(resource.RUSAGE_CHILDREN)
        return {
            name: getattr(process, field) + getattr(children, field)
            for name, field in _USAGE.items()
        }

    def address_space_left(self) -> int | None:
        """Return the bytes that `ulimit -v` still lets this process map, or None if unlimited."""
        limit = resource.getrlimit(resource.RLIMIT_AS)[0]
        if limit == resource.RLIM_INFINITY:
            return None
        return max(0, limit - psutil.Process().memory_info().vms)


class Session(ProcessGroup):
    """A process group whose leader was given a session of its own, so one signal reaches all."""

    def kill(self) -> None:
        if self.leader.returncode is None:  # Otherwise its id may be another's by now.
            self._kill_group()

    def wind_down(self) -> None:
        """Kill the leader, and send the others SIGTERM until they have gone or a moment has passed.

        joblib's tracker outlives SIGTERM, to remove the shared memory of those that don't.
        """
        self.leader.kill()
        self.leader.wait()
        deadline = monotonic() + _TIDYING_SECONDS
        with suppress(ProcessLookupError, PermissionError):
            while monotonic() < deadline:
                os.killpg(self.leader.pid, signal.SIGTERM)
                sleep(0.01)

    def close(self) -> None:
        """Kill what is left of the group, even if its leader has ended, and wait for the leader."""
        self._kill_group()
        self.leader.wait()

    def _kill_group(self) -> None:
        with suppress(ProcessLookupError, PermissionError):
            os.killpg(self.leader.pid, signal.SIGKILL)


class PosixProcesses(Processes):
    """Starts and ends processes in the ways that Linux and macOS share."""

    _session = Session

    def start_python(
        self, arguments: Sequence[str], env: Mapping[str, str], output: IO[bytes], tidies_up: bool
    ) -> tuple[ProcessGroup, Connection]:
        """Start this interpreter out of Ctrl-C's reach, and return its group and a connection.

        The child prints to `output`, and its last argument is for `parents_connection`. `tidies_up`
        says that it ends by itself if this process dies, which matters only on Windows.
        """
        connection, childs_end = Pipe()
        with childs_end:
            leader = subprocess.Popen(
                [sys.executable, *arguments, str(childs_end.fileno())],
                stdin=subprocess.DEVNULL,
                stdout=output,
                stderr=output,
                env=env,
                pass_fds=[childs_end.fileno()],
                start_new_session=True,
            )
        return self._session(leader), connection

    def parents_connection(self, argument: str) -> Connection:
        """In a child of `start_python`, return the connection that its last argument names.

        The programs that the child starts must not inherit it, or they would hold it open.
        """
        os.set_inheritable(int(argument), False)
        return Connection(int(argument))

    def start_program(
        self, argv: Sequence[str], env: Mapping[str, str], cpus: Collection[int]
    ) -> ProcessGroup:
        """Start a user's program on this terminal. `cpus` is unused, since macOS has no pinning."""
        return ProcessGroup(subprocess.Popen(argv, stdin=subprocess.DEVNULL, env=env))

    @contextmanager
    def guarding_programs(self) -> Iterator[Mapping[str, str]]:
        """Yield a variable that marks programs, so that they are killed if this process dies.

        A guard process waits for a pipe from this one to close, and then kills all that have the
        variable. A process group of their own would take them out of reach of Ctrl-C and Ctrl-Z.
        """
        variable = f"THROUGHPUT_RUN_{uuid4().hex}"
        script = Path(__file__).with_name("orphans.py")
        kill_command = [sys.executable, "-P", str(script), variable]
        guard = subprocess.Popen(
            ["/bin/sh", "-c", 'read -r _; exec "$@"', "guard", *kill_command],
            stdin=subprocess.PIPE,
            stdout=subprocess.DEVNULL,
            stderr=subprocess.DEVNULL,
            start_new_session=True,
        )
        with guard:
            try:
                yield {variable: "1"}
            finally:
                guard.kill()

    def send_socket(self, connection: Connection, server: socket, pid: int) -> None:
        """Give a copy of a socket to the process at the other end, whose id is `pid`."""
        send_handle(connection, server.fileno(), pid)

    def receive_socket(self, connection: Connection) -> socket:
        """Return the socket that the other end has sent with `send_socket`."""
        return socket(fileno=recv_handle(connection))

    def send_file(self, connection: Connection, file: IO[bytes], pid: int) -> None:
        """Give a copy of an open file to the process at the other end, whose id is `pid`."""
        send_handle(connection, file.fileno(), pid)

    def receive_file(self, connection: Connection) -> IO[bytes]:
        """Return the file that the other end has sent with `send_file`, to read and write."""
        return os.fdopen(recv_handle(connection), "r+b", buffering=0)

    def flush_c_output(self) -> None:
        """Write out what C libraries have printed, as is needed before a fork or a redirection."""
        C_LIBRARY.fflush(None)

    def allow_many_sockets(self) -> None:
        """Raise the limit on open files as far as it may go, since each worker takes a few."""
        with suppress(ValueError, OSError):
            max_files = resource.getrlimit(resource.RLIMIT_NOFILE)[1]
            resource.setrlimit(resource.RLIMIT_NOFILE, (max_files, max_files))
