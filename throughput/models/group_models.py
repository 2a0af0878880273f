"""Sends each row to its group's model, or to the model of all rows."""

from collections.abc import Callable, Mapping, Sequence
from functools import cache, partial
from typing import Any, NamedTuple

import numpy as np

from throughput.data.groups import Key, Partition, take
from throughput.errors import InputError
from throughput.models.model_file import StoredModels
from throughput.models.plain_arrays import in_frame_order, is_plain_frame, ready_for_array
from throughput.units import listing, plural

UNSEEN = "unseen"


class GroupModels(NamedTuple):
    """`without_model` says why a group of the training data has none: "small" or "failed".

    `classes` are those of all rows, in sorted order, or None for quantities.
    """

    models: StoredModels
    without_model: Mapping[Key, str]
    classes: np.ndarray | None

    def fallback_reasons(self, partition: Partition) -> np.ndarray:
        """Say why each row takes the model of all rows, or None if its group has its own."""
        reasons = [
            None if self.models.has(key) else self.without_model.get(key, UNSEEN)
            for key in partition.keys
        ]
        return np.asarray(np.array(reasons, object)[partition.group_of_each_row()])

    def answers(self, methods: Sequence[str], X: Any, partition: Partition) -> list[np.ndarray]:
        """Return what each method gives for the rows of X. One model is loaded at a time."""
        has_model = np.array(list(map(self.models.has, partition.keys)), bool)
        other_rows = np.flatnonzero(~has_model[partition.group_of_each_row()])
        if len(other_rows) and not self.models.has(None):
            lacking = [key for key in partition.keys if not self.models.has(key)]
            raise InputError(
                f"there is no model of all rows, and none for {plural(len(lacking), 'group')} of "
                f"these rows: {listing([key_text(key) for key in lacking])}"
            )
        rows: dict[Key | None, np.ndarray] = {
            partition.keys[group]: partition.rows_of(group)
            for group in np.flatnonzero(has_model).tolist()
        }
        if len(other_rows):
            rows[None] = other_rows
        get_array = cache(X.to_numpy) if is_plain_frame(X) else None

        def input_for(model: Any, own: np.ndarray) -> Any:
            if get_array and ready_for_array(model):
                return in_frame_order(get_array()[own])
            return take(X, own)

        parts = [self._answers_of(key, methods, partial(input_for, own=rows[key])) for key in rows]
        places = np.empty(len(partition.order), np.intp)
        places[np.concatenate(list(rows.values()))] = np.arange(len(places))
        return [np.concatenate(answers)[places] for answers in zip(*parts, strict=True)]

    def _answers_of(
        self, key: Key | None, methods: Sequence[str], input_for: Callable[[Any], Any]
    ) -> list[np.ndarray]:
        try:
            X = input_for(model := self.models.load(key))
            answers = {method: np.asarray(getattr(model, method)(X)) for method in methods}
        except Exception as error:
            error.add_note(f"This was the model of {key_text(key) if key else 'all rows'}.")
            raise
        if "predict_proba" in answers:
            answers["predict_proba"] = self._for_every_class(answers["predict_proba"], model)
        return list(answers.values())

    def _for_every_class(self, probabilities: np.ndarray, model: Any) -> np.ndarray:
        """A class that a group never had gets the probability 0."""
        if self.classes is None or len(own := model.classes_) == len(self.classes):
            return probabilities
        if probabilities.shape[1] > len(own):  # xgboost was told the number of all classes.
            probabilities = probabilities[:, : len(own)]
            probabilities = probabilities / probabilities.sum(axis=1, keepdims=True)
        widened = np.zeros((len(probabilities), len(self.classes)), probabilities.dtype)
        widened[:, np.searchsorted(self.classes, own)] = probabilities
        return widened


def key_text(key: Key) -> str:
    return repr(key[0] if len(key) == 1 else key)
