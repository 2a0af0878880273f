"""What each training library needs of its features and target, and the encoders that suit it.

An `Encoder` turns a table's columns into features, in the form that its `Encoding` describes.
Categories are "one-hot", "native" (pandas categories, for a library that handles them itself) or
"plain" (unencoded, for the user's own steps). Data that came as a matrix has no `columns`. A gap is
a missing value.
"""

import re
from collections.abc import Mapping
from typing import Any

import numpy as np
from msgspec.structs import replace
from scipy import sparse
from sklearn.compose import ColumnTransformer
from sklearn.pipeline import Pipeline

from throughput.data.columns import Values, unique_names
from throughput.data.dataset import require_memory, size_of
from throughput.data.encode import width_of
from throughput.data.new_rows import trained_columns
from throughput.data.table import Table
from throughput.errors import InputError
from throughput.models.encoder import Encoder, offset_for
from throughput.models.encoding import EncodedColumn, Encoding
from throughput.models.targets import NumberedClasses, ShiftedTarget
from throughput.records.experiment import DataSpec
from throughput.workloads.layout_params import own_name, parts_of

# The characters that each library refuses in a feature's name.
_FORBIDDEN = {"xgboost": r"[\[\]<]", "lightgbm": r'[\[\]{}":,\s]'}
# Adding a number to the target adds the same to these objectives' predictions.
_SHIFTABLE_OBJECTIVES = (
    *("reg:squarederror", "reg:absoluteerror", "reg:pseudohubererror", "reg:quantileerror"),
    *(None, "regression", "l1", "l2", "huber", "quantile"),  # LightGBM's.
)
# If a target's range is more than this share of its size, rounding loses very little.
_NARROW_RANGE = 1e-3

# As in scikit-learn's ColumnTransformer, a matrix that is less full than this stays sparse.
_SPARSE_DENSITY = 0.3
# A dense matrix is offered only if there is memory for this many copies of it.
_DENSE_COPIES = 3
# The size of the index that a sparse matrix keeps for each value.
_INDEX_BYTES = 4
# These refer to features by position or by name, both of which one-hot encoding changes.
_PER_FEATURE_PARAMS = (
    *("monotone_constraints", "interaction_constraints", "feature_weights"),
    *("monotonic_cst", "interaction_cst"),
)
# By package and class, the objectives with which a classifier predicts its likeliest class.
_PICKING_CLASSIFIERS = {
    ("lightgbm", "LGBMClassifier"): (None, "binary", "multiclass"),
    ("sklearn", "ExtraTreesClassifier"): (None,),
    ("sklearn", "RandomForestClassifier"): (None,),
    ("xgboost", "XGBClassifier"): ("binary:logistic", "multi:softprob"),
}


def last_step(model: Any) -> tuple[str, Any]:
    """Return the prefix of the final estimator's parameters, and that estimator."""
    prefix = ""
    while isinstance(model, Pipeline):
        name, model = model.steps[-1]
        prefix += f"{name}__"
    return prefix, model


def library_of(model: Any) -> str:
    """Return "xgboost", "lightgbm" or "sklearn" for a model of that library, or else "".

    A user's subclass counts as being of the first such library among its bases.
    """
    for base in type(model).__mro__:
        package = base.__module__.partition(".")[0]
        if package in ("xgboost", "lightgbm", "sklearn"):
            return package
    return ""


def predicts_likeliest_class(model: Any) -> bool:
    """Whether a fitted classifier's `predict` is known only to pick from its `predict_proba`.

    Its labels can then be taken from its probabilities, with no second pass through the model.
    """
    # This wrapper only renumbers the classes.
    if type(model) is NumberedClasses:
        model = model.estimator_
    package = type(model).__module__.partition(".")[0]
    objectives = _PICKING_CLASSIFIERS.get((package, type(model).__name__), ())
    return getattr(model, "objective", None) in objectives


