"""Processes on Linux, where one is told of its parent's death and can adopt its own orphans.

A `ProcessGroup` is a started process, its `leader`, with those that it starts. A worker is a forked
process that trains models. A native thread is one that a C library started: a fork lacks it, and
may hang on a lock that it held.
"""

import fcntl
import math
import os
import signal
import stat
import subprocess
import sys
import threading
import warnings
from collections.abc import Callable, Collection, Iterator, Mapping, Sequence
from contextlib import contextmanager, suppress
from multiprocessing.connection import Connection, Pipe
from pathlib import Path
from time import monotonic, sleep
from typing import NoReturn, cast

import psutil

from throughput.system.linux.kernel_files import read_text
from throughput.system.posix import C_LIBRARY, PosixProcesses, Session
from throughput.system.processes import ProcessGroup

# Options of the `prctl` system call.
_PR_SET_PDEATHSIG = 1
_PR_SET_CHILD_SUBREAPER = 36


class _LinuxSession(Session):
    """A process group that the kernel can be made to kill when this process dies."""

    _lifeline: tuple[Connection, ...] = ()

    def end_with_this_process(self) -> None:
        """Have the kernel kill the group when this process dies.

        This process holds both ends of a pipe, and the closing of either sends the group SIGKILL.
        """
        self._lifeline = Pipe(duplex=False)
        for end in self._lifeline:
            fcntl.fcntl(end, fcntl.F_SETOWN, -self.leader.pid)
            fcntl.fcntl(end, fcntl.F_SETSIG, signal.SIGKILL)
            fcntl.fcntl(end, fcntl.F_SETFL, os.O_ASYNC)

    def close(self) -> None:
        """Kill the group, wait for its leader, and close the pipe that tied it to this process."""
        self.leader.kill()  # A process that has only just been forked has no group yet.
        super().close()
        for end in self._lifeline:
            end.close()


class _Forked:
    """The part of `subprocess.Popen` that a process group needs, for a forked process."""

    def __init__(self, pid: int) -> None:
        self.pid = pid
        self.returncode: int | None = None

    def poll(self) -> int | None:
        return self._reap(os.WNOHANG)

    def wait(self, timeout: float = math.inf) -> int | None:
        """Wait for the process to end, and return its status. As in `Popen`, a timeout raises."""
        deadline = monotonic() + timeout
        while timeout < math.inf and self.poll() is None:
            if monotonic() > deadline:
                raise subprocess.TimeoutExpired("a forked process", timeout)
            sleep(0.001)
        return self._reap(0)

    def kill(self) -> None:
        if self.poll() is None:
            os.kill(self.pid, signal.SIGKILL)

    def _reap(self, options: int) -> int | None:
        """Return the exit status, or None if the process still runs. `options` are `waitpid`'s."""
        if self.returncode is None:
            try:
                pid, status = os.waitpid(self.pid, options)
            except ChildProcessError:  # The program reaps its own children, or ignores them.
                self.returncode = 0
            else:
                self.returncode = os.waitstatus_to_exitcode(status) if pid else None
        return self.returncode


