"""The operating system, behind one interface. The rest of the package uses only `SYSTEM`."""

import sys

from throughput.system.base import System
from throughput.system.linux import Linux

SYSTEM: System = Linux() if sys.platform == "linux" else System()
