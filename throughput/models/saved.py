"""A sweep's saved model: writing its files, and predicting raw rows with them.

The files are the Pipeline, the library's own model, and `encoding.json`. A sweep is a run that
searches for the best model and saves it. Raw rows are as the user has them, and the Pipeline's
first step encodes them as features. Its `Encoding` describes how, and has no `columns` if the data
came as a matrix. A level is one of a category's values, and a gap is a missing value.
"""

import json
import re
import zlib
from collections import Counter
from collections.abc import Callable, Iterator
from contextlib import nullcontext
from pathlib import Path
from typing import Any, NamedTuple

import joblib
import msgspec
import numpy as np
from msgspec import Struct
from msgspec.structs import replace
from scipy import sparse

from throughput.data.columns import folded
from throughput.data.load import format_of, joined_up_to, read_batches
from throughput.errors import InputError, describe, located
from throughput.migrations import open_format_1_model
from throughput.models.encoder import encode
from throughput.models.encoding import Encoding
from throughput.models.libraries import predicts_likeliest_class
from throughput.models.reading import read_as_trained
from throughput.models.targets import NumberedClasses, ShiftedTarget, one_label_a_row
from throughput.records.experiment import DataSpec
from throughput.records.run import SweepManifest
from throughput.store import replacing

PIPELINE = "model.joblib"
ENCODING = "encoding.json"
_BATCH_ROWS = 10_000
MAX_BATCH_CELLS = 2**24
# The reader finds these by itself, so a new file need not have the same one as training.
_DETECTED_SEPARATORS = ("\t", "tab", ";", "|", ",", " ")
# The lists in a tree of xgboost's JSON that have a value for each node, apart from `parents`.
_NODE_FIELDS = (
    *("base_weights", "default_left", "left_children", "right_children", "loss_changes"),
    *("split_conditions", "split_indices", "split_type", "sum_hessian"),
)


class SavedFiles(NamedTuple):
    """The name of the library's own file, and the CRC-32 of every file by its name."""

    model_file: str
    checksums: dict[str, int]


def save_model(pipeline: Any, X: Any, folder: Path, pickled: Callable[[Any], bytes]) -> SavedFiles:
    """Write a fitted Pipeline, its last step in the library's own format, and `encoding.json`.

    `X` is what the last step was trained on. `pickled` returns the pickle of an object.
    """
    encoding = pipeline[0].encoding_
    model = pipeline[-1]
    classes = getattr(model, "classes_", None)
    encoding = replace(encoding, classes=None if classes is None else np.asarray(classes).tolist())
    if isinstance(model, ShiftedTarget):
        encoding = replace(encoding, target_offset=model.offset_)
    # The library's own file can't hold these wrappers, so the encoding says what they did.
    if isinstance(model, NumberedClasses | ShiftedTarget):
        model = model.estimator_

    library = type(model).__module__.partition(".")[0]
    if library == "xgboost":
        model_file = "best_model.json"
        model_bytes, encoding = _xgboost_file(model, X, encoding)
    elif library == "lightgbm":
        model_file = "best_model.txt"
        model_bytes = _lightgbm_file(model, encoding)
    else:
        model_file = "best_model.joblib"
        model_bytes = pickled(model)
        if encoding.sparse and _holds_xgboost(model):  # It learned absent cells as missing values.
            key = "one_hot_zero" if encoding.columns else "zero"
            encoding = replace(encoding, **{key: "missing"})

    contents = {
        model_file: model_bytes,
        ENCODING: msgspec.json.encode(encoding),
        PIPELINE: pickled(pipeline),
    }
    for name, content in contents.items():
        with replacing(folder / name) as file:
            file.write(content)
    checksums = {name: zlib.crc32(content) for name, content in contents.items()}
    return SavedFiles(model_file, checksums)


def _holds_xgboost(model: Any) -> bool:
    """Whether an estimator, such as a Pipeline or an ensemble, has one of xgboost's inside it."""
    return any(hasattr(value, "get_booster") for value in model.get_params().values())


def _lightgbm_file(model: Any, encoding: Encoding) -> bytes:
    """Return LightGBM's text of a model, with the encoding's names for its features.

    The encoder may have given it a matrix, whose features it knows only by number.
    """
    text: str = model.booster_.model_to_string()
    if encoding.features:
        line = f"feature_names={' '.join(encoding.features)}"
        text = re.sub(r"(?m)^feature_names=.*$", lambda _: line, text, count=1)
    return text.encode()


def _xgboost_file(model: Any, X: Any, encoding: Encoding) -> tuple[bytes, Encoding]:
    """Return xgboost's JSON of a model that was trained on X, and the encoding to go with it.

    xgboost learns a sparse matrix's absent cells as missing values, where a dense matrix has 0. So
    splits on indicators are rewritten to take both alike. If the data came as a matrix with other
    features too, the encoding says that 0 must be given as missing.
    """
    # The file may hold NaN, which msgspec neither reads nor writes, but passes on as it is.
    document = json.loads(model.get_booster().save_raw("json"), parse_constant=msgspec.Raw)
    learner = document["learner"]
    learner["feature_names"] = encoding.features

    if sparse.issparse(X):
        is_indicator = _indicator_features(X, encoding)
        if not encoding.columns and not is_indicator.all():
            encoding = replace(encoding, zero="missing")
        booster = learner["gradient_booster"]
        forest = booster.get("gbtree", booster)["model"]  # DART holds a gbtree.
        for tree in forest.get("trees", ()):
            _send_zero_with_missing(tree, is_indicator)
    return msgspec.json.encode(document), encoding