class LinuxProcesses(PosixProcesses):
    """Starts, forks and ends processes on Linux."""

    can_fork = True
    _session = _LinuxSession

    def start_program(
        self, argv: Sequence[str], env: Mapping[str, str], cpus: Collection[int]
    ) -> ProcessGroup:
        """Start a user's program on these CPUs. It is killed if this process dies."""
        parent = os.getpid()

        def set_up_child() -> None:
            os.sched_setaffinity(0, cpus)
            _signal_at_death_of(parent, signal.SIGKILL)

        _adopt_orphans()
        leader = subprocess.Popen(argv, stdin=subprocess.DEVNULL, env=env, preexec_fn=set_up_child)
        return ProcessGroup(leader)

    def follow_parent(self, parent: int) -> None:
        """Have this process get SIGTERM when its parent dies, so that it can tidy up and end."""
        _signal_at_death_of(parent, signal.SIGTERM)

    def kill_descendants(self, spared: Collection[int] = ()) -> None:
        """Kill every process below this one, except the `spared` children and their descendants."""
        if not _has_children():
            return
        this_process = psutil.Process()
        # Each pass hands the next generation to this process, with anything forked meanwhile.
        while children := [child for child in this_process.children() if child.pid not in spared]:
            for child in children:
                with suppress(psutil.Error):
                    child.kill()
            for child in children:
                with suppress(ChildProcessError):
                    os.waitpid(child.pid, 0)

    def wait_for_any(self, groups: Collection[ProcessGroup]) -> ProcessGroup:
        """Wait until the leader of one of the groups has ended, and return that group."""
        by_pid = {group.leader.pid: group for group in groups}
        while True:
            pid, status = os.wait()  # This reaps the adopted orphans too.
            group = by_pid.get(pid)
            if group:
                group.leader.returncode = os.waitstatus_to_exitcode(status)
                return group

    def reap(self) -> dict[int, int]:
        """Collect the children that have ended, without waiting, and return each one's status."""
        ended = {}
        with suppress(ChildProcessError):  # There are no children left.
            while True:
                pid, status = os.waitpid(-1, os.WNOHANG)
                if not pid:
                    break
                ended[pid] = os.waitstatus_to_exitcode(status)
        return ended

    def was_a_child_stopped(self) -> bool:
        """Whether a child has been paused or resumed, as by SIGSTOP, since the last call.

        A pause would spoil the timing of its models.
        """
        with suppress(ChildProcessError):
            return bool(os.waitid(os.P_ALL, 0, os.WSTOPPED | os.WCONTINUED | os.WNOHANG))
        return False

    def is_safe_to_fork(self) -> bool:
        """Whether this process has no thread or child that a fork would lack."""
        if threading.active_count() > 1:
            return False
        # Arrow's allocator keeps a thread, and handles forks by itself.
        if self.lasting_native_thread(harmless=("jemalloc_bg",)):
            return False
        return not _has_children()

    def fork(self) -> int:
        """As `os.fork`, but the child has a session of its own, and dies with its parent."""
        parent = os.getpid()
        pid = os.fork()
        if pid == 0:
            signal.signal(signal.SIGTERM, signal.SIG_DFL)
            os.setsid()  # A model that signals its process group must not reach the other workers.
            _signal_at_death_of(parent, signal.SIGKILL)
        return pid

    def fork_group(self, run: Callable[[], NoReturn]) -> ProcessGroup:
        """Fork a process that calls `run` in a session of its own, and return its group."""
        parent = os.getpid()
        group = None
        try:
            # Python warns of any other thread. The caller has found those to be harmless.
            without_warning = warnings.catch_warnings(action="ignore", category=DeprecationWarning)
            with _ctrl_c_deferred(), without_warning:
                pid = os.fork()
                if pid:
                    group = _LinuxSession(cast("subprocess.Popen[bytes]", _Forked(pid)))
            if group:
                return group

            # Only the child gets here.
            os.setsid()
            signal.signal(signal.SIGTERM, signal.SIG_DFL)
            run()
        except BaseException:
            if group:
                group.close()
            raise
        finally:
            if os.getpid() != parent:  # No error may take the child back into the parent's code.
                os._exit(1)

    def native_threads(self) -> list[str]:
        """Name the threads of this process that are not Python's, from /proc."""
        python_ids = {str(thread.native_id) for thread in threading.enumerate()}
        names = []
        for task in Path("/proc/self/task").iterdir():
            if task.name not in python_ids:
                name = read_text(task / "comm")
                if name:
                    names.append(name)

        # A thread that runs Python but was not started by `threading` has no known id. It is
        # taken to be one that bears the process's own name.
        unlisted_python_threads = len(sys._current_frames()) - len(python_ids)
        for _ in range(unlisted_python_threads):
            with suppress(ValueError):
                names.remove(read_text("/proc/self/comm"))
        return names

    def lasting_native_thread(self, harmless: tuple[str, ...]) -> str | None:
        """Name a native thread that outlasts a trial fork, unless its name begins as `harmless`."""

        def first_harmful() -> str | None:
            harmful = (name for name in self.native_threads() if not name.startswith(harmless))
            return next(harmful, None)

        if not first_harmful():
            return None
        self.fork_group(lambda: os._exit(0)).close()  # OpenBLAS stops its own threads at a fork.
        return first_harmful()

    def has_connections(self) -> bool:
        """Whether this process has a socket open, or a named file that it both reads and writes.

        It may be a database's connection, which forked workers could not safely share.
        """
        sockets = psutil.Process().net_connections("all")
        if any(socket.laddr or socket.raddr for socket in sockets):
            return True
        for _, status, flags in _open_files():
            is_named_file = stat.S_ISREG(status.st_mode) and status.st_nlink
            if is_named_file and flags & os.O_RDWR:
                return True
        return False

    def detach_files(self, kept: Collection[int]) -> None:
        """After a fork, stop sharing the parent's stdin, sockets, pipes and positions in files.

        The descriptors in `kept` are left alone. A file that is only written to stays shared, so
        that the lines of a log all arrive.
        """
        files = list(_open_files())
        with Path(os.devnull).open("r+b") as nothing:
            os.dup2(nothing.fileno(), 0)
            for descriptor, status, flags in files:
                if descriptor in kept:
                    continue
                if stat.S_ISSOCK(status.st_mode) or stat.S_ISFIFO(status.st_mode):
                    # Its number stays taken, or the object that holds it might reach another file.
                    os.dup2(nothing.fileno(), descriptor, inheritable=False)
                elif stat.S_ISREG(status.st_mode) and not flags & os.O_WRONLY:
                    _open_anew(descriptor, flags, otherwise=nothing.fileno())


