"""The operating system: `SYSTEM` reads the machine, and `PROCESSES` starts and ends processes.

No other package has code for a particular system.
"""

import sys

from throughput.system.base import System
from throughput.system.processes import Processes

SYSTEM: System
PROCESSES: Processes
if sys.platform == "win32":
    from throughput.system.windows import Windows
    from throughput.system.windows.processes import WindowsProcesses

    SYSTEM = Windows()
    PROCESSES = WindowsProcesses()
elif sys.platform == "linux":
    from throughput.system.linux import Linux
    from throughput.system.linux.processes import LinuxProcesses

    SYSTEM = Linux()
    PROCESSES = LinuxProcesses()
else:
    from throughput.system.posix import Posix, PosixProcesses

    SYSTEM = Posix()
    PROCESSES = PosixProcesses()