def rounds_to_32_bits(model: Any) -> bool:
    """Whether an estimator, or one inside it, holds its features as 32-bit floats.

    Large values that are close together, such as timestamps, then need an offset to stay apart.
    """
    for part in parts_of(model).values():
        for base in type(part).__mro__:
            if base.__module__.startswith(("sklearn.tree.", "xgboost.")):
                return True
            if base.__module__.startswith("sklearn.ensemble.") and _is_made_of_trees(part, base):
                return True
    return False


def wrapper_for(final: Any, y: np.ndarray, has_classes: bool) -> type | None:
    """Return the class that must go round a final estimator for it to learn `y`, or None.

    xgboost takes only classes that are numbered from 0. A target whose values are large and close
    together must be shifted for a model that rounds to 32 bits.
    """
    if has_classes:
        is_xgboost_classifier = hasattr(final, "get_booster") and hasattr(final, "predict_proba")
        return NumberedClasses if is_xgboost_classifier else None
    # `offset_for` is 0 unless 32-bit floats would merge some of the values.
    if not offset_for(y) or np.ptp(y) > _NARROW_RANGE * np.abs(y).max():
        return None

    if library_of(final) not in ("xgboost", "lightgbm"):
        # scikit-learn's trees take a variance from sums of squares, where such values cancel.
        is_tree = rounds_to_32_bits(final)
        return ShiftedTarget if is_tree and getattr(final, "criterion", "") != "poisson" else None
    if final.objective not in _SHIFTABLE_OBJECTIVES:
        raise InputError(
            f"data.target: its values are too close for the 32-bit floats of {final.objective}; "
            "subtract a constant from them"
        )
    return ShiftedTarget


def encoders_for(
    table: Table,
    data: DataSpec,
    estimator: Any,
    params: Mapping[str, Any],
    given: Any,
    available_bytes: int,
) -> list[Encoder]:
    """Return the unfitted encoders that may suit an estimator, in the order in which to try them.

    `data` is the user's `[data]` settings, and `params` are one set of those to be searched.
    `given` is the user's own frame of features, or None. A dense matrix is offered only if it fits
    `available_bytes`.
    """
    dense = _dense_encoding(table, data, estimator)
    parts = parts_of(estimator).values()
    # Steps of the user's own were written for the user's columns, and not for encoded ones.
    has_steps = any(hasattr(part, "transform") for part in parts if part is not estimator)
    options: dict[str, Any] = {
        "shift": rounds_to_32_bits(estimator) and not has_steps,
        "forbidden": _FORBIDDEN.get(library_of(estimator), ""),
    }
    has_gaps = _has_gaps(table)
    if not dense.columns:  # The data came as a matrix.
        return _with_filling(_matrix_forms(table, dense, available_bytes), has_gaps, options)

    native = Encoder(replace(dense, categorical="native"), **options)
    like = None if given is None else trained_columns(given)
    plain = [Encoder(replace(dense, categorical="plain"), like=like)] if has_steps else []
    wants_native = data.categorical == "native"
    frames = [native, *plain] if wants_native and given is None else [*plain, native]

    has_categories = any(column.type == "categorical" for column in dense.columns)
    if has_categories and any(isinstance(part, ColumnTransformer) for part in parts):
        return frames  # It may pick columns by position, which one-hot encoding would change.

    one_hot = _with_filling(_matrix_forms(table, dense, available_bytes), has_gaps, options)
    if wants_native or _is_about_columns(estimator.get_params() | dict(params), dense):
        return frames + one_hot
    return [*plain, *one_hot, native]


def _has_gaps(table: Table) -> bool:
    """Whether any number among a table's features is NaN."""
    arrays = [column.array for column in table.features] or [table.matrix]
    return any(np.isnan(array.data if sparse.issparse(array) else array).any() for array in arrays)


def encoded_bytes(table: Table, encoding: Encoding) -> int:
    """Estimate the memory that a table's features take once they are encoded."""
    rows = len(table.target.array)
    item_bytes = np.dtype(encoding.dtype).itemsize
    if encoding.sparse and not encoding.columns:
        return size_of(table.matrix)
    if encoding.sparse or encoding.categorical != "one-hot":
        return rows * len(encoding.columns) * (item_bytes + _INDEX_BYTES)
    return rows * encoding.width * item_bytes


