"""The part of a cache's folder that one search reads and adds to.

    FORMAT/KEY/RANDOM.jsonl     KEY is the hash of all that the search's entries have in common

Each search appends to a file of its own, so no lock is needed. `Unkeyable` means that something
can't be hashed, as it may depend on a file or the clock. The search then goes on with no cache.
"""

import logging
import os
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import Any
from uuid import uuid4

from throughput.errors import InputError, Unkeyable
from throughput.search.cache.keys import Keys
from throughput.store import open_private


class CacheFolder:
    """The subfolder of a cache for one key: earlier searches' lines, and a file for new ones.

    `common` returns what to make the key of. `own_file` is this search's file, or None if nothing
    is to be kept. `warning` begins the sentence that then says why.
    """

    def __init__(self, path: Path, format: str, common: Callable[[], Any], warning: str) -> None:
        self.path = path
        self.keys = Keys()
        self.own_file: Path | None = None
        self._indexes: list[Path] = []
        self._warning = warning
        self._has_warned = False
        try:
            path.mkdir(0o700, parents=True, exist_ok=True)
            folder = path / format / self.keys.key_for(common())
            folder.mkdir(parents=True, exist_ok=True)
            self._indexes = sorted(folder.glob("*.jsonl"), key=os.path.getmtime)
            self.own_file = folder / f"{uuid4().hex}.jsonl"
        except OSError as error:
            raise self._unusable(error) from None
        except Unkeyable as doubt:
            self.stop_keeping(str(doubt))

    def lines(self) -> Iterator[tuple[Path, bytes]]:
        """Yield each line that earlier searches wrote, with its file, the oldest first."""
        for index in self._indexes:
            try:
                content = index.read_bytes()
            except OSError as error:
                raise self._unusable(error) from None
            yield from ((index, line) for line in content.splitlines())

    def append(self, lines: bytes) -> None:
        """Add whole lines to this search's own file, if anything is being kept."""
        if lines and self.own_file:
            with open_private(self.own_file, "ab") as file:
                file.write(lines)

    def stop_keeping(self, reason: str) -> None:
        """Keep nothing more of this search, and warn of the reason."""
        self.own_file = None
        self.warn(f"{self._warning}, because {reason}.")

    def warn(self, text: str) -> None:
        """Log a warning, if it is the first of this search."""
        if not self._has_warned:
            logging.getLogger("throughput").warning(text)
        self._has_warned = True

    def _unusable(self, error: OSError) -> InputError:
        return InputError(f"cache: can't use {self.path} ({error.strerror})")
