"""A typed table: the features, the target and any weights, picked by name from raw columns.

A raw column is a Series or a list of a file's text. To type it is to convert it to a `Values`:
numbers, booleans, dates or categories. `spec` is the user's `[data]` settings. A sweep trains real
models, and with `by` it trains one for each group of rows that share a key.
"""

import re
from collections.abc import Hashable, Sequence
from itertools import takewhile
from typing import Any, NamedTuple, Self

import numpy as np
import pandas as pd
from msgspec import Struct
from msgspec.structs import asdict, replace

from throughput.data.cells import Kind, read_column
from throughput.data.columns import RawTable, Values, find_column, unique_names
from throughput.data.groups import as_series, key_column
from throughput.data.remedies import Setting, UnclearData, combine_errors
from throughput.errors import InputError, suggest
from throughput.records.experiment import DataSpec
from throughput.units import plural

# The largest value that a model can take, since libraries train on 32-bit floats.
LARGEST = float(np.finfo(np.float32).max)
_MAX_OFFERED_VALUES = 20
# An id is looked for in a column of at least so many rows, and among so many of its numbers.
_MIN_ID_ROWS = 20
_MAX_ID_ROWS = 100_000
# What pandas and Dask call a frame's index when they save it. In a CSV file it has no name.
_UNNAMED = re.compile(r"|Unnamed: [\d.]+")
_INDEX = re.compile(r"Unnamed: 0(\.\d+)?|__index_level_\d+__|__null_dask_index__")


class Table(Struct, frozen=True):
    """The typed columns of a data set, sorted by their part in training.

    Data that comes as a `matrix` has no `features`, and a libsvm file's indices count from
    `first_index`. `split_by` is the column that a sweep's folds follow. `keys` are the columns of a
    sweep's `by`, which are not features. `ids` names the features that look like ids, and
    `file_columns` counts all the columns that were read, dropped ones too.
    """

    features: list[Values]
    target: Values
    weights: Values | None = None
    split_by: Values | None = None
    keys: list[Values] = []
    matrix: Any = None
    first_index: int | None = None
    file_columns: int = 0
    ids: list[str] = []
    dropped_rows: int = 0
    notes: tuple[str, ...] = ()

    def labelled(self) -> Self:
        """Drop the rows that have no target."""
        keep = ~self.target.missing
        dropped = len(keep) - int(keep.sum())
        if not dropped:
            return self
        return replace(
            self,
            features=[column.take_rows(keep) for column in self.features],
            target=self.target.take_rows(keep),
            weights=self.weights.take_rows(keep) if self.weights else None,
            split_by=self.split_by.take_rows(keep) if self.split_by else None,
            keys=[column.take_rows(keep) for column in self.keys],
            matrix=None if self.matrix is None else self.matrix[keep],
            dropped_rows=dropped,
            notes=(*self.notes, f"Dropped {plural(dropped, 'row')} with no target."),
        )


class KeyedFrame(NamedTuple):
    """The DataFrame for a function that is called on each group of rows.

    `keys` label the columns that define the groups. `target` labels the column that `y` came from,
    if it came from the frame.
    """

    frame: Any
    keys: list[Hashable]
    target: Hashable | None = None
    y: Any = None


