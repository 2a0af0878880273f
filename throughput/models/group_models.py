"""Sends each row to its group's model, or to the model of all rows.

A group is the rows with the same values in some columns, and those values are its key. The model of
all rows was trained on every group, and stands in for any that has no model. A `Partition` has the
keys of some rows' groups, and each group's row numbers.
"""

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
# The methods that give a column for each class.
_BY_CLASS = ("decision_function", "predict_log_proba", "predict_proba")
# With these, xgboost and LightGBM give their trees' own outputs, and neither labels nor chances.
_RAW_OPTIONS = ("output_margin", "pred_contrib", "raw_score", *BOOSTER_OPTIONS)


class GroupModels(NamedTuple):
    """The fitted models of all groups, which together predict any rows.

    `without_model` says why a group of the training data has none: "small" or "failed". `classes`
    are those of all rows, in sorted order, or a list of those for several targets. It is None if
    the models are not classifiers.
    """

    models: StoredModels
    without_model: Mapping[Key, str]
    classes: Any
    # The kind of frame that the models were fitted on, if that was not pandas'.
    frame_kind: FrameKind | None = None

    def with_trained_keys(self, partition: Partition, names: Sequence[Hashable]) -> Partition:
        """Return new rows' partition with each key spelled as it was in training.

        A float key may have changed between 32 and 64 bits, and would then find no model. `names`
        are those of the key's columns, for messages.
        """
        if all(map(self.models.has, partition.keys)):
            return partition
        trained_keys = [*self.models.group_keys(), *self.without_model]
        return with_known_keys(partition, trained_keys, names)

    def fallback_reasons(self, partition: Partition) -> np.ndarray:
        """Return for each row why it takes the model of all rows, or None if it does not.

        The reason is "small", "failed", or "unseen" for a key that training never had.
        """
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
        """Call each of `methods` on every row's model, and return a result for each, in row order.

        `partition` divides X into groups. Each model gets `params` whole, and its own rows of
        `params_by_row`. A model may be given the frame X itself, and may write on it.
        """
        # For a frame of plain numbers, an array saves each model its slow checks of a DataFrame.
        may_use_array = not self.frame_kind and is_plain_frame(X) and "transform" not in methods
        get_array = cache(lambda: X.to_numpy())
        rows_by_model = self._rows_of_each_model(partition)
        if not rows_by_model:
            raise InputError("there are no rows to predict")

        answers_by_model = []
        output_columns = set()
        for key, rows in rows_by_model:
            options = {**(params or {}), **take_all(params_by_row or {}, rows)}
            try:
                model, takes_array = self.models.ready_to_predict(key, may_use_array)
                if takes_array:
                    # With a frame's order in memory, sums have the same last digits.
                    features = in_frame_order(get_array()[rows])
                elif len(partition.keys) == 1 and hasattr(X, "iloc"):
                    features = X
                else:
                    features = take(X, rows)
                if self.frame_kind:
                    features = self.frame_kind.from_pandas(features)
                answers = [self._call_model(method, model, features, options) for method in methods]
            except Exception as error:
                error.add_note(f"This was the model of {key_text(key) if key else 'all rows'}.")
                raise
            answers_by_model.append(answers)
            if "transform" in methods:
                output_columns.add(_output_columns(model, answers[0]))
        if len(output_columns) > 1:
            raise InputError("the groups' models make different columns, which can't be one table")

        # Where each row of X is, once the models' answers are put end to end.
        places = np.empty(len(partition.order), np.intp)
        places[np.concatenate([rows for _, rows in rows_by_model])] = np.arange(len(places))
        return [_joined(parts, places) for parts in zip(*answers_by_model, strict=True)]

    def _rows_of_each_model(self, partition: Partition) -> list[tuple[Key | None, np.ndarray]]:
        """Return each needed model's key and its rows' positions.

        The key of the model of all rows is None.
        """
        has_model = np.array(list(map(self.models.has, partition.keys)), bool)
        fallback_rows = np.flatnonzero(~has_model[partition.group_of_each_row()])
        if len(fallback_rows) and not self.models.has(None):
            lacking = [key for key in partition.keys if not self.models.has(key)]
            raise InputError(
                f"there is no model of all rows, and none for {plural(len(lacking), 'group')} of "
                f"these rows: {listing([key_text(key) for key in lacking])}"
            )

        rows_by_model: list[tuple[Key | None, np.ndarray]] = [
            (partition.keys[group], partition.rows_of(group))
            for group in np.flatnonzero(has_model).tolist()
        ]
        if len(fallback_rows):
            rows_by_model.append((None, fallback_rows))
        return rows_by_model

    def _call_model(self, method: str, model: Any, X: Any, params: Mapping[str, Any]) -> Any:
        """Call a method of one model, and return its answer in the form that all groups share.

        That form has a column for each class of all rows, though the group may lack some, or else
        one label for each row.
        """
        has_classes = isinstance(self.classes, np.ndarray)
        raw_options = [name for name in _RAW_OPTIONS if params.get(name)]
        if raw_options:
            if has_classes and not np.array_equal(model.classes_, self.classes):
                raise InputError(
                    f"{raw_options[0]}: a group lacks some classes, so its outputs are others"
                )
            # This is None unless the output is one that only xgboost's booster gives.
            output = booster_output(model, X, params)
            return getattr(model, method)(X, **params) if output is None else output

        if method in _BY_CLASS and self.classes is not None:
            return for_every_class(method, model, X, self.classes, params)

        if has_classes and len(getattr(model, "classes_", ())) == 1:
            params = {}  # A DummyClassifier stands in for the user's model, and takes no options.
        answer = getattr(model, method)(X, **params)
        is_labels = method == "predict" and has_classes
        return one_label_a_row(np.asarray(answer)) if is_labels else answer


def key_text(key: Key) -> str:
    """Return a group's key as a message shows it. A key of one column is shown as its value."""
    return repr(key[0] if len(key) == 1 else key)


def _output_columns(model: Any, features: Any) -> Hashable:
    """Return what tells a transformer's columns from another's: their names, or their count."""
    try:
        return tuple(model.get_feature_names_out())
    except AttributeError:
        return tuple(getattr(features, "columns", features.shape[1:]))


def _joined(parts: Sequence[Any], places: np.ndarray) -> Any:
    """Join the models' answers into one of the same type, whose row n is their row `places[n]`."""
    first = parts[0]
    # Some methods give several arrays, such as one for each target. Each is joined by itself.
    if isinstance(first, tuple) or (isinstance(first, list) and np.ndim(first[0]) == 2):
        return type(first)(_joined(arrays, places) for arrays in zip(*parts, strict=True))
    if isinstance(first, pd.DataFrame):
        return pd.concat(parts).iloc[places]
    if is_other_frame(first):
        return rows_of_joined(parts, places)
    if any(map(sparse.issparse, parts)):
        matrices = [sparse.csr_matrix(part) for part in parts]
        return sparse.vstack(matrices, "csr")[places]
    return np.concatenate(parts)[places]
