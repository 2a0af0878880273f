"""How a process ended, and its last words."""

import os
import signal
from typing import IO

_HINTS = {"SIGKILL": "perhaps for lack of memory", "SIGALRM": "it ran past its timeout"}


def describe_exit(status: int) -> str:
    """Finish the sentence "It ...", given a status in the form that `subprocess` uses."""
    if status >= 0:
        return f"exited with status {status}"
    name = next((each.name for each in signal.Signals if each == -status), f"signal {-status}")
    hint = _HINTS.get(name) or signal.strsignal(-status)
    return f"was killed by {name} ({str(hint).lower()})"


def tail(file: IO[bytes], max_bytes: int = 800) -> str:
    file.seek(max(0, file.seek(0, os.SEEK_END) - max_bytes))
    return file.read().decode(errors="replace").strip()
