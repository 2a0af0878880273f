"""Runs commands from a worker that is not this package's own, and so has no launcher over it."""

import os
import signal
import subprocess
from collections.abc import Sequence
from contextlib import suppress
from contextvars import ContextVar
from typing import Any

from throughput.machine.environment import THREAD_COUNT_VARIABLES, worker_variables
from throughput.units import duration


class Supervision:
    """Gives a command its threads and its card, and ends its process group with it."""

    def __init__(self, threads: int, card: str | None, timeout_seconds: float) -> None:
        counts = dict.fromkeys(THREAD_COUNT_VARIABLES, str(threads))
        self._env = worker_variables(os.environ) | counts | {"CUDA_VISIBLE_DEVICES": card or ""}
        self._timeout_seconds = timeout_seconds or None
        self._groups: set[int] = set()
        self._abandoned = False

    def call(self, argv: Sequence[str], **options: Any) -> int:
        """As `subprocess.call`."""
        with subprocess.Popen(argv, env=self._env, process_group=0, **options) as process:
            self._groups.add(process.pid)
            try:
                return process.wait(0 if self._abandoned else self._timeout_seconds)
            except subprocess.TimeoutExpired as error:
                raise TimeoutError(
                    f"it ran past its timeout of {duration(error.timeout)}"
                ) from None
            finally:
                self._groups.discard(process.pid)
                _kill(process.pid)

    def abandon(self) -> None:
        """End the commands that are running, and any that are started from now on."""
        self._abandoned = True
        for group in self._groups.copy():
            _kill(group)


supervision: ContextVar[Supervision | None] = ContextVar("supervision", default=None)


def _kill(group: int) -> None:
    with suppress(ProcessLookupError, PermissionError):
        os.killpg(group, signal.SIGKILL)
