"""The cache of `PerGroup`: each group's model.

groups-1/KEY/RANDOM.bin      the models; KEY is of all that the groups have in common
groups-1/KEY/RANDOM.jsonl    a line for each: the hash of its rows, its span and its seconds

`PerGroup` trains a model for each group of a table's rows. Groups go by their numbers, and a
`Partition` has the rows of each. A span is a pickle's place in the .bin file, with its checksum.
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
# The fields that an `Entry` shares with `GroupFitted`.
_RECORDED = ("seconds", "rounds", "score", "exact_params")


class Entry(Struct, frozen=True, omit_defaults=True):
    """One line of the cache: the hash of a group's `rows`, and where its model is in the file."""

    rows: str
    span: Span
    seconds: float
    # As in the group's record: early stopping's rounds, and the best score and pickled parameters.
    rounds: int | None = None
    score: float | None = None
    exact_params: bytes | None = None


class CachedModel(NamedTuple):
    file: ModelFile
    entry: Entry


def read_entries(lines: Iterable[tuple[Path, bytes]]) -> dict[str, CachedModel]:
    """Parse a cache's lines into models by the hashes of their rows, skipping damaged lines."""
    models = {}
    decoder = msgspec.json.Decoder(Entry)
    file_beside = cache(lambda index_file: ModelFile(index_file.with_suffix(".bin")))
    for index_file, line in lines:
        with suppress(msgspec.DecodeError, UnicodeDecodeError):  # A crash may have cut it off.
            entry = decoder.decode(line)
            models[entry.rows] = CachedModel(file_beside(index_file), entry)
    return models


class ModelCache:
    """The cached models of one `PerGroup`, each found by the hash of its group's rows.

    So a change to one group trains only that one. `common` is all else that the models depend on.
    With `with_index`, the index of `data["X"]` counts as a part of each row.
    """

    def __init__(
        self, folder: Path, common: Any, partition: Partition, data: Rows, with_index: bool
    ) -> None:
        self._partition = partition

        def hash_rows_and_describe() -> Any:
            """Hash each row, and return what the folder's key is made of.

            The folder calls this, so that data which can't be hashed only turns the cache off.
            """
            frames = {name: _as_frame(value) for name, value in data.items()}
            index = [data["X"].index.to_frame()] if with_index else []
            hashes = [_hash_rows(frame) for frame in [*frames.values(), *index]]
            self._row_hashes = np.column_stack(hashes)

            shapes = []
            for name, frame in frames.items():
                columns = [_describe_column(label, column) for label, column in frame.items()]
                shapes.append((name, type(data[name]), columns))
            return common, shapes

        warning = "No new model is cached"
        self.folder = CacheFolder(folder, FORMAT_FOLDER, hash_rows_and_describe, warning)
        self._cached = read_entries(self.folder.lines())

    def find(self, group: int) -> tuple[bytes, GroupFitted] | None:
        """Return a group's pickled model and its record, or None if it is missing or damaged."""
        if not self._cached:
            return None
        cached = self._cached.get(self._group_hash(group))
        if not cached:
            return None

        fields = {name: getattr(cached.entry, name) for name in _RECORDED}
        with suppress(InputError):  # The file of models is missing or damaged.
            return cached.file.read(cached.entry.span), GroupFitted(group, **fields)
        return None

    def keep(self, records: Sequence[GroupFitted], models: Sequence[bytes]) -> None:
        """Add groups' pickled models to the cache, each with its record."""
        if not self.folder.own_file:
            return
        try:
            spans = self._new_file.append(models)
            entries = []
            for record, span in zip(records, spans, strict=True):
                fields = {name: getattr(record, name) for name in _RECORDED}
                entries.append(Entry(self._group_hash(record.group), span, **fields))
            self.folder.append(msgspec.json.Encoder().encode_lines(entries))
        except OSError as error:
            self.folder.stop_keeping(f"its folder can't be written to ({error.strerror})")

    @cached_property
    def _new_file(self) -> ModelFile:
        assert self.folder.own_file
        return ModelFile(self.folder.own_file.with_suffix(".bin"))

    def _group_hash(self, group: int) -> str:
        rows = self._row_hashes[self._partition.rows_of(group)]
        return hashlib.sha256(rows.tobytes()).hexdigest()[:32]


def _as_frame(value: Any) -> Any:
    """Return a DataFrame with a row for each row of a frame, a series or an array."""
    if not hasattr(value, "iloc"):
        value = value.reshape(len(value), -1)
    return pd.DataFrame(value)


def _describe_column(name: Any, column: Any) -> Any:
    """Return what the hashes of a column's cells leave out: its name, type, levels and classes."""
    dtype = column.dtype
    levels = (dtype.categories.tolist(), dtype.ordered) if dtype == "category" else None
    cell_classes = []
    if dtype == "O":  # A cell's pickle only names its class, whose code may change.
        cell_classes = sorted(set(map(type, column)) - {str, float, type(None)}, key=repr)
    return name, str(dtype), levels, cell_classes


def _hash_rows(frame: Any) -> np.ndarray:
    """Return a hash of each row of a frame.

    Objects other than text are hashed by their pickles. pandas would use their text, which 1 and
    "1" share, and long arrays may too.
    """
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
