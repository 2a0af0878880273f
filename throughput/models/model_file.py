"""Many pickled models in one file that is only appended to, and a mapping that loads them.

A model counts only once a record of its `Span` has been written elsewhere, after its bytes. So a
crash leaves at worst some bytes that nothing refers to. Each model belongs to a group of rows,
whose key is its values in the grouping columns. The model of all rows stands in for any group that
has none.
"""

import mmap
import os
import pickle
import weakref
import zlib
from bisect import bisect_right
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import suppress
from functools import cached_property, lru_cache, partial
from importlib import import_module
from io import BytesIO
from itertools import accumulate
from pathlib import Path
from tempfile import TemporaryFile
from typing import IO, Any

import numpy as np
import pandas as pd

from throughput.data.groups import Key
from throughput.errors import InputError
from throughput.machine.thread_pools import openmp_threads, stop_openmp_threads_before_forks
from throughput.records.run import Span
from throughput.store import open_private

# The models that stay loaded for predictions have pickles of at most this size in all.
MAX_LOADED_BYTES = 500_000_000


class ModelFile:
    """A file of pickled models, end to end.

    With no path, it is a temporary file that lasts as long as this object.
    """

    def __init__(self, path: Path | None = None) -> None:
        self._path = path
        if not path:
            self._temporary = TemporaryFile(buffering=0)  # noqa: SIM115
            weakref.finalize(self, self._temporary.close)

    def append(self, models: Sequence[bytes | memoryview]) -> list[Span]:
        """Add pickled models to the end of the file, and return where each lies.

        In a file with a path, the models are on the disk when this returns.
        """
        with self._opened("ab") as file:
            spans = []
            start = file.seek(0, os.SEEK_END)
            for model in models:
                spans.append(Span(start, len(model), zlib.crc32(model)))
                start += file.write(model)
            if self._path:
                file.flush()
                os.fsync(file.fileno())
        return spans

    def read(self, span: Span) -> bytes:
        """Return the pickle at a span. One that is cut off or damaged is an `InputError`."""
        try:
            # A plain read would move a position that a forked process shares.
            with (
                self._opened("rb") as file,
                mmap.mmap(file.fileno(), 0, access=mmap.ACCESS_READ) as content,
            ):
                model = content[span.start : span.start + span.length]
        except (OSError, ValueError) as error:
            raise InputError(f"{self._path}: its models can't be read ({error})") from None
        if len(model) != span.length or zlib.crc32(model) != span.checksum:
            raise InputError(f"{self._path}: the model at byte {span.start:,} is damaged")
        return model

    def is_whole(self, span: Span) -> bool:
        """Whether the pickle at a span can be read, and matches its checksum."""
        try:
            self.read(span)
        except InputError:
            return False
        return True

    def _opened(self, mode: str) -> IO[bytes]:
        """Open the file. Only its owner can read a new one, and a temporary one is kept open."""
        if self._path:
            return open_private(self._path, mode)
        return open(self._temporary.fileno(), mode, closefd=False)


class StoredModels(Mapping[Any, Any]):
    """A mapping from each group's key to its model, which is loaded afresh at each look-up.

    The mapping's keys are tuples or, with `has_plain_keys`, the one value of each. The other
    methods always take a tuple, or None for the model of all rows. A pickle of this holds every
    model.
    """

    def __init__(self, has_plain_keys: bool) -> None:
        self._has_plain_keys = has_plain_keys
        # The key None is that of the model of all rows.
        self._places: dict[Key | None, tuple[ModelFile, Span]] = {}

    def add(self, key: Key | None, file: ModelFile, span: Span) -> None:
        """Note where the pickle of a key's model lies."""
        self._places[key] = (file, span)

    def has(self, key: Key | None) -> bool:
        return key in self._places

    def group_keys(self) -> list[Key]:
        """Return the keys as tuples, without that of the model of all rows."""
        return [key for key in self._places if key]

    def load(self, key: Key | None) -> Any:
        file, span = self._places[key]
        return _unpickled(file.read(span))

    @cached_property
    def ready_to_predict(self) -> Callable[[Key | None, bool], tuple[Any, bool]]:
        """A function that loads a model for predictions, and keeps those used most recently.

        It takes a key, and whether the rows could be given as an array. It returns a model that
        must not be changed, and whether to give it the array. It holds no lock that a fork could
        leave locked.
        """
        stop_openmp_threads_before_forks()  # A server may fork after its first prediction.
        sizes = sorted((span.length for _, span in self._places.values()), reverse=True)
        # So many models fit within the limit, even if they are the largest.
        most_loaded = bisect_right(list(accumulate(sizes)), MAX_LOADED_BYTES)
        load = partial(_load_for_predicting, self._places)
        return lru_cache(max(1, most_loaded))(load)

    def __getitem__(self, key: Any) -> Any:
        if key not in self:
            raise KeyError(key)
        return self.load(self._as_tuple(key))

    def __contains__(self, key: object) -> bool:
        return self.has(self._as_tuple(key))

    def __iter__(self) -> Iterator[Any]:
        return (key[0] if self._has_plain_keys else key for key in self.group_keys())

    def __len__(self) -> int:
        return len(self._places) - (1 if self.has(None) else 0)

    def __repr__(self) -> str:
        return f"<{len(self):,} models, each loaded when it is asked for>"

    def __getstate__(self) -> dict[str, Any]:
        """Put every model's pickle in one array, since joblib would copy them as bytes."""
        content = BytesIO()
        lengths = [content.write(file.read(span)) for file, span in self._places.values()]
        return {
            "has_plain_keys": self._has_plain_keys,
            "keys": list(self._places),
            "lengths": np.array(lengths, np.int64),
            "content": np.frombuffer(content.getbuffer(), np.uint8),
        }

    def __setstate__(self, state: dict[str, Any]) -> None:
        """Write the pickled models to a temporary file, from which each is loaded when needed."""
        ends = state["lengths"].cumsum()
        pickles = np.split(state["content"], ends)[:-1]  # The part after the last end is empty.
        file = ModelFile()
        spans = file.append([array.data for array in pickles])

        self._has_plain_keys = state["has_plain_keys"]
        self._places = {key: (file, span) for key, span in zip(state["keys"], spans, strict=True)}

    def _as_tuple(self, key: Any) -> Key:
        """Return a user's key as it is stored: a tuple, with None for any missing value."""
        parts = key if isinstance(key, tuple) and not self._has_plain_keys else (key,)
        return tuple(None if pd.isna(part) is True else part for part in parts)


def _load_for_predicting(
    places: Mapping[Key | None, tuple[ModelFile, Span]], key: Key | None, may_be_array: bool
) -> tuple[Any, bool]:
    """Load a key's model. Also return whether it is to get an array in place of a frame.

    An array is quicker, and `may_be_array` says that the rows can be one. A model that is to get
    one may lose its features' names here.
    """
    from throughput.models.plain_arrays import prepare_for_array  # It imports scikit-learn.

    file, span = places[key]
    model = _unpickled(file.read(span))
    return model, may_be_array and prepare_for_array(model)


def _unpickled(model: bytes) -> Any:
    """Unpickle a model. A booster is read on one thread, whatever its `n_jobs`.

    Its library would use all threads. A process that has started OpenMP's threads hangs in those
    that it forks, as a server may.
    """
    libraries = [name for name in ("lightgbm", "xgboost") if f"{name}.".encode() in model]
    if not libraries:
        return pickle.loads(model)
    for name in libraries:
        with suppress(ImportError):  # The pickle only had the word among its data.
            import_module(name)
    with openmp_threads(1):
        return pickle.loads(model)
