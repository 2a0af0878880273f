"""A fold's training and test matrices on a GPU, which several streams use at once.

xgboost moves a matrix and its labels to the card at their first use, and takes no lock for that.
So one stream trains a round and predicts, with nothing else using them, before any share them.
"""

from collections.abc import Callable, Hashable, Iterator, Mapping
from contextlib import contextmanager
from threading import Condition, Lock
from typing import Any, NamedTuple

import xgboost

_SAMPLING_PARAMS = ("subsample", "colsample_bytree", "colsample_bylevel", "colsample_bynode")


class Matrices(NamedTuple):
    train: xgboost.DMatrix
    test: xgboost.DMatrix


class FoldOnCard:
    """Its matrices are made at their first use."""

    def __init__(self) -> None:
        self._matrices: Matrices | None = None
        self._warm_kinds: set[Hashable] = set()
        # Whoever holds the gate keeps new users out.
        self._gate = Lock()
        self._users_changed = Condition()
        self._users = 0

    @contextmanager
    def in_use(
        self, make: Callable[[], Matrices], params: Mapping[str, Any], is_shared: bool
    ) -> Iterator[Matrices]:
        """Yield the matrices, once it is safe to train on them with these parameters."""
        with self._gate:
            matrices = self._matrices = self._matrices or make()
            if is_shared and _kind_of(params) not in self._warm_kinds:
                self._warm_up(matrices, params)
            self._count_users(1)
        try:
            yield matrices
        finally:
            self._count_users(-1)

    def _warm_up(self, matrices: Matrices, params: Mapping[str, Any]) -> None:
        with self._users_changed:
            self._users_changed.wait_for(lambda: not self._users)
        try:
            with xgboost.config_context(verbosity=params.get("verbosity")):
                xgboost.train(dict(params), matrices.train, 1).predict(matrices.test)
        except BaseException:
            self._matrices = None  # They may be only partly on the card.
            self._warm_kinds.clear()
            raise
        self._warm_kinds.add(_kind_of(params))

    def _count_users(self, change: int) -> None:
        with self._users_changed:
            self._users += change
            self._users_changed.notify_all()


def _kind_of(params: Mapping[str, Any]) -> Hashable:
    """Key what may decide which parts of a matrix a fit reads. Of a number, that is its name."""
    words = ((name, value) for name, value in params.items() if isinstance(value, str))
    names = (name for name, value in params.items() if value is not None)
    sampled = (name for name in _SAMPLING_PARAMS if params.get(name) not in (None, 1))
    return frozenset(words), frozenset(names), frozenset(sampled)
