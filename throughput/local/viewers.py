"""Keeps track of the browser tabs that have the live page open.

The live page shows a run's progress, and a command waits at its end until each open tab has the
outcome. A tab makes up a name for itself. It polls with `wait=NAME` in its query, and sends
`leave=NAME` when it is closed or has shown the outcome. A broken connection says neither, since the
tab may be about to try again.
"""

import json
from contextlib import suppress
from pathlib import Path
from time import time

from throughput.store import replacing

# The file in a supervisor's scratch folder through which it and the caller hand the tabs over.
VIEWERS_FILE = "live-viewers.json"
# A tab that is open asks for news every second, but a busy machine may hold its browser up.
MAX_SILENT_SECONDS = 10
# Stands for whatever has loaded the page, and has not yet polled under a name of its own.
UNNAMED = ""


class Viewers:
    """The open tabs, and when each last asked for the page. It is false if there are none."""

    def __init__(self) -> None:
        self._seen_at: dict[str, float] = {}
        # A tab that is being closed may poll once more, and that request can come after `leave`.
        self._left: list[str] = []

    def __bool__(self) -> bool:
        return bool(self._seen_at)

    def note_request(self, polling: str | None, leaving: str | None) -> None:
        """Record a request for the page. The arguments are its `wait` and its `leave`."""
        if leaving is not None:
            self.remove(leaving)
            self._left.append(leaving)
        elif polling is None:
            self.add(UNNAMED)
        elif polling not in self._left:
            is_first_poll = polling not in self._seen_at
            self.add(polling)
            if is_first_poll:
                self.remove(UNNAMED)

    def add(self, name: str) -> None:
        self._seen_at[name] = time()

    def remove(self, name: str) -> None:
        self._seen_at.pop(name, None)

    def remove_silent(self) -> None:
        """Forget the tabs that went without a word, as when their computer was suspended."""
        oldest = time() - MAX_SILENT_SECONDS
        self._seen_at = {name: at for name, at in self._seen_at.items() if at >= oldest}

    def save(self, scratch: Path) -> None:
        """Write the tabs to a scratch folder. A full disk costs no more than a page's ending."""
        record = {"seen_at": self._seen_at, "left": self._left}
        with suppress(OSError), replacing(scratch / VIEWERS_FILE) as file:
            file.write(json.dumps(record).encode())

    def load(self, scratch: Path) -> None:
        """Take the tabs that were saved in a scratch folder, unless the folder has gone."""
        with suppress(OSError):
            record = json.loads((scratch / VIEWERS_FILE).read_bytes())
            self._seen_at = record["seen_at"]
            self._left = record["left"]
