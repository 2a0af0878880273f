"""A script that kills every process whose environment has the variable that it is given."""

import sys
from contextlib import suppress

import psutil


def kill_marked(variable: str) -> None:
    """Look again until there is none, since one may start another meanwhile."""
    while marked := [
        process
        for process in psutil.process_iter(["environ"])
        if variable in (process.info["environ"] or ())
    ]:
        for process in marked:
            with suppress(psutil.Error):
                process.kill()
        psutil.wait_procs(marked, timeout=1)


if __name__ == "__main__":
    kill_marked(sys.argv[1])