def read_table(
    raw: RawTable, split_by: str | int | None = None, by: Sequence[str | int] = ()
) -> Table:
    """Type raw columns, and sort them into the features, the target and the rest, as `spec` says.

    `split_by` names the column that a sweep's folds follow, and `by` those that divide the rows
    into groups. A saved pandas index is left out, and so are rows with no target.
    """
    names = raw.names
    spec = raw.spec
    if len(names) == 1:
        raise InputError(
            "the file has one column, and a model needs a target and a feature; "
            'if it has more, set separator, as in separator = ";"'
        )
    if spec.target is None:
        raise InputError(f"target: say which column to predict; {suggest('', names)}")

    def positions_of(setting: str, *wanted: str | int | None) -> list[int]:
        return [find_column(names, name, setting) for name in wanted if name is not None]

    # Columns go by their positions from here on. `weight` and `split` have one, or none.
    target = find_column(names, spec.target, "target")
    weight = positions_of("weight", spec.weight)
    dropped = positions_of("drop", *spec.drop)
    split = positions_of("sweep.split", split_by)
    # These stay features even if they look like ids or a saved index.
    asked_for = {*positions_of("keep", *spec.keep), *split}
    if target in dropped or target in weight:
        raise InputError(f'"{names[target]}" is the target; take it out of drop or weight')
    keys = _key_columns(raw, by, target)

    not_features = {*dropped, target, *weight, *keys}
    indexes = sorted(_saved_indexes(names) - not_features - asked_for)
    features = sorted(set(range(len(names))) - not_features - set(indexes))

    kinds: dict[int, Kind] = dict.fromkeys([*features, *split])
    # A kind of None is inferred. So is a "label", with further checks on its classes.
    kinds[target] = "label"
    kinds |= dict.fromkeys(weight, "number")
    columns = read_columns(raw, _with_text_columns(raw, kinds))

    # A separator at the end of every line makes a column with no name and no values.
    features = [
        position for position in features if names[position] or not columns[position].missing.all()
    ]
    if keys and not features:
        raise InputError("sweep.by: the models don't see these columns, and there are no others")

    ids = [
        columns[position].name
        for position in features
        if position not in asked_for and _looks_like_id(columns[position])
    ]
    notes = [f"Column {position + 1} is a saved index, so it is left out." for position in indexes]
    table = Table(
        [columns[position] for position in features],
        columns[target],
        weights=columns[weight[0]] if weight else None,
        split_by=columns[split[0]] if split else None,
        keys=list(keys.values()),
        file_columns=len(names),
        ids=ids,
        notes=tuple(notes),
    )
    return table.labelled()


def _saved_indexes(names: Sequence[str]) -> set[int]:
    """Return the positions of the columns whose names show them to be a frame's saved index."""
    leading_unnamed = len(list(takewhile(_UNNAMED.fullmatch, names)))
    return {
        position
        for position, name in enumerate(names)
        if position < leading_unnamed or _INDEX.fullmatch(name)
    }


def _with_text_columns(raw: RawTable, kinds: dict[int, Kind]) -> dict[int, Kind]:
    """Return the `kinds` of some columns, with "categorical" for those that `text` lists.

    `text` is the user's setting for columns to read as categories, whatever they look like.
    """
    kinds = dict(kinds)
    for name in raw.spec.text:
        position = find_column(raw.names, name, "text")
        if position in kinds:
            kinds[position] = "categorical"
    return kinds


def read_frame(raw: RawTable, by: Sequence[str | int]) -> KeyedFrame:
    """Make a DataFrame of raw columns, for a function that is called on each group of `by`.

    The columns have the types that a user's own code expects. The target and the keys are kept even
    if `drop` lists them.
    """
    names = raw.names
    spec = raw.spec
    target = None if spec.target is None else find_column(names, spec.target, "target")
    keys = _key_columns(raw, by, target)
    dropped = {find_column(names, name, "drop") for name in spec.drop} - {target}

    kinds: dict[int, Kind] = dict.fromkeys(set(range(len(names))) - dropped - set(keys))
    columns = read_columns(raw, _with_text_columns(raw, kinds)) | keys
    positions = sorted(columns)
    labels = unique_names(columns[position].name for position in positions)
    label_of = dict(zip(positions, labels, strict=True))
    frame = pd.DataFrame(
        {label: as_series(columns[position]) for position, label in label_of.items()}
    )

    key_labels: list[Hashable] = [label_of[position] for position in keys]
    if target is None:
        return KeyedFrame(frame, key_labels)
    return KeyedFrame(frame, key_labels, target=label_of[target], y=frame[label_of[target]])


def _key_columns(raw: RawTable, by: Sequence[str | int], target: int | None) -> dict[int, Values]:
    """Type the columns that `by` names as the keys of groups, and return them by position."""
    if not by:
        return {}
    positions = find_keys(raw.names, by, target)
    text_positions = {find_column(raw.names, name, "text") for name in raw.spec.text}

    columns = {}
    for position in positions:
        name = raw.names[position] or str(position + 1)
        cells = raw.columns[position]
        if position in text_positions:
            columns[position] = read_column(name, cells, raw.spec, "categorical")
        else:
            # This keeps the column as text wherever a type would merge or change keys.
            columns[position] = key_column(name, cells, raw.spec)
    return columns


