"""The saved models of a sweep by groups, and predictions of raw rows with them.

Such a sweep trains a model for each group of rows with the same values, its key, in the columns of
`by`. The model of all rows, numbered `ALL_ROWS`, stands in for a group that has none. Raw rows are
as the user has them, before encoding. The `Header` has what all the models share: the keys, the
encoder and the classes.
"""

import pickle
from collections import Counter
from collections.abc import Sequence
from pathlib import Path
from typing import Any

import pandas as pd
from msgspec.structs import replace

from throughput.data.cells import MISSING
from throughput.data.columns import Values
from throughput.data.groups import Partition, as_series
from throughput.errors import InputError, describe
from throughput.models.encoding import EncodedColumn, Encoding
from throughput.models.group_header import Header  # Old pickles look for it here.
from throughput.models.group_models import GroupModels
from throughput.models.model_file import ModelFile, StoredModels
from throughput.models.reading import read_as_trained
from throughput.models.saved import MAX_BATCH_CELLS, Predictions, SavedModel
from throughput.records.experiment import DataSpec
from throughput.records.run import (
    ALL_ROWS,
    ColumnType,
    SweepManifest,
    SweepRecord,
    groups_in,
    latest_fits,
)
from throughput.store import MODELS

_BATCH_ROWS_PER_GROUP = 2000
# Digits that would lose a zero if they were read as a number, such as 007 or 1.10.
_CODE_PATTERN = r"-?0[0-9].*|.*\.[0-9]*[1-9]0+"


def open_groups(
    folder: Path, manifest: SweepManifest, records: Sequence[SweepRecord]
) -> tuple[Header, GroupModels]:
    """Return the header and the models of a sweep by groups. No model is loaded yet.

    `manifest` has the sweep's settings, and `records` say how each fit ended, and where its model
    lies in the file of models.
    """
    section = manifest.about.experiment.sweep
    groups = groups_in(records)
    if not section or not groups:
        raise InputError("this sweep has no model for any group")

    file = ModelFile(folder / MODELS)
    header_pickle = file.read(groups.header)
    try:
        header: Header = pickle.loads(header_pickle)
    except Exception as error:  # Unpickling can raise anything.
        raise InputError(f"its models can't be loaded: {describe(error)}") from error

    # If `by` is one name and not a list, users look a model up by a value and not a tuple.
    models = StoredModels(has_plain_keys=not isinstance(section.by, tuple))
    # This is consulted only for a group without a model. One that was never fitted was too small.
    without_model = dict.fromkeys(header.keys, "small")
    for group, fit in sorted(latest_fits(records).items()):
        key = None if group == ALL_ROWS else header.keys[group]
        if fit.model:
            models.add(key, file, fit.model)
        elif key:
            without_model[key] = "failed"
    return header, GroupModels(models, without_model, header.classes)


class SavedGroups(SavedModel, frozen=True, kw_only=True):
    """A sweep's models for each group, which predict raw rows. `estimator` is a `GroupModels`."""

    header: Header

    @classmethod
    def of(cls, header: Header, models: GroupModels, spec: DataSpec) -> "SavedGroups":
        """Make one from what `open_groups` returns. A function's sweep is refused.

        Such a sweep called the user's own function on each group, and so has no encoder.
        """
        if not header.encoder:
            raise InputError(
                "only the function knows how to use what it returned; take that from "
                "throughput.load(RUN).models"
            )
        return cls(header.encoder.encoding_, models, spec, header.encoder.like, header=header)

    @property
    def classes(self) -> list[Any]:
        """The labels that have a probability, in the order of its columns."""
        if self.header.classes is None or not self.header.has_probabilities:
            return []
        return list(self.header.classes.tolist())

    @property
    def column_names(self) -> list[str]:
        """The names of the raw columns that a prediction needs: the features, and then the keys."""
        keys = self.header.key_encoding.columns if self.header.key_encoding else ()
        return [column.name for column in (*self.encoding.columns, *keys)]

    def partition(self, X: Any) -> Partition:
        """Divide raw rows into groups, with each key spelled as it was in training."""
        assert self.header.key_encoding
        encoding = self.header.key_encoding
        partition = Partition.by([_keys_in(X, encoding, column) for column in encoding.columns])
        models: GroupModels = self.estimator
        return models.with_trained_keys(partition, [column.name for column in encoding.columns])

    def _batch_rows(self) -> int:
        """Return how many rows to predict at once, which grows with the number of groups.

        Each group costs some time in each batch, so many groups need many rows in one.
        """
        most_rows = MAX_BATCH_CELLS // self._cells_in_a_row()
        return min(most_rows, _BATCH_ROWS_PER_GROUP * len(self.header.keys))

    def _predict_features(self, features: Any, X: Any) -> Predictions:
        """Predict encoded features, each row with its group's model. The raw `X` has the keys."""
        partition = self.partition(X)
        methods = ["predict", "predict_proba"] if self.classes else ["predict"]
        answers = self.estimator.answers(methods, features, partition)
        probabilities = answers[1] if len(answers) > 1 else None
        reasons = self.estimator.fallback_reasons(partition)
        # The caller fills in the counts of categories that training never saw.
        return Predictions(answers[0], probabilities, Counter(), reasons)


def _keys_in(X: Any, encoding: Encoding, column: EncodedColumn) -> Any:
    """Return one column of `by` from raw rows, as a Series of keys.

    Where training's keys were numbers, a cell of other text is no error, but a new key. It stays
    text, and so does a code such as 007.
    """

    def read_as(column_type: ColumnType) -> Values:
        retyped = replace(column, type=column_type)
        (values,) = read_as_trained(X, replace(encoding, columns=[retyped]))
        return values

    def series_as(column_type: ColumnType) -> Any:
        values = read_as(column_type)
        if column_type != "categorical":
            values = replace(values, spellings={})  # The key is the value, however it was written.
        return as_series(values)

    if column.type != "number":
        return series_as(column.type)

    as_text = read_as("categorical")
    texts = pd.Series([*as_text.levels, None], dtype=object)  # Each key once, and a missing one.
    texts[texts.str.lower().isin(MISSING)] = None
    with_points = texts.str.replace(column.decimal or ".", ".")

    def by_row(of_each_key: Any) -> Any:
        return of_each_key.iloc[as_text.array].reset_index(drop=True)

    try:
        numbers = series_as("number")
    except InputError:
        numbers = by_row(pd.to_numeric(with_points, errors="coerce"))
    is_code = by_row(with_points.str.fullmatch(_CODE_PATTERN, na=False))
    is_text = is_code | (numbers.isna() & by_row(texts.notna()))
    return by_row(texts).where(is_text, numbers) if is_text.any() else numbers
