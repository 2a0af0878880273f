"""The folder of `PerGroup`'s `cache=`, which keeps each group's model from one fit to the next.

Each fit that trains anything appends to two files of its own, so no lock is needed:

    groups-1/KEY/RANDOM.bin      the models; KEY is of all that the groups have in common
    groups-1/KEY/RANDOM.jsonl    a line for each: the hash of its rows, its span and its seconds
"""

import hashlib
import logging
import os
import pickle
from collections.abc import Sequence
from contextlib import suppress
from pathlib import Path
from typing import Any, NamedTuple
from uuid import uuid4

import msgspec
import numpy as np
import pandas as pd
from msgspec import Struct

from throughput.data.groups import Partition, Rows
from throughput.errors import InputError
from throughput.models.model_file import ModelFile
from throughput.records.run import Span
from throughput.search.cache_keys import Unkeyable, key_of
from throughput.store import open_private

FORMAT_FOLDER = "groups-1"


class Entry(Struct, frozen=True):
    rows: str
    span: Span
    seconds: float


class Found(NamedTuple):
    file: ModelFile
    entry: Entry


def read_entries(folder: Path) -> dict[str, Found]:
    """Return the models in the folder of one key. A line that a crash cut off is passed over."""
    found, decoder = {}, msgspec.json.Decoder(Entry)
    for path in sorted(folder.glob("*.jsonl"), key=os.path.getmtime):
        file = ModelFile(path.with_suffix(".bin"))
        for line in path.read_bytes().splitlines():
            with suppress(msgspec.DecodeError, UnicodeDecodeError):
                entry = decoder.decode(line)
                found[entry.rows] = Found(file, entry)
    return found


def warn_not_cached(reason: str) -> None:
    logging.getLogger("throughput").warning("No new model is cached, because %s.", reason)


class ModelCache:
    """A model is found again by its group's rows, so a change to one group trains only that one."""

    def __init__(self, folder: Path, partition: Partition, row_hashes: np.ndarray) -> None:
        self.folder, self._partition, self._row_hashes = folder, partition, row_hashes
        self._found, self._index = read_entries(folder), folder / f"{uuid4().hex}.jsonl"
        self.file = ModelFile(self._index.with_suffix(".bin"))

    @classmethod
    def open(
        cls, folder: Path, common: Any, partition: Partition, data: Rows, with_index: bool
    ) -> "ModelCache | None":
        """`common` is all else that the models depend on. Return None if it can't be keyed."""
        try:
            frames = {name: _as_frame(value) for name, value in data.items()}
            shapes = [
                (name, type(data[name]), list(map(_described, own.items())))
                for name, own in frames.items()
            ]
            own = folder / FORMAT_FOLDER / key_of((common, shapes))
            folder.mkdir(0o700, parents=True, exist_ok=True)
            own.mkdir(parents=True, exist_ok=True)
            index = [data["X"].index.to_frame()] if with_index else []
            hashes = np.column_stack(list(map(_hashed_rows, [*frames.values(), *index])))
            return cls(own, partition, hashes)
        except OSError as error:
            raise InputError(f"cache: can't use {folder} ({error.strerror})") from None
        except Unkeyable as doubt:
            warn_not_cached(str(doubt))
            return None

    def find(self, group: int) -> Found | None:
        """A model that is damaged is trained again."""
        if self._found and (found := self._found.get(self._hash(group))):
            with suppress(InputError):
                found.file.read(found.entry.span)
                return found
        return None

    def note(self, groups: Sequence[int], spans: Sequence[Span], seconds: Sequence[float]) -> None:
        """Record models that have been appended to `file`."""
        entries = list(map(Entry, map(self._hash, groups), spans, seconds))
        with open_private(self._index, "ab") as index:
            index.write(msgspec.json.Encoder().encode_lines(entries))

    def _hash(self, group: int) -> str:
        rows = self._row_hashes[self._partition.rows_of(group)]
        return hashlib.sha256(rows.tobytes()).hexdigest()[:32]


def _as_frame(value: Any) -> Any:
    return pd.DataFrame(value if hasattr(value, "iloc") else value.reshape(len(value), -1))


def _described(item: tuple[Any, Any]) -> Any:
    name, dtype = item[0], item[1].dtype
    levels = (dtype.categories.tolist(), dtype.ordered) if dtype == "category" else None
    return name, str(dtype), levels


def _hashed_rows(frame: Any) -> np.ndarray:
    """pandas would hash an object by its text, which 1 and "1" share, and long arrays may too."""
    columns = []
    for _, column in frame.items():
        if column.dtype == object and pd.api.types.infer_dtype(column, skipna=False) != "string":
            try:
                column = column.map(lambda cell: hashlib.sha256(pickle.dumps(cell)).hexdigest())
            except Exception:
                raise Unkeyable(f'column "{column.name}" can\'t be pickled') from None
        columns.append(column.array)
    hashable = pd.DataFrame(dict(enumerate(columns)), index=range(len(frame)))
    return np.asarray(pd.util.hash_pandas_object(hashable, index=False, categorize=False))
