"""A sweep's saved model: writing its files, and predicting raw rows with them.

The files are the Pipeline, the library's own model, and `encoding.json`.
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

PIPELINE, ENCODING = "model.joblib", "encoding.json"
_BATCH_ROWS = 10_000
MAX_BATCH_CELLS = 2**24
_NODE_FIELDS = (
    *("base_weights", "default_left", "left_children", "right_children", "loss_changes"),
    *("split_conditions", "split_indices", "split_type", "sum_hessian"),
)


class SavedFiles(NamedTuple):
    """The name of the library's own file, and the CRC-32 of every file by its name."""

    model_file: str
    checksums: dict[str, int]


def save_model(pipeline: Any, X: Any, folder: Path, pickled: Callable[[Any], bytes]) -> SavedFiles:
    """`X` is what the last step was trained on."""
    encoding, model = pipeline[0].encoding_, pipeline[-1]
    classes = getattr(model, "classes_", None)
    encoding = replace(encoding, classes=None if classes is None else np.asarray(classes).tolist())
    if isinstance(model, ShiftedTarget):
        encoding = replace(encoding, target_offset=model.offset_)
    if isinstance(model, NumberedClasses | ShiftedTarget):
        model = model.estimator_

    library = type(model).__module__.partition(".")[0]
    if library == "xgboost":
        name, (content, encoding) = "best_model.json", _xgboost_file(model, X, encoding)
    elif library == "lightgbm":
        name, content = "best_model.txt", _lightgbm_file(model, encoding)
    else:
        name, content = "best_model.joblib", pickled(model)
        if encoding.sparse and any(hasattr(p, "get_booster") for p in model.get_params().values()):
            key = "one_hot_zero" if encoding.columns else "zero"
            encoding = replace(encoding, **{key: "missing"})
    contents = {name: content, ENCODING: msgspec.json.encode(encoding), PIPELINE: pickled(pipeline)}
    for file_name, content in contents.items():
        with replacing(folder / file_name) as file:
            file.write(content)
    return SavedFiles(name, {own: zlib.crc32(content) for own, content in contents.items()})


def _lightgbm_file(model: Any, encoding: Encoding) -> bytes:
    text: str = model.booster_.model_to_string()
    if encoding.features:
        line = f"feature_names={' '.join(encoding.features)}"
        text = re.sub(r"(?m)^feature_names=.*$", lambda _: line, text, count=1)
    return text.encode()


def _xgboost_file(model: Any, X: Any, encoding: Encoding) -> tuple[bytes, Encoding]:
    """xgboost learns a sparse matrix's gaps as missing values, and a dense one has 0 there."""
    # The file may hold NaN, which msgspec neither reads nor writes, but passes on as it is.
    document = json.loads(model.get_booster().save_raw("json"), parse_constant=msgspec.Raw)
    learner = document["learner"]
    learner["feature_names"] = encoding.features
    if sparse.issparse(X):
        is_indicator = np.bincount(X.indices, X.data != 1, X.shape[1]) == 0
        if encoding.columns:
            widths = [len(c.levels) if c.type == "categorical" else 1 for c in encoding.columns]
            is_indicator = np.repeat([c.type == "categorical" for c in encoding.columns], widths)
        elif not is_indicator.all():
            encoding = replace(encoding, zero="missing")
        booster = learner["gradient_booster"]
        forest = booster.get("gbtree", booster)["model"]  # DART holds a gbtree.
        for tree in forest.get("trees", ()):
            _send_zero_with_missing(tree, is_indicator)
    return msgspec.json.encode(document), encoding


def _send_zero_with_missing(tree: dict[str, Any], is_indicator: np.ndarray) -> None:
    """Rewrite each split on a feature that is 1 or absent as `x < 0.5`, with missing to the left.

    The tree then gives the same for 0 as for missing. xgboost expects a right child to follow its
    sibling, so where 1 went left the two nodes change places.
    """
    nodes = {name: np.array(tree[name]) for name in _NODE_FIELDS}
    left, right = nodes["left_children"], nodes["right_children"]
    splits = np.flatnonzero(left >= 0)
    splits = splits[is_indicator[nodes["split_indices"][splits]]]
    swapped = splits[nodes["split_conditions"][splits] > 1]
    nodes["split_conditions"][splits], nodes["default_left"][splits] = 0.5, 1
    order = np.arange(len(left))
    order[left[swapped]], order[right[swapped]] = right[swapped], left[swapped]
    tree |= {name: values[order].tolist() for name, values in nodes.items()}
    for side in ("left_children", "right_children"):
        for parent, child in enumerate(tree[side]):
            if child >= 0:
                tree["parents"][child] = parent


class Predictions(NamedTuple):
    """`probabilities` has a column for each class. `unseen` counts new levels by column.

    With a model for each group, `fallback_reasons` says why a row took the model of all rows.
    `empty_rows` counts a file's rows that had nothing in them.
    """

    labels: np.ndarray
    probabilities: np.ndarray | None
    unseen: Counter[str]
    fallback_reasons: np.ndarray | None = None
    empty_rows: int = 0