def find_keys(names: Sequence[str], by: Sequence[str | int], target: int | None) -> list[int]:
    """Return the positions of the columns that `by` names. None may repeat, or be at `target`."""
    positions = [find_column(names, name, "sweep.by") for name in by]
    if target in positions:
        raise InputError(f'sweep.by: "{names[target or 0]}" is the target; take it out')
    if len(set(positions)) < len(positions):
        raise InputError("sweep.by: a column is named twice; name each once")
    return positions


def read_columns(raw: RawTable, kinds: dict[int, Kind]) -> dict[int, Values]:
    """Type the columns at some positions, each as its kind in `kinds`, and return them by position.

    One error names every column that is in doubt.
    """
    columns = {}
    errors = []
    for position, kind in sorted(kinds.items()):
        name = raw.names[position] or str(position + 1)
        try:
            columns[position] = typed_column(name, raw.columns[position], raw.spec, kind)
        except UnclearData as error:
            errors.append(error)
    if errors:
        raise combine_errors(errors, asdict(raw.spec))
    return columns


def typed_column(name: str, cells: Any, spec: DataSpec, kind: Kind) -> Values:
    """Type a raw column for training, as `kind` or, if that is None, as what it seems to hold.

    Numbers that `spec.missing` lists become NaN. Values that no model can take are refused.
    """
    if _holds_containers(cells):
        drop = Setting("drop", [name])
        raise UnclearData(f'column "{name}" holds lists, records or bytes; set {drop}', [drop])
    column = read_column(name, cells, spec, kind)
    if column.type != "number":
        return column

    # Zero here, and NaN below, get one bit pattern each, so that equal data has one fingerprint.
    array = column.array + 0.0
    if not spec.missing and array.min(initial=0) >= -LARGEST and array.max(initial=0) <= LARGEST:
        return replace(column, array=array)  # With a NaN, neither comparison would hold.

    missing_texts = [text.replace(spec.decimal or ".", ".") for text in spec.missing]
    missing_numbers = pd.to_numeric(missing_texts, errors="coerce")
    array[np.isnan(array) | np.isin(array, missing_numbers)] = np.nan

    is_huge = np.abs(array) > LARGEST
    if is_huge.any():
        huge = array[is_huge]
        missing = Setting(
            "missing", [str(value) for value in np.unique(huge)[:_MAX_OFFERED_VALUES]]
        )
        raise UnclearData(
            f'column "{name}", data row {is_huge.argmax() + 1}: {huge[0]:g} is too large for '
            f"a model; set {missing}, or drop the column",
            [missing],
        )
    return replace(column, array=array)


def _holds_containers(cells: Any) -> bool:
    """Whether a raw column's first value is a list, a record, an array or bytes."""
    if isinstance(cells, list) or cells.dtype != object:
        return False
    containers = (list, tuple, dict, bytes, bytearray, np.ndarray)
    return any(isinstance(cell, containers) for cell in cells.dropna().head(1))


def _looks_like_id(column: Values) -> bool:
    """Whether a column seems to identify its rows, since nearly every row has its own value.

    Numbers must also be whole, and either count the rows or have a name such as "user_id". An id
    tells a model nothing about new rows, so the user is told to drop it.
    """
    rows = len(column.array)
    if rows < _MIN_ID_ROWS or column.type not in ("categorical", "number"):
        return False
    if column.type == "categorical":
        return len(column.levels) > 0.9 * rows

    numbers = column.array[:_MAX_ID_ROWS]
    if not (numbers == np.round(numbers)).all():
        return False
    is_named_as_id = bool(re.search(r"(^|\W|_)(id|ID|Id)$|[a-z](Id|ID)$", column.name))
    span = numbers.max() - numbers.min() + 1
    counts_rows = bool((np.diff(numbers) > 0).all() or span <= rows * 1.1)
    are_distinct = len(np.unique(numbers)) > 0.99 * len(numbers)
    return are_distinct and (counts_rows or is_named_as_id)