@contextmanager
def _ctrl_c_deferred() -> Iterator[None]:
    """Hold back Ctrl-C until the block has ended.

    Python runs hooks at a fork and ignores their errors, so an interrupt would be lost there.
    """
    handler = signal.getsignal(signal.SIGINT)
    if threading.current_thread() is not threading.main_thread() or not callable(handler):
        yield
        return
    interrupts = []
    signal.signal(signal.SIGINT, lambda *_: interrupts.append(True))
    try:
        yield
    finally:
        signal.signal(signal.SIGINT, handler)
        if interrupts:
            signal.raise_signal(signal.SIGINT)


def _open_files() -> Iterator[tuple[int, os.stat_result, int]]:
    """Yield each descriptor beyond the three standard ones, with its status and its flags."""
    for descriptor in map(int, os.listdir("/proc/self/fd")):  # noqa: PTH208
        with suppress(OSError):  # It has been closed, as the listing's own has.
            if descriptor > 2:
                yield descriptor, os.fstat(descriptor), fcntl.fcntl(descriptor, fcntl.F_GETFL)


def _open_anew(descriptor: int, flags: int, otherwise: int) -> None:
    """Reopen a file under the same descriptor, so that its position is no longer the parent's.

    If the file can't be opened again, the descriptor becomes a copy of `otherwise`.
    """
    try:
        reopened = os.open(f"/proc/self/fd/{descriptor}", flags & (os.O_ACCMODE | os.O_APPEND))
    except OSError:
        os.dup2(otherwise, descriptor, inheritable=False)
        return
    with suppress(OSError):  # Some files of the kernel have no position.
        position = os.lseek(descriptor, 0, os.SEEK_CUR)
        os.lseek(reopened, position, os.SEEK_SET)
    os.dup2(reopened, descriptor, inheritable=False)
    os.close(reopened)


def _adopt_orphans() -> None:
    """Become the parent of any descendant whose own parent dies, so that it can still be killed."""
    C_LIBRARY.prctl(_PR_SET_CHILD_SUBREAPER, 1, 0, 0, 0)


def _signal_at_death_of(parent: int, number: signal.Signals) -> None:
    """Have this process get a signal when its `parent` dies, or now if that has died already.

    It also adopts its own orphans from now on.
    """
    _adopt_orphans()
    C_LIBRARY.prctl(_PR_SET_PDEATHSIG, int(number), 0, 0, 0)
    if os.getppid() != parent:
        os.kill(os.getpid(), number)


def _has_children() -> bool:
    """Whether this process has any child. Asking the kernel is far quicker than a search."""
    try:
        os.waitid(os.P_ALL, 0, os.WEXITED | os.WNOHANG | os.WNOWAIT)
    except ChildProcessError:
        return False
    return True
