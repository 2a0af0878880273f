"""A script that kills every process whose environment has the variable that it is given.

A guard process runs it when `throughput` dies. The variable marks the user's programs that were
started, and all that they started, so that none is left running.
"""

import sys
from contextlib import suppress

import psutil


def kill_marked(variable: str) -> None:
    """Kill every process whose environment has this variable.

    The search is repeated until it finds none, since one may start another meanwhile.
    """
    while marked := _processes_with(variable):
        for process in marked:
            with suppress(psutil.Error):
                process.kill()
        psutil.wait_procs(marked, timeout=1)


def _processes_with(variable: str) -> list[psutil.Process]:
    """Return the processes whose environment can be read, and has this variable."""
    processes = psutil.process_iter(["environ"])
    return [process for process in processes if variable in (process.info["environ"] or ())]


if __name__ == "__main__":
    kill_marked(sys.argv[1])
