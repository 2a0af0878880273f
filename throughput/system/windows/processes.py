"""Processes on Windows. Each is put in a Job Object, which ends it and all that it has started."""

import _winapi
import ctypes
import msvcrt
import os
import shutil
import subprocess
import sys
from collections.abc import Collection, Mapping, Sequence
from contextlib import closing, suppress
from multiprocessing.connection import Connection, Pipe, PipeConnection
from multiprocessing.reduction import DupHandle
from socket import fromshare, socket
from time import monotonic, sleep
from typing import IO, NamedTuple, cast

import psutil
import pywintypes
import win32api
import win32con
import win32job

from throughput.system.processes import GRACE_SECONDS, Processes, ProcessGroup
from throughput.system.windows.topology import has_one_group

_C_LIBRARY = ctypes.CDLL("ucrtbase")
_TICKS_PER_SECOND = 1e7


class Accounts(NamedTuple):
    """A job's totals, which include the processes that have ended."""

    processes: int
    cpu_seconds: float


def accounts_of(leader: int) -> Accounts | None:
    """Return the totals of the Job Object that the process `leader` leads, or None if none does."""
    try:
        job = win32job.OpenJobObject(win32job.JOB_OBJECT_QUERY, False, _job_name(leader))
    except pywintypes.error:
        return None
    with closing(job):
        totals = _totals(job)
    ticks = totals["TotalUserTime"] + totals["TotalKernelTime"]
    return Accounts(totals["TotalProcesses"], ticks / _TICKS_PER_SECOND)


def _job_name(leader: int) -> str:
    """Name a process's Job Object, so that other processes than its maker can open it."""
    return f"throughput-{leader}"


def _totals(job: object) -> dict[str, int]:
    """Return a Job Object's counts of processes and of CPU time, by Windows's names for them."""
    kind = win32job.JobObjectBasicAccountingInformation
    return dict(win32job.QueryInformationJobObject(job, kind))


class _Job(ProcessGroup):
    """A process group that is a Windows Job Object, which holds all that its leader starts.

    The leader must not have started any process yet. With `ends_with_this_process`, Windows kills
    the whole job when this process dies.
    """

    def __init__(self, leader: "subprocess.Popen[bytes]", ends_with_this_process: bool) -> None:
        super().__init__(leader)
        self._job = win32job.CreateJobObject(None, _job_name(leader.pid))
        if ends_with_this_process:
            kind = win32job.JobObjectExtendedLimitInformation
            limits = win32job.QueryInformationJobObject(self._job, kind)
            flags = win32job.JOB_OBJECT_LIMIT_KILL_ON_JOB_CLOSE
            limits["BasicLimitInformation"]["LimitFlags"] = flags
            win32job.SetInformationJobObject(self._job, kind, limits)
        access = win32con.PROCESS_SET_QUOTA | win32con.PROCESS_TERMINATE
        try:
            with closing(win32api.OpenProcess(access, False, leader.pid)) as process:
                win32job.AssignProcessToJobObject(self._job, process)
        except pywintypes.error as error:
            if leader.poll() is None:  # Otherwise its status will say why it ended.
                leader.kill()
                raise ctypes.WinError(error.winerror) from None

    def terminate(self) -> None:
        """Kill the job, since Windows has no gentler way to end it.

        A leader that is ending by itself is first given a moment, to keep its own status.
        """
        with suppress(subprocess.TimeoutExpired):
            self.leader.wait(0.05)
        self.kill()

    def kill(self) -> None:
        with suppress(pywintypes.error):  # Another thread may have closed it.
            win32job.TerminateJobObject(self._job, 1)

    def close(self) -> None:
        """Kill the job, wait a while for all its processes to go, and release it."""
        super().close()
        # A file can't be removed while any of them has it open.
        deadline = monotonic() + GRACE_SECONDS
        while self._job and _totals(self._job)["ActiveProcesses"] and monotonic() < deadline:
            sleep(0.005)
        self._job.close()


