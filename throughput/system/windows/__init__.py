"""Windows: affinity through psutil, and the counters of processes and of their Job Objects.

A Job Object holds a process that this package started, and all that it starts. A processor group is
up to 64 CPUs, and an affinity mask can name the CPUs of only one group.
"""

from collections.abc import Collection, Sequence
from contextlib import closing
from functools import cached_property

import mslex
import psutil
import pywintypes
import win32api
import win32con
import win32process
from msgspec.structs import replace

from throughput.records.machine import GpuSet, Machine
from throughput.system.base import NO_TOPOLOGY, SHARED_PAGES, MemoryUse, System
from throughput.system.windows import topology
from throughput.system.windows.processes import accounts_of

_NO_COUNTERS = "On Windows, thread use, waiting, context switches and stolen time are unknown."
_GROUPS = "Windows has split these CPUs into processor groups, so workers were not pinned."
_PROCESSOR_KEY = r"HARDWARE\DESCRIPTION\System\CentralProcessor\0"


class Windows(System):
    """Reads a Windows machine. Workers can be pinned only if its CPUs are one processor group."""

    knows_peak_memory = True
    counts_ended_children = True
    # To Windows, a variable that is empty is one that is not set.
    no_gpus = "-1"

    def read_machine(self, gpus: GpuSet) -> Machine:
        """Describe the hardware that this process may use, with notes on what can't be measured."""
        machine = replace(super().read_machine(gpus), model=_processor_name())
        mask = self.affinity()
        if not mask:
            return replace(machine, limitations=(_GROUPS, NO_TOPOLOGY, _NO_COUNTERS, SHARED_PAGES))
        machine = topology.with_topology(machine, topology.read_records(), mask)
        return replace(machine, can_pin=True, limitations=(_NO_COUNTERS, SHARED_PAGES))

    def affinity(self) -> tuple[int, ...] | None:
        """Return the CPUs that this process may run on, or None with several processor groups."""
        return tuple(psutil.Process().cpu_affinity()) if self._has_one_group else None

    def set_affinity(self, cpus: Collection[int]) -> None:
        if self._has_one_group:
            psutil.Process().cpu_affinity(list(cpus))

    @cached_property
    def _has_one_group(self) -> bool:
        return topology.has_one_group()

    def cpu_seconds(self, tree: Sequence[int]) -> float | None:
        """Return the CPU time of a process and its descendants. Its own id is first in `tree`.

        A process forgets the children that have ended, and only its Job Object remembers them.
        """
        accounts = accounts_of(tree[0])
        if accounts and accounts.processes > len(tree):  # Some have ended.
            return accounts.cpu_seconds or None
        return super().cpu_seconds(tree)

    def memory_use(self, pid: int) -> MemoryUse | None:
        """Return a process's peak memory, or None if it can't be read.

        The result has its resident bytes, and then an estimate of those that are its alone.
        """
        access = win32con.PROCESS_QUERY_INFORMATION | win32con.PROCESS_VM_READ
        try:
            with closing(win32api.OpenProcess(access, False, pid)) as process:
                counters = win32process.GetProcessMemoryInfo(process)
        except pywintypes.error:
            return None
        # The first includes the shared data, and the second private pages that were never touched.
        resident_bytes = counters["PeakWorkingSetSize"]
        committed_bytes = counters["PeakPagefileUsage"]
        return MemoryUse(resident_bytes, min(resident_bytes, committed_bytes))

    def quoted(self, word: str) -> str:
        """Return an argument as a user would type it in cmd.exe."""
        return str(mslex.quote(word))


def _processor_name() -> str:
    """Return the CPU's model name, from the registry."""
    with closing(win32api.RegOpenKey(win32con.HKEY_LOCAL_MACHINE, _PROCESSOR_KEY)) as key:
        return str(win32api.RegQueryValueEx(key, "ProcessorNameString")[0]).strip()
