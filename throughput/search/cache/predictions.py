"""One fit's predictions in the cache, as a NumPy archive. That has a checksum, and no pickle."""

from contextlib import suppress
from pathlib import Path
from typing import Any, NamedTuple
from uuid import uuid4
from zipfile import BadZipFile

import numpy as np

from throughput.store import open_private


class SavedPredictions(NamedTuple):
    """Names the archive that has one fit's predictions, and says how to restore their form.

    With `is_list`, they were a list with an array for each target. With `has_objects`, their text
    was in arrays of Python objects.
    """

    file: str
    is_list: bool
    has_objects: bool

    def load(self, folder: Path) -> Any:
        """Read the predictions from a folder, or return None if the file is missing or damaged."""
        with (
            suppress(OSError, ValueError, EOFError, BadZipFile),
            (folder / self.file).open("rb") as file,
        ):
            arrays = list(np.load(file).values())
            if self.has_objects:
                arrays = [array.astype(object) for array in arrays]
            return arrays if self.is_list else arrays[0]
        return None


def save_predictions(predictions: Any, folder: Path) -> SavedPredictions | None:
    """Write predictions to a new archive. Return None if they would not come back unchanged."""
    is_list = isinstance(predictions, list)
    arrays = predictions if is_list else [predictions]
    if any(type(array) is not np.ndarray for array in arrays):
        return None
    has_objects = any(array.dtype == object for array in arrays)
    if has_objects and not all(type(value) is str for array in arrays for value in array.flat):
        return None

    name = f"{uuid4().hex}.npz"
    with open_private(folder / name, "wb") as file:
        if has_objects:
            arrays = [array.astype(str) for array in arrays]
        np.savez(file, *arrays)
    return SavedPredictions(name, is_list, has_objects)
