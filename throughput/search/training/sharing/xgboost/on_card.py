"""A fold's training and test matrices on a GPU, which several streams (threads) use at once.

xgboost moves a matrix and its labels to the card at their first use, and takes no lock for that. So
they are first warmed up: one stream trains a round and predicts, while nothing else uses them.
"""

from collections.abc import Callable, Hashable, Iterator, Mapping
from contextlib import contextmanager
from threading import Condition, Lock
from typing import Any, NamedTuple

import xgboost

_SAMPLING_PARAMS = ("subsample", "colsample_bytree", "colsample_bylevel", "colsample_bynode")


class Matrices(NamedTuple):
    """A fold's training rows and test rows, in xgboost's form."""

    train: xgboost.DMatrix
    test: xgboost.DMatrix


class FoldOnCard:
    """Lends one fold's matrices to the streams of a GPU. They are made at their first use."""

    def __init__(self) -> None:
        self._matrices: Matrices | None = None
        # The kinds of fit, from `_kind_of`, that the matrices have been warmed up for.
        self._warm_kinds: set[Hashable] = set()
        # Whoever holds the gate keeps new users out.
        self._gate = Lock()
        self._users_changed = Condition()
        self._users = 0

    @contextmanager
    def in_use(
        self, make: Callable[[], Matrices], params: Mapping[str, Any], is_shared: bool
    ) -> Iterator[Matrices]:
        """Yield the matrices, once it is safe to train on them with these booster parameters.

        `make` builds them if they are not there yet. `is_shared` says whether there are other
        streams.
        """
        with self._gate:
            matrices = self._matrices or make()
            self._matrices = matrices
            if is_shared and _kind_of(params) not in self._warm_kinds:
                self._warm_up(matrices, params)
            self._count_users(1)
        try:
            yield matrices
        finally:
            self._count_users(-1)

    def _warm_up(self, matrices: Matrices, params: Mapping[str, Any]) -> None:
        """Wait until no stream uses the matrices, and then train one round on them and predict."""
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
        """Add `change` to the count of the matrices' users, and wake a warm-up that waits for 0."""
        with self._users_changed:
            self._users += change
            self._users_changed.notify_all()


def _kind_of(params: Mapping[str, Any]) -> Hashable:
    """Return a key that is equal for fits that read the same parts of a matrix.

    It holds the parameters that are strings, the names of all that are set, and which sampling is
    on. The value of any other number is taken not to matter.
    """
    strings = frozenset((name, value) for name, value in params.items() if isinstance(value, str))
    names = frozenset(name for name, value in params.items() if value is not None)
    sampling = frozenset(name for name in _SAMPLING_PARAMS if params.get(name) not in (None, 1))
    return strings, names, sampling
