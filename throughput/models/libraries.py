"""What each training library needs of its features and target, and the encoders that suit it."""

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
_SHIFTABLE = ("reg:squarederror", "reg:absoluteerror", "reg:pseudohubererror", "reg:quantileerror")

# As in scikit-learn's ColumnTransformer, a matrix that is less full than this stays sparse.
_SPARSE_DENSITY = 0.3
# These refer to features by position or by name, both of which one-hot encoding changes.
_PER_FEATURE = (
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
    """A user's subclass counts as being of the library that it comes from."""
    modules = (kind.__module__.partition(".")[0] for kind in type(model).__mro__)
    return next((name for name in modules if name in (*_FORBIDDEN, "sklearn")), "")


def predicts_likeliest_class(model: Any) -> bool:
    """Whether a fitted classifier's `predict` is known only to pick from its `predict_proba`."""
    if type(model) is NumberedClasses:
        model = model.estimator_
    package = type(model).__module__.partition(".")[0]
    objectives = _PICKING_CLASSIFIERS.get((package, type(model).__name__), ())
    return getattr(model, "objective", None) in objectives


def rounds_to_32_bits(model: Any) -> bool:
    """Whether an estimator, or one inside it, holds its features as 32-bit floats."""
    return any(
        kind.__module__.startswith(("sklearn.tree.", "xgboost."))
        or (kind.__module__.startswith("sklearn.ensemble.") and _is_made_of_trees(part, kind))
        for part in parts_of(model).values()
        for kind in type(part).__mro__
    )


def wrapper_for(final: Any, y: np.ndarray, has_classes: bool) -> type | None:
    """Return the class that must go round a final estimator for it to learn this target."""
    is_boosting = library_of(final) in ("xgboost", "lightgbm")
    if has_classes:
        is_xgboost_classifier = hasattr(final, "get_booster") and hasattr(final, "predict_proba")
        return NumberedClasses if is_xgboost_classifier else None
    if not offset_for(y) or np.ptp(y) > 1e-3 * np.abs(y).max():  # Rounding then loses very little.
        return None
    if not is_boosting:
        # scikit-learn's trees take a variance from sums of squares, where such values cancel.
        is_tree = rounds_to_32_bits(final)
        return ShiftedTarget if is_tree and getattr(final, "criterion", "") != "poisson" else None
    if final.objective not in (*_SHIFTABLE, None, "regression", "l1", "l2", "huber", "quantile"):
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
    """`params` are those of a candidate. `given` is the user's own frame of features, or None."""
    dense = _dense_encoding(table, data, estimator)
    parts = parts_of(estimator).values()
    # Steps of the user's own were written for the user's columns, and not for encoded ones.
    has_steps = any(hasattr(part, "transform") for part in parts if part is not estimator)
    options: dict[str, Any] = {
        "shift": rounds_to_32_bits(estimator) and not has_steps,
        "forbidden": _FORBIDDEN.get(library_of(estimator), ""),
    }
    values = [column.array for column in table.features] or [table.matrix]
    has_gaps = any(np.isnan(part.data if sparse.issparse(part) else part).any() for part in values)
    if not dense.columns:
        forms = _matrix_forms(table, dense, available_bytes)
        return _with_filling(forms, has_gaps, options)

    native = Encoder(replace(dense, categorical="native"), **options)
    like = None if given is None else trained_columns(given)
    plain = [Encoder(replace(dense, categorical="plain"), like=like)] if has_steps else []
    is_widened = any(column.type == "categorical" for column in dense.columns)
    is_native = data.categorical == "native"
    frames = [native, *plain] if is_native and given is None else [*plain, native]
    if is_widened and any(isinstance(part, ColumnTransformer) for part in parts):
        return frames  # It may pick columns by position.
    one_hot = _with_filling(_matrix_forms(table, dense, available_bytes), has_gaps, options)
    if is_native or _is_about_columns(estimator.get_params() | dict(params), dense):
        return frames + one_hot
    return [*plain, *one_hot, native]


def encoded_bytes(table: Table, encoding: Encoding) -> int:
    rows, item_bytes = len(table.target.array), np.dtype(encoding.dtype).itemsize
    if encoding.sparse and not encoding.columns:
        return size_of(table.matrix)
    if encoding.sparse or encoding.categorical != "one-hot":
        return rows * len(encoding.columns) * (item_bytes + 4)
    return rows * encoding.width * item_bytes


def _dense_encoding(table: Table, data: DataSpec, estimator: Any) -> Encoding:
    names = unique_names(column.name for column in table.features)
    columns = list(map(encoded_column, names, table.features))
    is_xgboost = library_of(estimator) == "xgboost"  # It takes only 32-bit floats.
    is_32_bit = is_xgboost or (not columns and table.matrix.dtype == np.float32)
    return Encoding(
        columns=columns,
        width=sum(map(width_of, table.features)) if columns else table.matrix.shape[1],
        dtype="float32" if is_32_bit else "float64",
        first_index=table.first_index,
        missing=list(data.missing),
        headerless=(table.file_columns, int(table.target.name)) if data.header is False else None,
    )


def encoded_column(name: str, column: Values) -> EncodedColumn:
    words = [column.spellings.get(value, "") for value in (0, 1)]
    is_worded = column.type == "boolean" and not {*map(str.lower, words)} <= {"false", "true", ""}
    return EncodedColumn(
        name,
        column.type,
        decimal=column.decimal,
        date_format=column.date_format,
        words=words if is_worded else [],
        has_zone=column.has_zone,
    )


def _matrix_forms(table: Table, dense: Encoding, available_bytes: int) -> list[Encoding]:
    columns = len(dense.columns)
    is_sparse = (
        columns < _SPARSE_DENSITY * dense.width if columns else sparse.issparse(table.matrix)
    )
    forms = [replace(dense, sparse=True)] if is_sparse else []
    try:
        remedy = 'drop the columns with many categories, or set categorical = "native"'
        require_memory("the dense matrix", 3 * encoded_bytes(table, dense), available_bytes, remedy)
    except InputError:
        if not forms:
            raise
        return forms
    return [*forms, dense]


def _with_filling(forms: list[Encoding], has_gaps: bool, options: dict[str, Any]) -> list[Encoder]:
    fills = (False, True) if has_gaps else (False,)
    return [Encoder(form, fill, **options) for fill in fills for form in forms]


def _is_about_columns(params: Mapping[str, Any], dense: Encoding) -> bool:
    """Whether a parameter refers to the table's columns, and not to its one-hot features."""
    for key, value in params.items():
        if own_name(key) in _PER_FEATURE and value is not None:
            numbers = re.findall(r"\d+\.?\d*", str(np.array(value, object).tolist()))
            are_positions = "interaction" in key
            count = max(map(float, numbers), default=0) + 1 if are_positions else len(numbers)
            if isinstance(value, Mapping) or count <= len(dense.columns):
                return True
    return False


def _is_made_of_trees(ensemble: Any, kind: type) -> bool:
    """Bagging and AdaBoost take trees unless they are given another estimator."""
    name = kind.__name__
    if name.startswith(("AdaBoost", "Bagging")):
        return ensemble.estimator is None
    return name.startswith(
        ("ExtraTrees", "GradientBoosting", "IsolationForest", "RandomForest", "RandomTrees")
    )
