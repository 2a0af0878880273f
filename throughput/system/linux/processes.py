"""Processes on Linux, where one is told of its parent's death and can adopt its own orphans."""

import os
import signal
import subprocess
from collections.abc import Collection, Mapping, Sequence
from contextlib import suppress
from pathlib import Path

import psutil

from throughput.system.linux.kernel_files import read_text
from throughput.system.posix import C_LIBRARY, PosixProcesses
from throughput.system.processes import ProcessGroup

_PR_SET_PDEATHSIG, _PR_SET_CHILD_SUBREAPER = 1, 36


class LinuxProcesses(PosixProcesses):
    can_fork = True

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
        if not (pid := os.fork()):  # OpenBLAS stops its own threads at the first fork.
            os._exit(0)
        os.waitpid(pid, 0)
        names = [read_text(path) for path in Path("/proc/self/task").glob("*/comm")]
        # Arrow's allocator keeps a thread, and handles forks by itself.
        return not _has_children() and sum(name != "jemalloc_bg_thd" for name in names) == 1

    def fork(self) -> int:
        parent = os.getpid()
        if not (pid := os.fork()):
            signal.signal(signal.SIGTERM, signal.SIG_DFL)
            os.setsid()  # A model that signals its process group must not reach the other workers.
            _signal_at_death_of(parent, signal.SIGKILL)
        return pid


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
