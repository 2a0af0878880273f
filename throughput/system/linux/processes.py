"""Processes on Linux, where one is told of its parent's death and can adopt its own orphans."""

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

_PR_SET_PDEATHSIG, _PR_SET_CHILD_SUBREAPER = 1, 36


class _LinuxSession(Session):
    _lifeline: tuple[Connection, ...] = ()

    def end_with_this_process(self) -> None:
        """Hold both ends of a pipe. When either closes, the kernel kills the group."""
        self._lifeline = Pipe(duplex=False)
        for end in self._lifeline:
            fcntl.fcntl(end, fcntl.F_SETOWN, -self.leader.pid)
            fcntl.fcntl(end, fcntl.F_SETSIG, signal.SIGKILL)
            fcntl.fcntl(end, fcntl.F_SETFL, os.O_ASYNC)

    def close(self) -> None:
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
        if self.returncode is None:
            try:
                pid, status = os.waitpid(self.pid, options)
            except ChildProcessError:  # The program reaps its own children, or ignores them.
                self.returncode = 0
            else:
                self.returncode = os.waitstatus_to_exitcode(status) if pid else None
        return self.returncode


class LinuxProcesses(PosixProcesses):
    can_fork = True
    _session = _LinuxSession

    def start_program(
        self, argv: Sequence[str], env: Mapping[str, str], cpus: Collection[int]
    ) -> ProcessGroup:
        parent = os.getpid()

        def settle() -> None:
            os.sched_setaffinity(0, cpus)
            _signal_at_death_of(parent, signal.SIGKILL)

        _adopt_orphans()
        return ProcessGroup(
            subprocess.Popen(argv, stdin=subprocess.DEVNULL, env=env, preexec_fn=settle)
        )

    def follow_parent(self, parent: int) -> None:
        _signal_at_death_of(parent, signal.SIGTERM)

    def kill_descendants(self, spared: Collection[int] = ()) -> None:
        if not _has_children():
            return
        me = psutil.Process()
        # Each pass hands the next generation to this process, with anything forked meanwhile.
        while children := [child for child in me.children() if child.pid not in spared]:
            for child in children:
                with suppress(psutil.Error):
                    child.kill()
            for child in children:
                with suppress(ChildProcessError):
                    os.waitpid(child.pid, 0)

    def wait_for_any(self, groups: Collection[ProcessGroup]) -> ProcessGroup:
        by_pid = {group.leader.pid: group for group in groups}
        while True:
            pid, status = os.wait()  # This reaps the adopted orphans too.
            if group := by_pid.get(pid):
                group.leader.returncode = os.waitstatus_to_exitcode(status)
                return group

    def reap(self) -> dict[int, int]:
        ended = {}
        with suppress(ChildProcessError):
            while (child := os.waitpid(-1, os.WNOHANG))[0]:
                ended[child[0]] = os.waitstatus_to_exitcode(child[1])
        return ended

    def was_a_child_stopped(self) -> bool:
        with suppress(ChildProcessError):
            return bool(os.waitid(os.P_ALL, 0, os.WSTOPPED | os.WCONTINUED | os.WNOHANG))
        return False

    def is_safe_to_fork(self) -> bool:
        # Arrow's allocator keeps a thread, and handles forks by itself.
        has_threads = threading.active_count() > 1 or self.lasting_native_thread(("jemalloc_bg",))
        return not has_threads and not _has_children()

    def fork(self) -> int:
        parent = os.getpid()
        if not (pid := os.fork()):
            signal.signal(signal.SIGTERM, signal.SIG_DFL)
            os.setsid()  # A model that signals its process group must not reach the other workers.
            _signal_at_death_of(parent, signal.SIGKILL)
        return pid

    def fork_group(self, run: Callable[[], NoReturn]) -> ProcessGroup:
        parent = os.getpid()
        group = None
        try:
            # Python warns of any other thread. The caller has found those to be harmless.
            ignoring = warnings.catch_warnings(action="ignore", category=DeprecationWarning)
            with _ctrl_c_deferred(), ignoring:
                if pid := os.fork():
                    group = _LinuxSession(cast("subprocess.Popen[bytes]", _Forked(pid)))
            if group:
                return group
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
        pythons = {str(thread.native_id) for thread in threading.enumerate()}
        tasks = (task for task in Path("/proc/self/task").iterdir() if task.name not in pythons)
        names = [name for task in tasks if (name := read_text(task / "comm"))]
        # A thread that runs Python but was not started by `threading` has no known id.
        unlisted = len(sys._current_frames()) - len(pythons)
        for _ in range(unlisted):
            with suppress(ValueError):
                names.remove(read_text(Path("/proc/self/comm")) or "")
        return names

    def lasting_native_thread(self, harmless: tuple[str, ...]) -> str | None:
        def find() -> str | None:
            return next((n for n in self.native_threads() if not n.startswith(harmless)), None)

        if not find():
            return None
        self.fork_group(lambda: os._exit(0)).close()  # OpenBLAS stops its own threads at a fork.
        return find()

    def has_connections(self) -> bool:
        if any(own.laddr or own.raddr for own in psutil.Process().net_connections("all")):
            return True
        return any(
            stat.S_ISREG(status.st_mode) and status.st_nlink and flags & os.O_RDWR
            for _, status, flags in _open_files()
        )

    def detach_files(self, kept: Collection[int]) -> None:
        """A file that is only written to stays shared, so that the lines of a log all arrive."""
        files = [file for file in _open_files() if file[0] not in kept]
        with Path(os.devnull).open("r+b") as nothing:
            os.dup2(nothing.fileno(), 0)
            for descriptor, status, flags in files:
                if stat.S_ISSOCK(status.st_mode) or stat.S_ISFIFO(status.st_mode):
                    # Its number stays taken, or the object that holds it might reach another file.
                    os.dup2(nothing.fileno(), descriptor, inheritable=False)
                elif stat.S_ISREG(status.st_mode) and not flags & os.O_WRONLY:
                    _open_anew(descriptor, flags, otherwise=nothing.fileno())


@contextmanager
def _ctrl_c_deferred() -> Iterator[None]:
    """Python runs hooks at a fork and ignores their errors, so an interrupt would be lost there."""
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
    try:
        own = os.open(f"/proc/self/fd/{descriptor}", flags & (os.O_ACCMODE | os.O_APPEND))
    except OSError:
        os.dup2(otherwise, descriptor, inheritable=False)
        return
    with suppress(OSError):  # Some files of the kernel have no position.
        os.lseek(own, os.lseek(descriptor, 0, os.SEEK_CUR), os.SEEK_SET)
    os.dup2(own, descriptor, inheritable=False)
    os.close(own)


def _adopt_orphans() -> None:
    C_LIBRARY.prctl(_PR_SET_CHILD_SUBREAPER, 1, 0, 0, 0)


def _signal_at_death_of(parent: int, number: signal.Signals) -> None:
    _adopt_orphans()
    C_LIBRARY.prctl(_PR_SET_PDEATHSIG, int(number), 0, 0, 0)
    if os.getppid() != parent:
        os.kill(os.getpid(), number)


def _has_children() -> bool:
    """Ask the kernel, which is far quicker than a search of all processes."""
    try:
        os.waitid(os.P_ALL, 0, os.WEXITED | os.WNOHANG | os.WNOWAIT)
    except ChildProcessError:
        return False
    return True