def _indicator_features(X: Any, encoding: Encoding) -> np.ndarray:
    """Return for each feature of a CSR matrix whether it is an indicator: either 1 or absent."""
    if not encoding.columns:
        other_values = np.bincount(X.indices, X.data != 1, X.shape[1])
        return np.asarray(other_values == 0)

    is_one_hot = [column.type == "categorical" for column in encoding.columns]
    widths = [
        len(column.levels) if column.type == "categorical" else 1 for column in encoding.columns
    ]
    return np.repeat(is_one_hot, widths)


def _send_zero_with_missing(tree: dict[str, Any], is_indicator: np.ndarray) -> None:
    """Rewrite each split on a feature that is 1 or absent as `x < 0.5`, with missing to the left.

    The tree then gives the same for 0 as for missing. xgboost expects a right child to follow its
    sibling, so where 1 went left the two nodes change places.
    """
    nodes = {name: np.array(tree[name]) for name in _NODE_FIELDS}
    left = nodes["left_children"]
    right = nodes["right_children"]
    splits = np.flatnonzero(left >= 0)  # A leaf has -1 for its children.
    splits = splits[is_indicator[nodes["split_indices"][splits]]]
    swapped = splits[nodes["split_conditions"][splits] > 1]

    nodes["split_conditions"][splits] = 0.5
    nodes["default_left"][splits] = 1

    order = np.arange(len(left))
    order[left[swapped]] = right[swapped]
    order[right[swapped]] = left[swapped]
    tree |= {name: values[order].tolist() for name, values in nodes.items()}

    for side in ("left_children", "right_children"):
        for parent, child in enumerate(tree[side]):
            if child >= 0:
                tree["parents"][child] = parent


class Predictions(NamedTuple):
    """The predictions for some rows, and what a user should be told about those rows.

    `probabilities` has a column for each class. `unseen` counts cells with new levels, by column.
    With a model for each group, `fallback_reasons` says why a row took the model of all rows.
    `empty_rows` counts a file's rows that had nothing in them.
    """

    labels: np.ndarray
    probabilities: np.ndarray | None
    unseen: Counter[str]
    fallback_reasons: np.ndarray | None = None
    empty_rows: int = 0


