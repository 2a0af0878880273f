"""The saved models of a sweep by groups, and predictions of raw rows with them."""

import pickle
from collections import Counter
from collections.abc import Sequence
from pathlib import Path
from typing import Any

import pandas as pd
from msgspec.structs import replace

from throughput.data.cells import MISSING
from throughput.data.groups import Partition, as_series
from throughput.errors import InputError, describe
from throughput.models.encoding import EncodedColumn, Encoding
from throughput.models.group_header import Header  # Old pickles look for it here.
from throughput.models.group_models import GroupModels
from throughput.models.model_file import ModelFile, StoredModels
from throughput.models.reading import read_as_trained
from throughput.models.saved import MAX_BATCH_CELLS, Predictions, SavedModel
from throughput.records.experiment import DataSpec
from throughput.records.run import ALL_ROWS, SweepManifest, SweepRecord, groups_in, latest_fits
from throughput.store import MODELS

_BATCH_ROWS_PER_GROUP = 2000
_CODE = r"-?0[0-9].*|.*\.[0-9]*[1-9]0+"


def open_groups(
    folder: Path, manifest: SweepManifest, records: Sequence[SweepRecord]
) -> tuple[Header, GroupModels]:
    section, file = manifest.about.experiment.sweep, ModelFile(folder / MODELS)
    if not section or not (groups := groups_in(records)):
        raise InputError("this sweep has no model for any group")
    content = file.read(groups.header)
    try:
        header: Header = pickle.loads(content)
    except Exception as error:  # Unpickling can raise anything.
        raise InputError(f"its models can't be loaded: {describe(error)}") from error
    models = StoredModels(has_plain_keys=not isinstance(section.by, tuple))
    without_model = dict.fromkeys(header.keys, "small")
    for group, fit in sorted(latest_fits(records).items()):
        key = None if group == ALL_ROWS else header.keys[group]
        if fit.model:
            models.add(key, file, fit.model)
        elif key:
            without_model[key] = "failed"
    return header, GroupModels(models, without_model, header.classes)


class SavedGroups(SavedModel, frozen=True, kw_only=True):
    """Its `estimator` is a `GroupModels`."""

    header: Header

    @classmethod
    def of(cls, header: Header, models: GroupModels, spec: DataSpec) -> "SavedGroups":
        if not header.encoder:
            raise InputError(
                "only the function knows how to use what it returned; take that from "
                "throughput.load(RUN).models"
            )
        return cls(header.encoder.encoding_, models, spec, header.encoder.like, header=header)

    @property
    def classes(self) -> list[Any]:
        classes = self.header.classes
        return (
            list(classes.tolist()) if classes is not None and self.header.has_probabilities else []
        )

    @property
    def column_names(self) -> list[str]:
        keys = self.header.key_encoding.columns if self.header.key_encoding else ()
        return [column.name for column in (*self.encoding.columns, *keys)]

    def partition(self, X: Any) -> Partition:
        assert self.header.key_encoding
        encoding = self.header.key_encoding
        partition = Partition.by([_keys_in(X, encoding, column) for column in encoding.columns])
        models: GroupModels = self.estimator
        return models.with_trained_keys(partition, [column.name for column in encoding.columns])

    def _batch_rows(self) -> int:
        """Each group costs some time in each batch, so many groups need many rows in one."""
        most_rows = MAX_BATCH_CELLS // self._cells_in_a_row()
        return min(most_rows, _BATCH_ROWS_PER_GROUP * len(self.header.keys))

    def _predict_features(self, features: Any, X: Any) -> Predictions:
        partition = self.partition(X)
        methods = ["predict", "predict_proba"] if self.classes else ["predict"]
        labels, *probabilities = self.estimator.answers(methods, features, partition)
        reasons = self.estimator.fallback_reasons(partition)
        return Predictions(labels, probabilities[0] if probabilities else None, Counter(), reasons)


def _keys_in(X: Any, encoding: Encoding, column: EncodedColumn) -> Any:
    """Where the keys were numbers, other text is only a new key. So is a code, such as 007."""

    def read(as_type: Any) -> Any:
        (values,) = read_as_trained(X, replace(encoding, columns=[replace(column, type=as_type)]))
        return as_series(values if as_type == "categorical" else replace(values, spellings={}))

    if column.type != "number":
        return read(column.type)
    (values,) = read_as_trained(X, replace(encoding, columns=[replace(column, type="categorical")]))
    texts = pd.Series([*values.levels, None], dtype=object)  # Each key once, and a missing one.
    texts[texts.str.lower().isin(MISSING)] = None
    with_points = texts.str.replace(column.decimal or ".", ".")

    def by_row(of_each_key: Any) -> Any:
        return of_each_key.iloc[values.array].reset_index(drop=True)

    try:
        numbers = read("number")
    except InputError:
        numbers = by_row(pd.to_numeric(with_points, errors="coerce"))
    is_code = by_row(with_points.str.fullmatch(_CODE, na=False))
    is_text = is_code | (numbers.isna() & by_row(texts.notna()))
    return by_row(texts).where(is_text, numbers) if is_text.any() else numbers
