"""Opens the runs, saved models and pickles that earlier releases wrote.

These are the released formats (docs/reference/compatibility.md), and how each differs from what is
written now.

Format 1, written by 0.1.0:

- A failure has no `cause`: `upgrade_records`.
- A sweep saved no Pipeline, but only the library's own file and a part of `encoding.json`:
  `open_format_1_model` and `format_1_features`.
- A search used other folds and another encoding: `require_resumable`.
- A pickled search lacks the later options: `SearchDefaults`.

Format 2, as 0.2.0 wrote it:

- An `Encoder` holds an empty DataFrame in place of its columns' types: `upgrade_encoder_state`.
- Early stopping held out other rows: `require_resumable`.
- A pickled search or `PerGroup` lacks some attributes: `SearchDefaults` and `PerGroupDefaults`.

What is not here:

- A field that an old record lacks gets its default, in `records` or in `models.encoding`.
- Pickle finds a class by its module's path. 0.2.0 defined `Encoding` and `EncodedColumn` in
  `models.encoder`, and `Header` in `models.saved_groups`, so those modules must go on importing
  them.
- `analysis.summary` asks for fewer repeats of a run without `Measure.has_current_rule`, and
  `search.callers.sweeps.damage` checks a model that has no checksums by loading it. Both act on a
  field's default, and need the layers above this one.

Every run is read through this module, so it imports heavy libraries only inside functions. `models`
is above it too, so an `Encoding` is typed as `Any`.
"""

import json
import os
import re
from collections.abc import Sequence
from pathlib import Path
from typing import TYPE_CHECKING, Any

from msgspec.structs import replace

from throughput.errors import InputError
from throughput.records.experiment import CommandSpec, DataSpec, EstimatorSpec, WorkloadSpec
from throughput.records.run import DataSummary, Fitted, Manifest, SweepManifest

if TYPE_CHECKING:
    import numpy as np

    from throughput.data.columns import Values
    from throughput.data.frames import FrameKind
    from throughput.data.new_rows import TrainedColumns

# A failure's reason in format 1, such as "ValueError: no such store (job.py, line 7)".
_EXCEPTION = r"(?s)(?P<name>\w+): .*?(?P<place> \([^\s(]+, line \d+\))?"
# The end of a reason that quotes a command's output.
_QUOTED_OUTPUT = r"(?s)(; its output ends|(?<=matches nothing) in): .*"


def upgrade_records(manifest: Any, records: list[Any]) -> list[Any]:
    """Return the records of any kind of run as this release would have written them."""
    if manifest.format != 1:
        return records
    return [_with_cause(record, manifest) for record in records]


def _with_cause(record: Any, manifest: Any) -> Any:
    """Give a failure its `cause`: the part of its reason that holds no secret, and can be shared.

    Format 1 kept only the whole reason. Any other record is returned as it is.
    """
    if isinstance(manifest, SweepManifest) and isinstance(record, Fitted):
        reason = record.error
        workload = manifest.about.experiment.workload
    elif isinstance(manifest, Manifest):
        reason = record.reason
        workload = manifest.experiment.workload
    else:
        return record

    if not reason or record.cause:
        return record
    return replace(record, cause=_cause_in(reason, workload))


def _cause_in(reason: str, workload: WorkloadSpec) -> str:
    """Return a reason without the exception's message or command's output, which may be secret."""
    exception = re.fullmatch(_EXCEPTION, reason)
    if exception and not isinstance(workload, CommandSpec):
        return exception["name"] + (exception["place"] or "")
    return re.sub(_QUOTED_OUTPUT, "", reason)


def require_resumable(stored: SweepManifest) -> None:
    """Refuse to resume a sweep whose stored scores can't be compared with this release's."""
    experiment = stored.about.experiment
    if stored.format == 1 and isinstance(experiment.workload, EstimatorSpec):
        raise InputError(
            "can't resume, because version 0.1.0 used other folds and another encoding; finish it "
            "with that version, or start a new run with another --out"
        )

    version = stored.about.environment.packages.get("model-throughput")
    if version == "0.2.0" and experiment.sweep and experiment.sweep.early_stopping_rounds:
        raise InputError(
            "can't resume, because version 0.2.0 held out other rows for early stopping; start a "
            "new run with another --out"
        )


def open_format_1_model(
    model_file: Path, stored_encoding: Any, spec: DataSpec, data: DataSummary
) -> tuple[Any, "Format1Model"]:
    """Return the complete `Encoding` and the model of a sweep of format 1.

    `stored_encoding` is its `encoding.json`. `spec` and `data` are from its manifest.
    """
    encoding = _complete_encoding(stored_encoding, spec, data)
    return encoding, Format1Model(model_file, encoding.classes)


