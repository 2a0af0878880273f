"""Notices when this process was not running: stopped by a signal, frozen, or suspended."""

from threading import Thread
from time import sleep, time

_BEAT_SECONDS = 0.1


class PauseDetector:
    """A thread sleeps briefly again and again, and keeps the most by which it overslept.

    It reads the wall clock, because the monotonic one stands still during a suspend.
    """

    def __init__(self) -> None:
        self.restart()
        Thread(target=self._beat, name="pauses", daemon=True).start()

    def restart(self) -> None:
        self._last_beat, self._longest = time(), 0.0

    @property
    def longest_seconds(self) -> float:
        """The longest pause since `restart`, even if the thread has yet to wake from it."""
        return max(time() - self._last_beat - _BEAT_SECONDS, self._longest)

    def _beat(self) -> None:
        while True:
            sleep(_BEAT_SECONDS)
            self._longest = self.longest_seconds
            self._last_beat = time()
