"""Divides the evaluation sets among the parameters of `fit` by key, as the training rows are."""

from collections.abc import Callable, Mapping
from typing import Any, NamedTuple

import numpy as np

from throughput.data.groups import Key, Partition, Rows, as_rows, take
from throughput.errors import InputError, located
from throughput.workloads.layout_params import own_name

# The names that the libraries give an evaluation set's features, and the name of its target.
_TARGETS = {"eval_set": None, "eval_X": "eval_y", "X_val": "y_val"}
# Each of these is a list with an array for each set, but `sample_weight_val` is a single array.
_BY_ROW = (
    *("base_margin_eval_set", "eval_init_score", "eval_qid", "eval_sample_weight"),
    *("sample_weight_eval_set", "sample_weight_val"),
)

# Takes a frame with the key's columns, and returns its groups and its features.
Divide = Callable[[Any], tuple[Partition, Any]]


class _EvalSet(NamedTuple):
    """`others` are its parameters from `_BY_ROW`. `rows` has the numbers of each key's rows."""

    X: Any
    y: Any
    others: Rows
    rows: Mapping[Key, np.ndarray]


class EvalSets:
    """`names` are those of the parameters that it has taken, with any step's prefix."""

    def __init__(self, params: Mapping[str, Any], divide: Divide) -> None:
        self.names: set[str] = set()
        self._sets: dict[str, list[_EvalSet]] = {}
        for name, value in params.items():
            if own_name(name) in _TARGETS and value is not None:
                with located(name):
                    self._sets[name] = self._read(name, params, divide)

    def of(self, key: Key | None, classes: np.ndarray | None) -> dict[str, Any]:
        """Return a group's parameters, or with no key those of the model of all rows.

        A classifier gets only the rows of the `classes` that it is trained on.
        """
        params: dict[str, Any] = {}
        for name, sets in self._sets.items():
            own = [_rows_of(whole, key, classes) for whole in sets]
            target = name.removesuffix(own_name(name)) + str(_TARGETS[own_name(name)])
            others = {other: [part.others[other] for part in own] for other in own[0].others}
            if own_name(name) == "eval_set":
                params |= {name: [(part.X, part.y) for part in own]} | others
            elif own_name(name) == "eval_X":
                params |= {name: tuple(part.X for part in own)} | others
                params[target] = tuple(part.y for part in own)
            else:
                params |= {name: own[0].X, target: own[0].y, **own[0].others}
        return params

    def lacks(self, key: Key, classes: np.ndarray | None) -> bool:
        """Whether some set has no rows for a group."""
        sets = (whole for own in self._sets.values() for whole in own)
        return not all(len(_numbers_of(whole, key, classes)) for whole in sets)

    def _read(self, name: str, params: Mapping[str, Any], divide: Divide) -> list[_EvalSet]:
        prefix = name.removesuffix(own_name(name))
        given = params[name]
        target = _TARGETS[own_name(name)]
        if target:
            y = params.get(prefix + target)
            pairs = list(zip(given, y or (), strict=True)) if type(given) is tuple else [(given, y)]
        else:
            pairs = given if isinstance(given, list) else [given]
        others = {
            prefix + other: [values] if other == "sample_weight_val" else values
            for other in _BY_ROW
            if (values := params.get(prefix + other)) is not None
        }
        self.names |= {name, prefix + str(target), *others}
        if not pairs or any(len(values) != len(pairs) for values in others.values()):
            raise InputError("give a list of sets, and as many weights or offsets as sets")

        sets = []
        for number, pair in enumerate(pairs):
            if not isinstance(pair, tuple | list) or len(pair) != 2 or pair[1] is None:
                raise InputError("give a DataFrame and its target, so that each group has its rows")
            partition, X = divide(pair[0])
            own = {other: as_rows(values[number]) for other, values in others.items()}
            y = as_rows(pair[1])
            if any(values is not None and len(values) != len(X) for values in (y, *own.values())):
                raise InputError(f"its X has {len(X):,} rows, and its target or weights have not")
            rows = {key: partition.rows_of(group) for group, key in enumerate(partition.keys)}
            sets.append(_EvalSet(X, y, own, rows))
        return sets


def _numbers_of(whole: _EvalSet, key: Key | None, classes: np.ndarray | None) -> np.ndarray:
    rows = np.arange(len(whole.X)) if key is None else whole.rows.get(key, np.arange(0))
    return rows if classes is None else rows[np.isin(np.ravel(take(whole.y, rows)), classes)]


def _rows_of(whole: _EvalSet, key: Key | None, classes: np.ndarray | None) -> _EvalSet:
    rows = _numbers_of(whole, key, classes)
    others = {name: own if own is None else take(own, rows) for name, own in whole.others.items()}
    return _EvalSet(take(whole.X, rows), take(whole.y, rows), others, {})
