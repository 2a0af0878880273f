"""A typed table: the features, the target and any weights, picked by name from raw columns."""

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
from throughput.data.remedies import Setting, UnclearData, combined
from throughput.errors import InputError, suggest
from throughput.records.experiment import DataSpec
from throughput.units import plural

LARGEST = float(np.finfo(np.float32).max)
# What pandas and Dask call a frame's index when they save it. In a CSV file it has no name.
_UNNAMED = re.compile(r"|Unnamed: [\d.]+")
_INDEX = re.compile(r"Unnamed: 0(\.\d+)?|__index_level_\d+__|__null_dask_index__")


class Table(Struct, frozen=True):
    """Data that comes as a `matrix` has no `features`. A libsvm file's count from `first_index`.

    `split_by` is the column that a sweep's folds follow. `ids` are features that look like ids.
    `keys` are the columns of a sweep's `by`, which are no features.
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
        if not (dropped := len(keep) - int(keep.sum())):
            return self
        return replace(
            self,
            features=[column.where(keep) for column in self.features],
            target=self.target.where(keep),
            weights=self.weights and self.weights.where(keep),
            split_by=self.split_by and self.split_by.where(keep),
            keys=[column.where(keep) for column in self.keys],
            matrix=None if self.matrix is None else self.matrix[keep],
            dropped_rows=dropped,
            notes=(*self.notes, f"Dropped {plural(dropped, 'row')} with no target."),
        )


class KeyedFrame(NamedTuple):
    """The rows for a function with `by`, and the labels of the columns that are keys and target."""

    frame: Any
    keys: list[Hashable]
    target: Hashable | None = None
    y: Any = None


def read_table(
    raw: RawTable, split_by: str | int | None = None, by: Sequence[str | int] = ()
) -> Table:
    names, spec = raw.names, raw.spec
    if len(names) == 1:
        raise InputError(
            "the file has one column, and a model needs a target and a feature; "
            'if it has more, set separator, as in separator = ";"'
        )
    if spec.target is None:
        raise InputError(f"target: say which column to predict; {suggest('', names)}")

    def find(key: str, *wanted: str | int | None) -> list[int]:
        return [find_column(names, name, key) for name in wanted if name is not None]

    target, weight = find_column(names, spec.target, "target"), find("weight", spec.weight)
    dropped, split = set(find("drop", *spec.drop)), find("sweep.split", split_by)
    kept = {*find("keep", *spec.keep), *split}
    if target in dropped | {*weight}:
        raise InputError(f'"{names[target]}" is the target; take it out of drop or weight')
    keys = _key_columns(raw, by, target)
    apart = {*dropped, target, *weight, *keys}
    others = [n for n in range(len(names)) if n not in apart]
    levels = len(list(takewhile(_UNNAMED.fullmatch, names)))
    indexes = [n for n in others if n not in kept and (n < levels or _INDEX.fullmatch(names[n]))]
    kinds: dict[int, Kind] = dict.fromkeys({*others, *split} - {*indexes})
    kinds[target] = "label"
    kinds |= dict.fromkeys(weight, "number")
    kinds |= {number: "categorical" for number in find("text", *spec.text) if number in kinds}
    columns = read_columns(raw, kinds)

    # A separator at the end of every line makes a column with no name and no values.
    features = [n for n in others if n in columns and (names[n] or not columns[n].missing.all())]
    if keys and not features:
        raise InputError("sweep.by: the models don't see these columns, and there are no others")
    return Table(
        [columns[number] for number in features],
        columns[target],
        weights=columns[weight[0]] if weight else None,
        split_by=columns[split[0]] if split else None,
        keys=list(keys.values()),
        file_columns=len(names),
        ids=[columns[n].name for n in features if n not in kept and _looks_like_id(columns[n])],
        notes=tuple(f"Column {n + 1} is a saved index, so it is left out." for n in indexes),
    ).labelled()


def read_frame(raw: RawTable, by: Sequence[str | int]) -> KeyedFrame:
    """Type every column that is not dropped, as a user's own code expects it."""
    names, spec = raw.names, raw.spec
    target = None if spec.target is None else find_column(names, spec.target, "target")
    keys, dropped = (
        _key_columns(raw, by, target),
        {find_column(names, n, "drop") for n in spec.drop},
    )
    kinds: dict[int, Kind] = dict.fromkeys(set(range(len(names))) - (dropped - {target}) - {*keys})
    text = (find_column(names, name, "text") for name in spec.text)
    kinds |= {number: "categorical" for number in text if number in kinds}
    columns = dict(sorted((read_columns(raw, kinds) | keys).items()))
    labels = dict(zip(columns, unique_names(own.name for own in columns.values()), strict=True))
    frame = pd.DataFrame({labels[number]: as_series(own) for number, own in columns.items()})
    keyed = KeyedFrame(frame, [labels[number] for number in keys])
    return (
        keyed if target is None else keyed._replace(target=labels[target], y=frame[labels[target]])
    )