class _Program(_Job):
    """The job of a user's program, which shares this process's console."""

    def terminate(self) -> None:
        """Do nothing: on a shared console, Ctrl-C has already asked the program to end."""


class WindowsProcesses(Processes):
    """Starts processes on Windows, each in a Job Object of its own."""

    def start_python(
        self, arguments: Sequence[str], env: Mapping[str, str], output: IO[bytes], tidies_up: bool
    ) -> tuple[ProcessGroup, Connection]:
        # A virtual environment's python.exe only starts the real one, under another id. This is
        # how `multiprocessing` starts the real one in that environment.
        """Start this interpreter out of Ctrl-C's reach, and return its job and a connection.

        The child prints to `output`, and its last argument is for `parents_connection`. If this
        process dies, a child that `tidies_up` is left to end by itself, and any other is killed.
        """
        python: str = sys._base_executable  # type: ignore[attr-defined]
        if python != sys.executable:
            env = {**env, "__PYVENV_LAUNCHER__": sys.executable}
        connection, childs_end = Pipe()
        with childs_end:
            handle = childs_end.fileno()
            os.set_handle_inheritable(handle, True)
            leader = subprocess.Popen(
                [python, *arguments, str(handle)],
                stdin=subprocess.DEVNULL,
                stdout=output,
                stderr=output,
                env=env,
                startupinfo=subprocess.STARTUPINFO(lpAttributeList={"handle_list": [handle]}),
                creationflags=subprocess.CREATE_NEW_PROCESS_GROUP,
            )
        # It starts nothing before its first message, and ends by itself if that never comes.
        return _Job(leader, ends_with_this_process=not tidies_up), cast(Connection, connection)

    def parents_connection(self, argument: str) -> Connection:
        """In a child of `start_python`, return the connection that its last argument names.

        The programs that the child starts must not inherit it, or they would hold it open.
        """
        os.set_handle_inheritable(int(argument), False)
        return cast(Connection, PipeConnection(int(argument)))

    def start_program(
        self, argv: Sequence[str], env: Mapping[str, str], cpus: Collection[int]
    ) -> ProcessGroup:
        """Start a user's program on some CPUs. It runs only once it is pinned and in its job."""
        leader = subprocess.Popen(
            # Windows would look beside the real python.exe first, and not in the PATH.
            [shutil.which(argv[0]) or argv[0], *argv[1:]],
            stdin=subprocess.DEVNULL,
            env=env,
            creationflags=win32con.CREATE_SUSPENDED,
        )
        program = _Program(leader, ends_with_this_process=True)
        process = psutil.Process(leader.pid)
        # With over 64 CPUs there are several processor groups, and a mask can't name them all.
        if has_one_group():
            process.cpu_affinity(list(cpus))
        process.resume()
        return program

    def send_socket(self, connection: Connection, server: socket, pid: int) -> None:
        """Give a copy of a socket to the process at the other end, whose id is `pid`."""
        connection.send(server.share(pid))

    def receive_socket(self, connection: Connection) -> socket:
        return fromshare(connection.recv())

    def send_file(self, connection: Connection, file: IO[bytes], pid: int) -> None:
        # The handle of multiprocessing's `send_handle` can only be written to.
        """Give a copy of an open file to the process at the other end, whose id is `pid`."""
        access = _winapi.FILE_GENERIC_READ | _winapi.FILE_GENERIC_WRITE
        connection.send(DupHandle(msvcrt.get_osfhandle(file.fileno()), access, pid))

    def receive_file(self, connection: Connection) -> IO[bytes]:
        """Return the file that the other end has sent with `send_file`, to read and write."""
        descriptor = msvcrt.open_osfhandle(connection.recv().detach(), os.O_RDWR | os.O_BINARY)
        return os.fdopen(descriptor, "r+b", buffering=0)

    def flush_c_output(self) -> None:
        """Write out what C libraries have printed, as is needed before output is redirected."""
        _C_LIBRARY.fflush(None)
