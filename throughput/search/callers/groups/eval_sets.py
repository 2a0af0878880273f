"""Divides the evaluation sets in the parameters of `fit` by group, as the training rows are.

A group is the rows with the same values, its key, in some columns. `PerGroup` fits a model for each
group, and one on all rows. `own_name` strips a Pipeline's prefix from a parameter's name.
"""

from collections.abc import Callable, Mapping
from typing import Any, NamedTuple

import numpy as np

from throughput.data.groups import Key, Partition, Rows, as_rows, take
from throughput.errors import InputError, located
from throughput.workloads.layout_params import own_name

# The parameters in which the libraries take evaluation sets, each with the parameter for their
# targets. An `eval_set` has none, since it holds pairs of X and y.
_TARGETS = {"eval_set": None, "eval_X": "eval_y", "X_val": "y_val"}
# The parameters that have a value for each row of an evaluation set. Each is a list with an array
# for each set, but `sample_weight_val` is a single array.
_BY_ROW = (
    *("base_margin_eval_set", "eval_init_score", "eval_qid", "eval_sample_weight"),
    *("sample_weight_eval_set", "sample_weight_val"),
)

# Takes a frame with the key's columns, and returns its groups and its features.
Divide = Callable[[Any], tuple[Partition, Any]]


class _EvalSet(NamedTuple):
    """One evaluation set, or one group's part of it."""

    X: Any
    y: Any
    # Its weights and other parameters from `_BY_ROW`, by their full names.
    row_params: Rows
    # The numbers of each group's rows. A group's part has none.
    rows_by_key: Mapping[Key, np.ndarray]


class EvalSets:
    """The evaluation sets in the parameters of a `fit`, from which each group gets its own rows.

    `names` are the parameters that belong to them, with any Pipeline step's prefix.
    """

    def __init__(self, params: Mapping[str, Any], divide: Divide) -> None:
        self.names: set[str] = set()
        self._sets: dict[str, list[_EvalSet]] = {}
        for name, value in params.items():
            if own_name(name) in _TARGETS and value is not None:
                with located(name):
                    self._sets[name] = self._read(name, params, divide)

    def params_for(self, key: Key | None, classes: np.ndarray | None) -> dict[str, Any]:
        """Return the parameters of `fit` for a group's rows, in the form that the user gave them.

        With no key, they are for the model of all rows. A classifier gets only the rows of the
        `classes` that it is trained on.
        """
        params: dict[str, Any] = {}
        for name, sets in self._sets.items():
            parts = [_part_for_group(whole, key, classes) for whole in sets]
            first = parts[0]
            row_params = {
                param: [part.row_params[param] for part in parts] for param in first.row_params
            }
            kind = own_name(name)
            target_name = name.removesuffix(kind) + str(_TARGETS[kind])

            if kind == "eval_set":
                params[name] = [(part.X, part.y) for part in parts]
                params |= row_params
            elif kind == "eval_X":
                params[name] = tuple(part.X for part in parts)
                params |= row_params
                params[target_name] = tuple(part.y for part in parts)
            else:  # `X_val` is a single set.
                params[name] = first.X
                params[target_name] = first.y
                params |= first.row_params
        return params

    def lacks(self, key: Key, classes: np.ndarray | None) -> bool:
        """Whether some evaluation set has no rows of a group and its `classes`."""
        for sets in self._sets.values():
            for whole in sets:
                if not len(_row_numbers(whole, key, classes)):
                    return True
        return False

    def _read(self, name: str, params: Mapping[str, Any], divide: Divide) -> list[_EvalSet]:
        """Check and divide the sets in the parameter `name`, and note their parameters' `names`."""
        kind = own_name(name)
        prefix = name.removesuffix(kind)
        pairs = _pairs_in(name, params)

        row_params = {}
        for param in _BY_ROW:
            values = params.get(prefix + param)
            if values is not None:
                row_params[prefix + param] = [values] if param == "sample_weight_val" else values
        self.names |= {name, prefix + str(_TARGETS[kind]), *row_params}
        if not pairs or any(len(values) != len(pairs) for values in row_params.values()):
            raise InputError("give a list of sets, and as many weights or offsets as sets")

        sets = []
        for number, pair in enumerate(pairs):
            if not isinstance(pair, tuple | list) or len(pair) != 2 or pair[1] is None:
                raise InputError("give a DataFrame and its target, so that each group has its rows")
            frame, target = pair
            partition, X = divide(frame)
            set_params = {param: as_rows(values[number]) for param, values in row_params.items()}
            y = as_rows(target)

            by_row = (y, *set_params.values())
            if any(values is not None and len(values) != len(X) for values in by_row):
                raise InputError(f"its X has {len(X):,} rows, and its target or weights have not")
            rows_by_key = {
                key: partition.rows_of(group) for group, key in enumerate(partition.keys)
            }
            sets.append(_EvalSet(X, y, set_params, rows_by_key))
        return sets


def _pairs_in(name: str, params: Mapping[str, Any]) -> list[Any]:
    """Return the evaluation sets in the parameter `name`, as pairs of X and y, still unchecked."""
    value = params[name]
    kind = own_name(name)
    target_param = _TARGETS[kind]
    if not target_param:
        return value if isinstance(value, list) else [value]

    y = params.get(name.removesuffix(kind) + target_param)
    if type(value) is tuple:  # There are several sets.
        return list(zip(value, y or (), strict=True))
    return [(value, y)]


def _row_numbers(whole: _EvalSet, key: Key | None, classes: np.ndarray | None) -> np.ndarray:
    """Return the numbers of a set's rows that have a key and one of the classes. None means any."""
    rows = np.arange(len(whole.X)) if key is None else whole.rows_by_key.get(key, np.arange(0))
    if classes is None:
        return rows
    labels = np.ravel(take(whole.y, rows))
    return rows[np.isin(labels, classes)]


def _part_for_group(whole: _EvalSet, key: Key | None, classes: np.ndarray | None) -> _EvalSet:
    """Return the part of a set that has a key and one of the classes. None means any."""
    rows = _row_numbers(whole, key, classes)
    row_params = {
        name: None if values is None else take(values, rows)
        for name, values in whole.row_params.items()
    }
    return _EvalSet(take(whole.X, rows), take(whole.y, rows), row_params, rows_by_key={})
