"""Runs commands from a worker that is not this package's own, and so has no fork_server over it."""

import os
import signal
import subprocess
import sys
from collections.abc import Mapping, Sequence
from contextlib import suppress
from contextvars import ContextVar
from threading import Lock
from typing import Any

from throughput.machine.environment import THREAD_COUNT_VARIABLES
from throughput.units import duration

# It reads each process group as it starts and again as it ends, and kills the rest when its input
# closes. That also happens when the worker is killed.
_GUARD = """
import contextlib, os, sys
groups = set()
for line in sys.stdin:
    groups ^= {int(line)}
for group in groups:
    with contextlib.suppress(OSError):
        os.killpg(group, 9)
"""


class Supervision:
    """Gives a command its variables, and ends its process group with it."""

    def __init__(self, env: Mapping[str, str], threads: int, timeout_seconds: float) -> None:
        self._env = dict(env) | dict.fromkeys(THREAD_COUNT_VARIABLES, str(threads))
        self._timeout_seconds = timeout_seconds or None
        self._guard: subprocess.Popen[bytes] | None = None
        self._lock, self._abandoned = Lock(), False

    def call(self, argv: Sequence[str], **options: Any) -> int:
        """As `subprocess.call`."""
        with subprocess.Popen(argv, env=self._env, process_group=0, **options) as process:
            try:
                guarded = self._tell_guard(process.pid)
                return process.wait(self._timeout_seconds if guarded else 0)
            except subprocess.TimeoutExpired as error:
                raise TimeoutError(
                    f"it ran past its timeout of {duration(error.timeout)}"
                ) from None
            finally:
                with suppress(ProcessLookupError, PermissionError):
                    os.killpg(process.pid, signal.SIGKILL)
                self._tell_guard(process.pid)

    def abandon(self) -> None:
        """End the commands that are running, and any that are started from now on."""
        with self._lock:
            self._abandoned = True
            if self._guard:
                self._guard.communicate()

    def _tell_guard(self, group: int) -> bool:
        with self._lock:
            if self._abandoned:
                return False
            self._guard = self._guard or subprocess.Popen(
                [sys.executable, "-I", "-S", "-c", _GUARD],
                0,
                stdin=subprocess.PIPE,
                process_group=0,
            )
            assert self._guard.stdin
            self._guard.stdin.write(b"%d\n" % group)
            return True


supervision: ContextVar[Supervision | None] = ContextVar("supervision", default=None)