class SavedModel(Struct, frozen=True):
    """`estimator` takes encoded features. `spec` is how the training data was read.

    `like` is as in `Encoder`.
    """

    encoding: Encoding
    estimator: Any
    spec: DataSpec
    like: Any = None

    @classmethod
    def open(cls, folder: Path, manifest: SweepManifest, model_file: str) -> "SavedModel":
        spec, data = manifest.about.experiment.data or DataSpec(), manifest.about.data
        assert data
        try:
            if manifest.format == 1:
                parts = open_format_1_model(folder / model_file, _read_encoding(folder), spec, data)
                return cls(*parts, spec)
            pipeline = joblib.load(folder / PIPELINE)
        except InputError:
            raise
        except Exception as error:  # Unpickling can raise anything.
            raise InputError(f"its model can't be loaded: {describe(error)}") from error
        return cls(pipeline[0].encoding_, pipeline[-1], spec, pipeline[0].like)

    @property
    def classes(self) -> list[Any]:
        """The labels that have a probability, in the order of its columns."""
        has_classes = hasattr(self.estimator, "predict_proba")
        return np.asarray(getattr(self.estimator, "classes_", [])).tolist() if has_classes else []

    @property
    def column_names(self) -> list[str]:
        return [column.name for column in self.encoding.columns]

    def predict(self, X: Any) -> Predictions:
        features, unseen = encode(X, self.encoding, self.like)
        try:
            return self._predict_features(features, X)._replace(unseen=unseen)
        except InputError:
            raise
        except Exception as error:  # It is the library's own, or that of the user's code.
            is_about_gaps = self.encoding.columns and re.search("NaN|[Mm]issing", str(error))
            gap = self._first_gap(X, features) if is_about_gaps else ""
            reason = describe(error).splitlines()[0]
            refusal = InputError(f"{gap}the model can't predict these rows ({reason})")
            for note in getattr(error, "__notes__", ()):
                refusal.add_note(note)
            raise refusal from error

    def _predict_features(self, features: Any, X: Any) -> Predictions:
        """`X` has the raw rows that the features were made of."""
        if not hasattr(self.estimator, "predict"):
            raise InputError(f"a {type(self.estimator).__name__} makes no predictions")
        probabilities = self.estimator.predict_proba(features) if self.classes else None
        if probabilities is not None and predicts_likeliest_class(self.estimator):
            labels = np.asarray(self.estimator.classes_)[probabilities.argmax(axis=1)]
        else:
            labels = np.asarray(self.estimator.predict(features))
        return Predictions(one_label_a_row(labels), probabilities, Counter())

    def _first_gap(self, X: Any, features: Any) -> str:
        """Begin a message with the place of a missing value. One among numbers is the likeliest."""
        if self.like is not None:
            gaps = [column.isna().to_numpy() for _, column in features.items()]
        else:
            gaps = [column.missing for column in read_as_trained(X, self.encoding)]
        pairs = zip(self.encoding.columns, gaps, strict=True)
        for column, is_missing in sorted(pairs, key=lambda pair: pair[0].type == "categorical"):
            if is_missing.any():
                return (
                    f'column "{column.name}" has no value in data row {is_missing.argmax() + 1}: '
                )
        return ""

    def predict_file(self, path: Path, reading: DataSpec) -> Iterator[Predictions]:
        """The options in `reading` overrule those that the training data was read with."""
        trained, names = self.spec, set(map(folded, self.column_names))
        kept: dict[str, Any] = {"header": trained.header, "encoding": trained.encoding}
        kept |= {"thousands": "_" if trained.thousands == "_" else None}
        if trained.header is False:
            kept |= {"skip_rows": trained.skip_rows}
        if trained.separator not in (None, *"\t;|, ", "tab"):  # The others are found.
            kept |= {"separator": trained.separator}
        spec = msgspec.convert(kept | msgspec.to_builtins(reading), DataSpec)
        rows, first_index = 0, self.encoding.first_index
        with located(path):
            batches = read_batches(path, spec, lambda n: folded(n) in names, keep_empty=True)
            if format_of(path, spec) != "libsvm":
                batches = joined_up_to(self._batch_rows(), batches)
            elif first_index is None:
                first_index = self._first_index_of(path, spec)
            for batch in batches:
                with located(f"after {rows:,} rows") if rows else nullcontext():
                    if sparse.issparse(batch):
                        predictions = self._predict_libsvm(batch, first_index or 0)
                    else:
                        predictions = self.predict(batch)._replace(empty_rows=batch.empty_rows)
                rows += len(predictions.labels)
                yield predictions

    def _batch_rows(self) -> int:
        """Each column costs some time in each batch, so a wide table needs many rows in one."""
        return min(_BATCH_ROWS, MAX_BATCH_CELLS // self._cells_in_a_row())

    def _cells_in_a_row(self) -> int:
        encoding = self.encoding
        return max(1, len(encoding.columns), 0 if encoding.sparse else encoding.width)

    def _predict_libsvm(self, X: Any, first_index: int) -> Predictions:
        """A file is only as wide as its last index, and may have indices that training lacked."""
        end = first_index + self.encoding.width
        X.resize(X.shape[0], max(X.shape[1], end))
        known = X[:, first_index:end]
        return self.predict(known)._replace(unseen=+Counter(indices=X.nnz - known.nnz))

    def _first_index_of(self, path: Path, spec: DataSpec) -> int:
        """Settle whether a libsvm file counts from 0 or 1, where the model does not say."""
        for X in read_batches(path, spec, lambda name: False):
            if X.nnz and (X.indices.min() == 0 or X.indices.max() == self.encoding.width):
                return min(1, int(X.indices.min()))
        raise InputError(
            "the model does not record whether libsvm indices count from 0 or 1, and this file "
            f"uses neither 0 nor {self.encoding.width}; add such a pair with the value 0"
        )


def _read_encoding(folder: Path) -> Encoding:
    return msgspec.json.decode((folder / ENCODING).read_bytes(), type=Encoding)
