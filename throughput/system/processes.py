"""How the package starts processes, and makes sure that they end, on any operating system.

A worker is a process that trains models. The methods about forks do their work only where
`can_fork` is set, which is on Linux.
"""

import signal
import subprocess
import threading
from abc import ABC, abstractmethod
from collections.abc import Callable, Collection, Iterator, Mapping, Sequence
from contextlib import contextmanager, suppress
from multiprocessing.connection import Connection
from socket import socket
from time import sleep
from typing import IO, NoReturn

import psutil

GRACE_SECONDS = 5
_POLL_SECONDS = 0.002


class ProcessGroup:
    """A process that has been started, with those that it starts in its turn."""

    def __init__(self, leader: "subprocess.Popen[bytes]") -> None:
        self.leader = leader

    def terminate(self) -> None:
        """Ask the leader to end."""
        self.leader.terminate()

    def kill(self) -> None:
        """End the group at once. Any thread may call this."""
        self.leader.kill()

    def end_with_this_process(self) -> None:
        """Have the group killed when this process dies, even if its leader is busy."""

    def wind_down(self) -> None:
        """Kill the leader, and give the others a moment to end and tidy up by themselves."""

    def close(self) -> None:
        """Kill what is left of the group, and wait until it has gone."""
        self.kill()
        self.leader.wait()


class Processes(ABC):
    """Starts processes, passes them sockets and files, and makes sure that they end.

    The methods that are not abstract suit any system, and a subclass may do better.
    """

    # Whether a process that has imported a training library can fork workers.
    can_fork = False

    @abstractmethod
    def start_python(
        self, arguments: Sequence[str], env: Mapping[str, str], output: IO[bytes], tidies_up: bool
    ) -> tuple[ProcessGroup, Connection]:
        """Start this interpreter out of Ctrl-C's reach, and return its group and a connection.

        The child is given one more argument, for `parents_connection`, and prints to `output`. If
        this process dies, a child that `tidies_up` is left to end by itself, through
        `follow_parent`.
        """

    @abstractmethod
    def parents_connection(self, argument: str) -> Connection:
        """Return the child's end of the connection that `start_python` made."""

    @abstractmethod
    def start_program(
        self, argv: Sequence[str], env: Mapping[str, str], cpus: Collection[int]
    ) -> ProcessGroup:
        """Start a user's program on some CPUs. It shares this process's terminal."""

    @abstractmethod
    def send_socket(self, connection: Connection, server: socket, pid: int) -> None:
        """Give a copy of a socket to the process at the other end, which has this id."""

    @abstractmethod
    def receive_socket(self, connection: Connection) -> socket:
        """Return the socket that the other end has sent with `send_socket`."""

    @abstractmethod
    def send_file(self, connection: Connection, file: IO[bytes], pid: int) -> None:
        """Give a copy of an open file to the process at the other end. The file needs no name."""

    @abstractmethod
    def receive_file(self, connection: Connection) -> IO[bytes]:
        """Return the file that the other end has sent with `send_file`, to read and write."""

    @abstractmethod
    def flush_c_output(self) -> None:
        """Write out what C libraries have printed.

        Otherwise a fork would print it again, or a redirection would send it to the wrong file.
        """

    def allow_many_sockets(self) -> None:  # noqa: B027 (it is optional)
        """Raise this process's limit on open files as far as it may.

        Each worker takes a few sockets.
        """

    @contextmanager
    def guarding_programs(self) -> Iterator[Mapping[str, str]]:
        """Yield variables for `start_program`, so that all it starts ends if this process dies.

        A system that needs no variables for that yields none.
        """
        yield {}

    def follow_parent(self, parent: int) -> None:
        """Have this process get SIGTERM when its parent dies, or now if that has died already."""

        def watch() -> None:
            with suppress(psutil.NoSuchProcess):
                psutil.Process(parent).wait()
            signal.raise_signal(signal.SIGTERM)

        threading.Thread(target=watch, name="parent", daemon=True).start()

    def kill_descendants(self, spared: Collection[int] = ()) -> None:
        """Kill every process below this one, except the `spared` children and their descendants."""
        doomed = []
        for child in psutil.Process().children():
            if child.pid not in spared:
                with suppress(psutil.Error):
                    doomed += [child, *child.children(recursive=True)]

        for process in doomed:
            with suppress(psutil.Error):
                process.kill()
        psutil.wait_procs(doomed, GRACE_SECONDS)

    def wait_for_any(self, groups: Collection[ProcessGroup]) -> ProcessGroup:
        """Wait until the leader of one of the groups has ended, and return that group."""
        while True:
            for group in groups:
                if group.leader.poll() is not None:
                    return group
            sleep(_POLL_SECONDS)

    def reap(self) -> dict[int, int]:
        """Return the status of each forked or adopted child that has ended, by its id.

        A system that neither forks nor adopts orphans has none.
        """
        return {}

    def was_a_child_stopped(self) -> bool:
        """Whether a child has been stopped, as by SIGSTOP, since the last call.

        A pause would spoil the timing of its models. A system that can't tell says no.
        """
        return False

    def is_safe_to_fork(self) -> bool:
        """Whether this process has no thread or child that a fork would lack."""
        return False

    def fork(self) -> int:
        """As `os.fork`, but the child has a process group of its own, and dies with its parent."""
        raise NotImplementedError

    def fork_group(self, run: Callable[[], NoReturn]) -> ProcessGroup:
        """Fork a process that calls `run`, out of Ctrl-C's reach."""
        raise NotImplementedError

    def native_threads(self) -> list[str]:
        """Name the threads of this process that are not Python's.

        A fork lacks them, and may hang on a lock that one held. A system that can't tell names
        none.
        """
        return []

    def lasting_native_thread(self, harmless: tuple[str, ...]) -> str | None:
        """Name a native thread that a fork doesn't stop, unless its name begins as `harmless`."""
        return None

    def has_connections(self) -> bool:
        """Whether this process has a socket open, or a named file that it both reads and writes.

        It may be a database's connection, which forked workers could not safely share.
        """
        return False

    def detach_files(self, kept: Collection[int]) -> None:
        """After a fork, stop sharing the parent's connections and its positions in files.

        The descriptors in `kept` are left alone.
        """
        raise NotImplementedError