def _complete_encoding(encoding: Any, spec: DataSpec, data: DataSummary) -> Any:
    """Fill in the fields of an `Encoding` that format 1 kept only in the run's manifest.

    An `Encoding` says how the data's columns became features, so that new rows can be treated
    alike. A column's levels are its categories.
    """
    has_levels = any(column.levels for column in encoding.columns)
    # For an estimator that could not take native categories, 0.1.0 encoded the data a second time,
    # as one-hot. The stored encoding then describes only that second step.
    if encoding.categorical != spec.categorical and has_levels:
        raise InputError("version 0.1.0 did not store this model's levels; run the sweep again")

    headerless = None
    if spec.header is False and data.target:
        file_columns = len(data.columns) + 1 + len(set(spec.drop))  # The 1 is the target.
        headerless = file_columns, int(data.target)

    # One-hot features and libsvm were sparse, unless the estimator needed them dense.
    was_made_dense = any("dense input" in note for note in data.notes)
    was_libsvm = bool(spec.path and not encoding.columns)
    columns = [
        replace(column, decimal=spec.decimal, date_format=spec.date_format)
        for column in encoding.columns
    ]
    return replace(
        encoding,
        categorical=encoding.categorical if has_levels else "one-hot",
        columns=columns,
        width=data.features,
        sparse=not was_made_dense and (has_levels or was_libsvm),
        missing=list(spec.missing),
        headerless=headerless,
    )


def format_1_features(columns: "Sequence[Values]") -> "tuple[list[str], list[Values]]":
    """Return the names and columns of a frame for a model of format 1 with native categories.

    Such a model knows its features as f0, f1 and so on, and their levels by number.
    """
    names = [f"f{number}" for number in range(len(columns))]
    numbered = [replace(column, levels=range(len(column.levels))) for column in columns]
    return names, numbered


class Format1Model:
    """A model that is loaded from its library's own file, and predicts the user's labels.

    Format 1 trained on classes numbered from 0. `classes` has the label of each number.
    """

    def __init__(self, path: Path, classes: list[Any] | None) -> None:
        import numpy as np

        self._model, is_classifier = _load_library_file(path)
        if classes and not is_classifier and classes != list(range(len(classes))):
            raise InputError(
                "version 0.1.0 trained this regressor on the numbers of classes, and not on the "
                "target's values; run the sweep again"
            )

        labels = [
            int(label) if isinstance(label, float) and label.is_integer() else label
            for label in classes or ()
        ]
        self._labels = np.array(labels) if is_classifier and labels else None

        # LightGBM's booster has no `predict_proba`: its `predict` gives the probabilities.
        self._is_lightgbm = path.suffix == ".txt"
        has_probabilities = self._is_lightgbm or hasattr(self._model, "predict_proba")
        self.classes_ = labels if is_classifier and has_probabilities else []

    def predict(self, X: Any) -> "np.ndarray":
        import numpy as np

        if self._labels is None:
            return np.asarray(self._model.predict(X))
        numbers = self.predict_proba(X).argmax(1) if self._is_lightgbm else self._model.predict(X)
        return np.asarray(self._labels[numbers])

    def predict_proba(self, X: Any) -> "np.ndarray":
        import numpy as np

        chances = self._model.predict(X) if self._is_lightgbm else self._model.predict_proba(X)
        if chances.ndim != 2:  # Of two classes, a booster gives only the second's.
            chances = np.column_stack([1 - chances, chances])
        return np.asarray(chances)


def _load_library_file(path: Path) -> tuple[Any, bool]:
    """Return the model in a file of xgboost, LightGBM or joblib, and whether it is a classifier."""
    if path.suffix == ".json":
        import xgboost

        objective = json.loads(path.read_bytes())["learner"]["objective"]["name"]
        gives_classes = objective.startswith(("binary", "multi"))
        estimator = xgboost.XGBClassifier() if gives_classes else xgboost.XGBRegressor()
        estimator.load_model(path)
        return estimator, gives_classes

    if path.suffix == ".txt":
        import lightgbm

        booster = lightgbm.Booster(model_file=path)
        return booster, booster.params["objective"].startswith(("binary", "multiclass"))

    import joblib
    from sklearn.base import is_classifier

    model = joblib.load(path)
    return model, is_classifier(model)


def upgrade_encoder_state(state: dict[str, Any]) -> dict[str, Any]:
    """Return a pickled `Encoder`'s attributes, with `like` as the types of its columns.

    The `Encoder` turns new rows into features, and gives them the training columns' types from
    `like`. In 0.2.0, `like` was the user's DataFrame without its rows.
    """
    import pandas as pd

    from throughput.data.new_rows import TrainedColumn

    frame = state["like"]
    if not isinstance(frame, pd.DataFrame):
        return state

    columns = {}
    for label, dtype in frame.dtypes.items():
        column = TrainedColumn.of(frame[label])
        if isinstance(dtype, pd.StringDtype):
            column = column._replace(kind="text")
        elif dtype == "O":  # With no rows, there is no telling what its objects were.
            column = column._replace(kind="anything")
        columns[label] = column
    return state | {"like": columns}


class SearchDefaults:
    """A base of the search classes, with the options that a search pickled earlier may lack."""

    prune: bool = False
    time_budget: str | float | None = None
    cache: str | os.PathLike[str] | None = None
    early_stopping_rounds: int | None = None
    return_predictions: bool | str = False


class PerGroupDefaults:
    """A base of `PerGroup`, with the attributes that one pickled by 0.2.0 lacks."""

    early_stopping_rounds: int | None = None
    _trained_columns: "TrainedColumns | None" = None
    _frame_kind: "FrameKind | None" = None
