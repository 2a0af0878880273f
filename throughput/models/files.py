"""Writes a sweep's model: the Pipeline, the library's own file, and `encoding.json`."""

import json
import re
from collections.abc import Callable
from pathlib import Path
from typing import Any

import msgspec
import numpy as np
from msgspec.structs import replace
from scipy import sparse

from throughput.models.encoder import Encoding
from throughput.models.targets import NumberedClasses, ShiftedTarget
from throughput.store import open_private

PIPELINE, ENCODING = "model.joblib", "encoding.json"
_NODE_FIELDS = (
    *("base_weights", "default_left", "left_children", "right_children", "loss_changes"),
    *("split_conditions", "split_indices", "split_type", "sum_hessian"),
)


def save_model(pipeline: Any, X: Any, folder: Path, pickled: Callable[[Any], bytes]) -> str:
    """`X` is what the last step was trained on. Return the name of the library's own file."""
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
        with open_private(draft := folder / f"{file_name}.part", "wb") as file:
            file.write(content)
        draft.replace(folder / file_name)
    return name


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
    for parent, children in enumerate(
        zip(tree["left_children"], tree["right_children"], strict=True)
    ):
        for child in children if children[0] >= 0 else ():
            tree["parents"][child] = parent