def _key_columns(raw: RawTable, by: Sequence[str | int], target: int | None) -> dict[int, Values]:
    numbers = find_keys(raw.names, by, target)
    text = {find_column(raw.names, name, "text") for name in raw.spec.text} if by else ()
    columns = {}
    for number in numbers:
        name, cells = raw.names[number] or str(number + 1), raw.columns[number]
        columns[number] = (
            read_column(name, cells, raw.spec, "categorical")
            if number in text
            else key_column(name, cells, raw.spec)
        )
    return columns


def find_keys(names: Sequence[str], by: Sequence[str | int], target: int | None) -> list[int]:
    numbers = [find_column(names, name, "sweep.by") for name in by]
    if target in numbers:
        raise InputError(f'sweep.by: "{names[target or 0]}" is the target; take it out')
    if len(set(numbers)) < len(numbers):
        raise InputError("sweep.by: a column is named twice; name each once")
    return numbers


def read_columns(raw: RawTable, kinds: dict[int, Kind]) -> dict[int, Values]:
    """Type the columns at some positions. One error names every column that is in doubt."""
    columns, errors = {}, []
    for number, kind in sorted(kinds.items()):
        name = raw.names[number] or str(number + 1)
        try:
            columns[number] = typed_column(name, raw.columns[number], raw.spec, kind)
        except UnclearData as error:
            errors.append(error)
    if errors:
        raise combined(errors, asdict(raw.spec))
    return columns


def typed_column(name: str, cells: Any, spec: DataSpec, kind: Kind) -> Values:
    """Read a column, blank the numbers listed as missing, and refuse what no model can take."""
    some = [] if isinstance(cells, list) or cells.dtype != object else cells.dropna().head(1)
    if any(isinstance(cell, list | tuple | dict | bytes | bytearray | np.ndarray) for cell in some):
        drop = Setting("drop", [name])
        raise UnclearData(f'column "{name}" holds lists, records or bytes; set {drop}', [drop])
    column = read_column(name, cells, spec, kind)
    if column.type != "number":
        return column
    array = column.array + 0.0  # Zero and NaN get one bit pattern each, for the fingerprint.
    if not spec.missing and array.min(initial=0) >= -LARGEST and array.max(initial=0) <= LARGEST:
        return replace(column, array=array)  # With a NaN, neither comparison would hold.
    listed = pd.to_numeric([t.replace(spec.decimal or ".", ".") for t in spec.missing], "coerce")
    array[np.isnan(array) | np.isin(array, listed)] = np.nan
    if (huge := np.abs(array) > LARGEST).any():
        missing = Setting("missing", [str(value) for value in np.unique(array[huge])[:20]])
        raise UnclearData(
            f'column "{name}", data row {huge.argmax() + 1}: {array[huge][0]:g} is too large for '
            f"a model; set {missing}, or drop the column",
            [missing],
        )
    return replace(column, array=array)


def _looks_like_id(column: Values) -> bool:
    """Whether nearly every row has its own text, or its own number of a count or of a named id."""
    values = column.array
    if len(values) < 20 or column.type not in ("categorical", "number"):
        return False
    if column.type == "categorical":
        return len(column.levels) > 0.9 * len(values)
    head = values[:100_000]
    if not (head == np.round(head)).all():
        return False
    named = re.search(r"(^|\W|_)(id|ID|Id)$|[a-z](Id|ID)$", column.name)
    span = head.max() - head.min() + 1
    counts_rows = bool((np.diff(head) > 0).all() or span <= len(values) * 1.1)
    return len(np.unique(head)) > 0.99 * len(head) and (counts_rows or named is not None)
