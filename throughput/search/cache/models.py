"""The cache of `PerGroup`: each group's model.

groups-1/KEY/RANDOM.bin      the models; KEY is of all that the groups have in common
groups-1/KEY/RANDOM.jsonl    a line for each: the hash of its rows, its span and its seconds
"""

import hashlib
import pickle
from collections.abc import Iterable, Sequence
from contextlib import suppress
from functools import cache, cached_property
from pathlib import Path
from typing import Any, NamedTuple

import msgspec
import numpy as np
import pandas as pd
from msgspec import Struct

from throughput.data.groups import Partition, Rows
from throughput.errors import InputError, Unkeyable
from throughput.models.model_file import ModelFile
from throughput.records.run import GroupFitted, Span
from throughput.search.cache.folder import CacheFolder

FORMAT_FOLDER = "groups-1"
_RECORDED = ("seconds", "rounds", "score", "exact_params")


class Entry(Struct, frozen=True, omit_defaults=True):
    rows: str
    span: Span
    seconds: float
    # As in `GroupFitted`.
    rounds: int | None = None
    score: float | None = None
    exact_params: bytes | None = None


class Found(NamedTuple):
    file: ModelFile
    entry: Entry


def read_entries(lines: Iterable[tuple[Path, bytes]]) -> dict[str, Found]:
    found = {}
    decoder = msgspec.json.Decoder(Entry)
    file_beside = cache(lambda index: ModelFile(index.with_suffix(".bin")))
    for index, line in lines:
        with suppress(msgspec.DecodeError, UnicodeDecodeError):  # A crash may have cut it off.
            entry = decoder.decode(line)
            found[entry.rows] = Found(file_beside(index), entry)
    return found


class ModelCache:
    """A model is found again by its group's rows, so a change to one group trains only that one.

    `common` is all else that the models depend on.
    """

    def __init__(
        self, folder: Path, common: Any, partition: Partition, data: Rows, with_index: bool
    ) -> None:
        self._partition = partition

        def hash_rows_and_describe() -> Any:
            frames = {name: _as_frame(value) for name, value in data.items()}
            index = [data["X"].index.to_frame()] if with_index else []
            self._row_hashes = np.column_stack(list(map(_hashed_rows, [*frames.values(), *index])))
            shapes = [
                (name, type(data[name]), list(map(_described, own.items())))
                for name, own in frames.items()
            ]
            return common, shapes

        warning = "No new model is cached"
        self.folder = CacheFolder(folder, FORMAT_FOLDER, hash_rows_and_describe, warning)
        self._found = read_entries(self.folder.lines())

    def find(self, group: int) -> tuple[bytes, GroupFitted] | None:
        """Return a group's pickled model and its record. One that is damaged is trained again."""
        if self._found and (found := self._found.get(self._hash(group))):
            fields = {name: getattr(found.entry, name) for name in _RECORDED}
            with suppress(InputError):
                return found.file.read(found.entry.span), GroupFitted(group, **fields)
        return None

    def keep(self, records: Sequence[GroupFitted], models: Sequence[bytes]) -> None:
        if not self.folder.own_file:
            return
        try:
            spans = self._new_file.append(models)
            entries = [
                Entry(self._hash(own.group), span, *(getattr(own, name) for name in _RECORDED))
                for own, span in zip(records, spans, strict=True)
            ]
            self.folder.append(msgspec.json.Encoder().encode_lines(entries))
        except OSError as error:
            self.folder.stop_keeping(f"its folder can't be written to ({error.strerror})")

    @cached_property
    def _new_file(self) -> ModelFile:
        assert self.folder.own_file
        return ModelFile(self.folder.own_file.with_suffix(".bin"))

    def _hash(self, group: int) -> str:
        rows = self._row_hashes[self._partition.rows_of(group)]
        return hashlib.sha256(rows.tobytes()).hexdigest()[:32]


def _as_frame(value: Any) -> Any:
    return pd.DataFrame(value if hasattr(value, "iloc") else value.reshape(len(value), -1))


def _described(item: tuple[Any, Any]) -> Any:
    name, column = item
    dtype = column.dtype
    levels = (dtype.categories.tolist(), dtype.ordered) if dtype == "category" else None
    # A cell's pickle only names its class, whose code may change.
    kinds = (
        sorted({*map(type, column)} - {str, float, type(None)}, key=repr) if dtype == "O" else []
    )
    return name, str(dtype), levels, kinds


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
        if column.dtype.kind == "O":  # A gap would be hashed as the text "nan".
            columns.append(column.isna().array)
    hashable = pd.DataFrame(dict(enumerate(columns)), index=range(len(frame)))
    return np.asarray(pd.util.hash_pandas_object(hashable, index=False, categorize=False))