class SavedModel(Struct, frozen=True):
    """A sweep's best model, loaded to predict raw rows.

    `estimator` takes encoded features. `spec` is how the training data was read. `like` has the
    types of the user's own training frame, if the estimator takes such a frame.
    """

    encoding: Encoding
    estimator: Any
    spec: DataSpec
    like: Any = None

    @classmethod
    def open(cls, folder: Path, manifest: SweepManifest, model_file: str) -> "SavedModel":
        """Load a sweep's saved model. `model_file` is the name of the library's own file.

        `manifest` is the sweep's record of its settings and its data.
        """
        spec = manifest.about.experiment.data or DataSpec()
        data = manifest.about.data
        assert data
        try:
            # Release 0.1.0 saved no Pipeline, but only the library's own file and the encoding.
            if manifest.format == 1:
                parts = open_format_1_model(folder / model_file, _read_encoding(folder), spec, data)
                return cls(*parts, spec)
            pipeline = joblib.load(folder / PIPELINE)
        except InputError:
            raise
        except Exception as error:  # Unpickling can raise anything.
            raise InputError(f"its model can't be loaded: {describe(error)}") from error

        encoder = pipeline[0]
        return cls(encoder.encoding_, pipeline[-1], spec, encoder.like)

    @property
    def classes(self) -> list[Any]:
        """The labels that have a probability, in the order of its columns."""
        has_classes = hasattr(self.estimator, "predict_proba")
        return np.asarray(getattr(self.estimator, "classes_", [])).tolist() if has_classes else []

    @property
    def column_names(self) -> list[str]:
        """The names of the raw columns that a prediction needs."""
        return [column.name for column in self.encoding.columns]

    def predict(self, X: Any) -> Predictions:
        """Encode raw rows and predict them. Any error of the model's becomes an `InputError`."""
        features, unseen = encode(X, self.encoding, self.like)
        try:
            return self._predict_features(features, X)._replace(unseen=unseen)
        except InputError:
            raise
        except Exception as error:  # It is the library's own, or that of the user's code.
            is_about_gaps = self.encoding.columns and re.search("NaN|[Mm]issing", str(error))
            gap = self._first_gap_text(X, features) if is_about_gaps else ""
            reason = describe(error).splitlines()[0]
            refusal = InputError(f"{gap}the model can't predict these rows ({reason})")
            for note in getattr(error, "__notes__", ()):
                refusal.add_note(note)
            raise refusal from error

    def _predict_features(self, features: Any, X: Any) -> Predictions:
        """Predict encoded features. `X` has their raw rows, from which a subclass takes keys."""
        if not hasattr(self.estimator, "predict"):
            raise InputError(f"a {type(self.estimator).__name__} makes no predictions")

        probabilities = self.estimator.predict_proba(features) if self.classes else None
        if probabilities is not None and predicts_likeliest_class(self.estimator):
            # This saves a second pass through the model.
            labels = np.asarray(self.estimator.classes_)[probabilities.argmax(axis=1)]
        else:
            labels = np.asarray(self.estimator.predict(features))
        return Predictions(one_label_a_row(labels), probabilities, Counter())

    def _first_gap_text(self, X: Any, features: Any) -> str:
        """Return the start of a message that says where a value is missing, or "" if none is.

        Categories are looked at last, since a gap among numbers is likelier to have been refused.
        """
        if self.like is not None:
            gaps = [column.isna().to_numpy() for _, column in features.items()]
        else:
            gaps = [column.missing for column in read_as_trained(X, self.encoding)]

        pairs = zip(self.encoding.columns, gaps, strict=True)
        for column, is_missing in sorted(pairs, key=lambda pair: pair[0].type == "categorical"):
            if is_missing.any():
                row = is_missing.argmax() + 1
                return f'column "{column.name}" has no value in data row {row}: '
        return ""

    def predict_file(self, path: Path, reading: DataSpec) -> Iterator[Predictions]:
        """Yield the predictions for a file's rows, a batch at a time.

        The options in `reading` overrule those that the training data was read with.
        """
        # The header is found by these names, ignoring case and spacing.
        names = {folded(name) for name in self.column_names}
        spec = self._spec_for_file(reading)
        first_index = self.encoding.first_index
        rows_done = 0

        with located(path):
            batches = read_batches(path, spec, lambda name: folded(name) in names, keep_empty=True)
            if format_of(path, spec) != "libsvm":
                batches = joined_up_to(self._batch_rows(), batches)
            elif first_index is None:
                first_index = self._first_index_of(path, spec)

            for batch in batches:
                # A message counts rows from the start of its batch.
                with located(f"after {rows_done:,} rows") if rows_done else nullcontext():
                    if sparse.issparse(batch):
                        predictions = self._predict_libsvm(batch, first_index or 0)
                    else:
                        predictions = self.predict(batch)._replace(empty_rows=batch.empty_rows)
                rows_done += len(predictions.labels)
                yield predictions

    def _spec_for_file(self, reading: DataSpec) -> DataSpec:
        """Return `reading`, with the options of training that a new file could not show itself."""
        trained = self.spec
        inherited: dict[str, Any] = {
            "header": trained.header,
            "encoding": trained.encoding,
            # The reader detects every other thousands mark.
            "thousands": "_" if trained.thousands == "_" else None,
        }
        # With no header to find, nothing shows where the table starts.
        if trained.header is False:
            inherited["skip_rows"] = trained.skip_rows
        if trained.separator is not None and trained.separator not in _DETECTED_SEPARATORS:
            inherited["separator"] = trained.separator
        return msgspec.convert(inherited | msgspec.to_builtins(reading), DataSpec)

    def _batch_rows(self) -> int:
        """Return how many rows to predict at once: as many as the limits on rows and cells allow.

        Each column costs some time in each batch, so a wide table needs many rows in one.
        """
        return min(_BATCH_ROWS, MAX_BATCH_CELLS // self._cells_in_a_row())

    def _cells_in_a_row(self) -> int:
        """Return how many values one row takes, as raw columns or as dense features."""
        dense_features = 0 if self.encoding.sparse else self.encoding.width
        return max(1, len(self.encoding.columns), dense_features)

    def _predict_libsvm(self, X: Any, first_index: int) -> Predictions:
        """Predict a libsvm file's matrix, whose features are numbered from `first_index`.

        A file is only as wide as its last index, so it is padded. Values at indices that training
        lacked are dropped, and counted as unseen.
        """
        end = first_index + self.encoding.width
        X.resize(X.shape[0], max(X.shape[1], end))
        features = X[:, first_index:end]

        dropped = X.nnz - features.nnz
        unseen = Counter(indices=dropped) if dropped else Counter[str]()
        return self.predict(features)._replace(unseen=unseen)

    def _first_index_of(self, path: Path, spec: DataSpec) -> int:
        """Return whether a libsvm file counts its features from 0 or 1, going by its indices.

        Only a count from 0 has the index 0, and only a count from 1 reaches the model's width.
        """
        # A libsvm file has no header, so no name is looked for.
        for X in read_batches(path, spec, lambda name: False):
            if X.nnz and (X.indices.min() == 0 or X.indices.max() == self.encoding.width):
                return min(1, int(X.indices.min()))
        raise InputError(
            "the model does not record whether libsvm indices count from 0 or 1, and this file "
            f"uses neither 0 nor {self.encoding.width}; add such a pair with the value 0"
        )


def _read_encoding(folder: Path) -> Encoding:
    return msgspec.json.decode((folder / ENCODING).read_bytes(), type=Encoding)
