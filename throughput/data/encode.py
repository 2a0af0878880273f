"""Turns parsed columns into a feature matrix."""

import re
from collections.abc import Iterator, Sequence
from typing import Any

import numpy as np
from scipy import sparse

from throughput.data.columns import Values, folded
from throughput.data.dataset import Dataset, fingerprint, size_of
from throughput.data.target import read_target
from throughput.errors import InputError
from throughput.records.experiment import DataSpec
from throughput.records.manifest import Column, DataSummary
from throughput.units import plural


def encode(features: Sequence[Values], target: Values, spec: DataSpec) -> Dataset:
    """Drop the rows without a target, and build a float32 matrix: sparse if anything is one-hot."""
    labelled = ~target.missing
    dropped = len(labelled) - int(labelled.sum())
    if dropped:
        features = [column.where(labelled) for column in features]
        target = target.where(labelled)
    y, task, classes = read_target(target, spec.task)

    if all(column.missing.all() for column in features):
        raise InputError("there is no column with values besides the target; a model needs one")

    one_hot = spec.categorical == "one-hot"
    widths = [len(c.levels) if one_hot and c.type == "categorical" else 1 for c in features]
    if all(column.type != "categorical" for column in features):
        X: Any = np.stack([column.array for column in features], axis=1, dtype=np.float32)
    else:
        X = _one_hot(features, widths) if one_hot else _frame(features)

    notes = [f"Dropped {plural(dropped, 'row')} with no target."] if dropped else []
    summary = DataSummary(
        rows=X.shape[0],
        features=X.shape[1],
        task=task,
        classes=classes,
        fingerprint=fingerprint(X, y),
        size_bytes=size_of(X),
        target=target.name,
        columns=tuple(
            Column(column.name, column.type, width, int(column.missing.sum()))
            for column, width in zip(features, widths, strict=True)
        ),
        dropped_rows=dropped,
        notes=(*notes, *_warnings(features, target)),
    )
    legend = {
        "categorical": spec.categorical,
        "columns": [{"name": c.name, "type": c.type, "levels": list(c.levels)} for c in features],
        "classes": classes and (list(target.levels) or np.unique(target.array).tolist()),
    }
    return Dataset(X, y, summary, legend)


def _one_hot(features: Sequence[Values], widths: list[int]) -> Any:
    """Store an entry for each cell, even a number's zero: xgboost takes a gap for missing."""
    shape = (len(features[0].array), len(features))
    index_type = np.int32 if shape[0] * shape[1] < 2**31 else np.int64
    data, indices = np.ones(shape, np.float32), np.empty(shape, index_type)
    offset = 0
    for at, (column, width) in enumerate(zip(features, widths, strict=True)):
        if column.type == "categorical":
            indices[:, at] = np.where(column.missing, -1, column.array + offset)
        else:
            indices[:, at], data[:, at] = offset, column.array
        offset += width
    present = indices >= 0
    indptr = np.append(0, present.sum(axis=1).cumsum()).astype(index_type)
    if not present.all():
        data, indices = data[present], indices[present]
    return sparse.csr_matrix((data.ravel(), indices.ravel(), indptr), shape=(shape[0], offset))


def _frame(features: Sequence[Values]) -> Any:
    """Build a DataFrame with plain names and levels, since libraries forbid some characters."""
    import pandas as pd

    return pd.DataFrame(
        {
            f"f{at}": pd.Categorical.from_codes(column.array, np.arange(len(column.levels)))
            if column.type == "categorical"
            else column.array.astype(np.float32)
            for at, column in enumerate(features)
        }
    )


def _warnings(features: Sequence[Values], target: Values) -> Iterator[str]:
    for column in features:
        if _looks_like_id(column):
            yield (
                f'"{column.name}" looks like an id: nearly every row has its own value. '
                f'Leave it out with drop = ["{column.name}"].'
            )
    if len({folded(level) for level in target.levels}) < len(target.levels):
        yield f'Some classes of "{target.name}" differ only in case or spacing, and are kept apart.'
    if target.levels and (counts := np.bincount(target.array)).min() == 1:
        rarest = target.levels[int(counts.argmin())]
        yield f'The class "{rarest}" has just one row. Check its spelling.'


def _looks_like_id(column: Values) -> bool:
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
