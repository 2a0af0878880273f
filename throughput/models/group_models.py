"""Sends each row to its group's model, or to the model of all rows."""

from collections.abc import Hashable, Mapping, Sequence
from functools import cache
from typing import Any, NamedTuple

import numpy as np
import pandas as pd
from scipy import sparse

from throughput.data.frames import FrameKind, is_other_frame, rows_of_joined
from throughput.data.groups import Key, Partition, Rows, take, take_all, with_known_keys
from throughput.errors import InputError
from throughput.models.booster_outputs import BOOSTER_OPTIONS, booster_output
from throughput.models.class_columns import for_every_class
from throughput.models.model_file import StoredModels
from throughput.models.plain_arrays import in_frame_order, is_plain_frame
from throughput.models.targets import one_label_a_row
from throughput.units import listing, plural

UNSEEN = "unseen"
_BY_CLASS = ("decision_function", "predict_log_proba", "predict_proba")
# With these, xgboost and LightGBM give their trees' own outputs, and neither labels nor chances.
_RAW_OPTIONS = ("output_margin", "pred_contrib", "raw_score", *BOOSTER_OPTIONS)


class GroupModels(NamedTuple):
    """`without_model` says why a group of the training data has none: "small" or "failed".

    `classes` are those of all rows, in sorted order, or a list of those for several targets. For
    quantities it is None.
    """

    models: StoredModels
    without_model: Mapping[Key, str]
    classes: Any
    # The kind of frame that the models were fitted on, if that was not pandas'.
    frame_kind: FrameKind | None = None

    def with_trained_keys(self, partition: Partition, names: Sequence[Hashable]) -> Partition:
        """Give new rows' keys the form that they had in training. `names` are their columns'."""
        if all(map(self.models.has, partition.keys)):
            return partition
        return with_known_keys(partition, [*self.models.group_keys(), *self.without_model], names)

    def fallback_reasons(self, partition: Partition) -> np.ndarray:
        """Say why each row takes the model of all rows, or None if its group has its own."""
        reasons = [
            None if self.models.has(key) else self.without_model.get(key, UNSEEN)
            for key in partition.keys
        ]
        return np.asarray(np.array(reasons, object)[partition.group_of_each_row()])

    def answers(
        self,
        methods: Sequence[str],
        X: Any,
        partition: Partition,
        params: Mapping[str, Any] | None = None,
        params_by_row: Rows | None = None,
    ) -> list[Any]:
        """Return what each method gives for the rows of X. A frame may be written on."""
        is_plain = not self.frame_kind and is_plain_frame(X) and "transform" not in methods
        get_array = cache(lambda: X.to_numpy())
        models_rows = self._rows_of_each_model(partition)
        parts = []
        feature_names = set()
        for key, rows in models_rows:
            options = {**(params or {}), **take_all(params_by_row or {}, rows)}
            try:
                model, takes_array = self.models.ready_to_predict(key, is_plain)
                if takes_array:
                    own = in_frame_order(get_array()[rows])
                else:
                    own = X if len(partition.keys) == 1 and hasattr(X, "iloc") else take(X, rows)
                if self.frame_kind:
                    own = self.frame_kind.of_pandas(own)
                parts.append([self._answer(method, model, own, options) for method in methods])
            except Exception as error:
                error.add_note(f"This was the model of {key_text(key) if key else 'all rows'}.")
                raise
            if "transform" in methods:
                feature_names.add(_features_out(model, parts[-1][0]))
        if len(feature_names) > 1:
            raise InputError("the groups' models make different columns, which can't be one table")
        places = np.empty(len(partition.order), np.intp)
        places[np.concatenate([rows for _, rows in models_rows])] = np.arange(len(places))
        return [_joined(answers, places) for answers in zip(*parts, strict=True)]

    def _rows_of_each_model(self, partition: Partition) -> list[tuple[Key | None, np.ndarray]]:
        has_model = np.array(list(map(self.models.has, partition.keys)), bool)
        other_rows = np.flatnonzero(~has_model[partition.group_of_each_row()])
        if len(other_rows) and not self.models.has(None):
            lacking = [key for key in partition.keys if not self.models.has(key)]
            raise InputError(
                f"there is no model of all rows, and none for {plural(len(lacking), 'group')} of "
                f"these rows: {listing([key_text(key) for key in lacking])}"
            )
        rows: list[tuple[Key | None, np.ndarray]] = [
            (partition.keys[group], partition.rows_of(group))
            for group in np.flatnonzero(has_model).tolist()
        ]
        return [*rows, (None, other_rows)] if len(other_rows) else rows

    def _answer(self, method: str, model: Any, X: Any, params: Mapping[str, Any]) -> Any:
        has_classes = isinstance(self.classes, np.ndarray)
        raw = [name for name in _RAW_OPTIONS if params.get(name)]
        if raw:
            if has_classes and not np.array_equal(model.classes_, self.classes):
                raise InputError(f"{raw[0]}: a group lacks some classes, so its outputs are others")
            if (output := booster_output(model, X, params)) is not None:
                return output
            return getattr(model, method)(X, **params)
        if method in _BY_CLASS and self.classes is not None:
            return for_every_class(method, model, X, self.classes, params)
        if has_classes and len(getattr(model, "classes_", ())) == 1:
            params = {}  # It is no model of the user's, and always predicts its one class.
        answer = getattr(model, method)(X, **params)
        is_labels = method == "predict" and has_classes
        return one_label_a_row(np.asarray(answer)) if is_labels else answer


def key_text(key: Key) -> str:
    return repr(key[0] if len(key) == 1 else key)


def _features_out(model: Any, features: Any) -> Hashable:
    try:
        return tuple(model.get_feature_names_out())
    except AttributeError:
        return tuple(getattr(features, "columns", features.shape[1:]))


def _joined(parts: Sequence[Any], places: np.ndarray) -> Any:
    """Put the groups' answers together, in the order of the rows."""
    first = parts[0]
    if isinstance(first, tuple) or (isinstance(first, list) and np.ndim(first[0]) == 2):
        return type(first)(_joined(same, places) for same in zip(*parts, strict=True))
    if isinstance(first, pd.DataFrame):
        return pd.concat(parts).iloc[places]
    if is_other_frame(first):
        return rows_of_joined(parts, places)
    if any(map(sparse.issparse, parts)):
        return sparse.vstack(list(map(sparse.csr_matrix, parts)), "csr")[places]
    return np.concatenate(parts)[places]