def _dense_encoding(table: Table, data: DataSpec, estimator: Any) -> Encoding:
    """Return a table's encoding as a dense one-hot matrix, from which its others are made."""
    names = unique_names(column.name for column in table.features)
    columns = [encoded_column(*pair) for pair in zip(names, table.features, strict=True)]
    is_xgboost = library_of(estimator) == "xgboost"  # It takes only 32-bit floats.
    is_32_bit = is_xgboost or (not columns and table.matrix.dtype == np.float32)
    return Encoding(
        columns=columns,
        width=sum(map(width_of, table.features)) if columns else table.matrix.shape[1],
        dtype="float32" if is_32_bit else "float64",
        first_index=table.first_index,
        missing=list(data.missing),
        # With no header, a column's name is its number.
        headerless=(table.file_columns, int(table.target.name)) if data.header is False else None,
    )


def encoded_column(name: str, column: Values) -> EncodedColumn:
    """Return a column's type and how it was written. Its levels and offset are learned later.

    `words` keeps a boolean's own spellings, such as "N" and "Y", for the user's own steps.
    """
    words = [column.spellings.get(value, "") for value in (0, 1)]
    has_own_words = column.type == "boolean" and any(
        word.lower() not in ("false", "true", "") for word in words
    )
    return EncodedColumn(
        name,
        column.type,
        decimal=column.decimal,
        date_format=column.date_format,
        words=words if has_own_words else [],
        has_zone=column.has_zone,
    )


def _matrix_forms(table: Table, dense: Encoding, available_bytes: int) -> list[Encoding]:
    """Return a sparse encoding if the matrix is mostly empty, and then `dense` if it has room."""
    if dense.columns:
        is_sparse = len(dense.columns) < _SPARSE_DENSITY * dense.width
    else:
        is_sparse = sparse.issparse(table.matrix)
    sparse_forms = [replace(dense, sparse=True)] if is_sparse else []

    needed_bytes = _DENSE_COPIES * encoded_bytes(table, dense)
    remedy = 'drop the columns with many categories, or set categorical = "native"'
    try:
        require_memory("the dense matrix", needed_bytes, available_bytes, remedy)
    except InputError:
        if not sparse_forms:
            raise
        return sparse_forms
    return [*sparse_forms, dense]


def _with_filling(forms: list[Encoding], has_gaps: bool, options: dict[str, Any]) -> list[Encoder]:
    """Return an encoder for each form and then, if there are gaps, one for each that fills them.

    Filling puts a column's mean in each gap, for an estimator that refuses NaN. `options` go to
    every encoder.
    """
    fills = (False, True) if has_gaps else (False,)
    return [Encoder(form, fill, **options) for fill in fills for form in forms]


def _is_about_columns(params: Mapping[str, Any], dense: Encoding) -> bool:
    """Whether a parameter refers to the table's columns, and not to its one-hot features.

    It is taken to, if it names features or reaches no further than the number of columns. Native
    categories are then tried first, since they keep one feature for each column.
    """
    for key, value in params.items():
        if own_name(key) not in _PER_FEATURE_PARAMS or value is None:
            continue

        # The value may be a list, an array, or text such as "(1,0,-1)".
        numbers = re.findall(r"\d+\.?\d*", str(np.array(value, object).tolist()))
        if "interaction" in key:  # The numbers are positions of features.
            feature_count = max(map(float, numbers), default=0) + 1
        else:
            feature_count = len(numbers)
        if isinstance(value, Mapping) or feature_count <= len(dense.columns):
            return True
    return False


def _is_made_of_trees(ensemble: Any, sklearn_class: type) -> bool:
    """Whether an ensemble is made of trees, going by one of scikit-learn's classes that it has."""
    name = sklearn_class.__name__
    if name.startswith(("AdaBoost", "Bagging")):
        return ensemble.estimator is None  # They take trees unless they are given another model.
    return name.startswith(
        ("ExtraTrees", "GradientBoosting", "IsolationForest", "RandomForest", "RandomTrees")
    )
