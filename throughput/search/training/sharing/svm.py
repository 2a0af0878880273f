"""Support vector machines: one kernel matrix of a fold's training rows, for every C.

libsvm works out each value in 64 bits and rounds it to 32. A matrix product sums in another order,
so now and then it rounds the other way, and the solver then takes another path. So each value gets
a bound on its error, and those that could round either way are worked out again as libsvm does.
"""

import math
import platform
import warnings
from collections.abc import Hashable, Iterator, Mapping
from contextlib import suppress
from functools import partial
from numbers import Real
from time import perf_counter
from typing import Any

import numpy as np
import sklearn
from scipy import sparse
from scipy.linalg.blas import ddot
from sklearn.utils import check_array
from sklearn.utils.extmath import safe_sparse_dot
from sklearn.utils.validation import validate_data

from throughput.search.training import sharing
from throughput.search.training.sharing import (
    FitGroup,
    Settings,
    SharedFit,
    SharingKeys,
    SharingStrategy,
)
from throughput.search.training.sharing.steps import FoldData, NotShared, Part
from throughput.search.training.sklearn_internals import restore_kernel

# These change neither the kernel nor how it is used.
SOLVER_PARAMS = {
    *("C", "nu", "epsilon", "class_weight", "tol", "shrinking", "cache_size", "max_iter"),
    *("decision_function_shape", "break_ties", "random_state", "probability"),
}
KERNEL_PARAMS = {"kernel", "gamma", "coef0"}
# The matrix may have this share of a worker's memory.
MEMORY_SHARE = 0.4
# libsvm needs only the support vectors' columns. With fewer of those, it is quicker alone.
MIN_SUPPORT_SHARE, _MIN_SAMPLED_ROWS = 0.25, 1000
_BLOCK_VALUES, _MIN_DENSITY, _MAX_REPEATS_A_ROW = 200_000, 0.02, 20
_ROUNDING = 2.0**-53


class SvmStrategy(SharingStrategy):
    name, module, classes = "svm", "sklearn.svm", ("SVC", "SVR", "NuSVC", "NuSVR")
    reuses, has_costly_data, can_stop = "a fold's kernel matrix", True, False

    def refusal(self, estimator: Any, settings: Settings) -> str | None:
        if settings.get("probability") is True:
            return "probability is set"
        allowed = SOLVER_PARAMS | KERNEL_PARAMS
        return sharing.usual_refusal(settings, allowed, "degree", ["verbose"]) or (
            sharing.refusal_of_values(settings, kernel=["linear", "rbf"])
        )

    def keys(self, settings: Mapping[str, Hashable]) -> SharingKeys:
        """Each C is a task of its own, so that a large machine can train them all at once."""
        return SharingKeys(sharing.without(settings, ()), sharing.without(settings, SOLVER_PARAMS))

    def relative_cost(self, settings: Settings) -> float:
        penalty = settings.get("C")
        return 1 + min(abs(float(penalty)), 1e6) ** 0.5 if isinstance(penalty, Real) else 1

    def fit(self, group: FitGroup) -> Iterator[SharedFit]:
        ((number, model),), data, start = group.estimators.items(), group.data, perf_counter()
        if data.weights is not None and np.min(data.weights) <= 0:
            raise NotShared("a row has no weight")  # libsvm then numbers the other rows anew.
        if (size_bytes := 8 * len(data.y) ** 2) > MEMORY_SHARE * group.memory_limit_bytes:
            raise NotShared("the kernel matrix would take too much memory")
        kernel: Kernel = group.cached(partial(_kernel_if_worthwhile, model, data), size_bytes)
        model.set_params(kernel="precomputed").fit(kernel.matrix, data.y, data.weights)
        restore_kernel(model, kernel.X, kernel.name, kernel.gamma)

        def predict(method: str, part: Part) -> Any:
            return getattr(model, method)(_as_libsvm_takes(data.features(part)))

        yield SharedFit(number, predict, perf_counter() - start)


def _as_libsvm_takes(X: Any) -> Any:
    options = {"dtype": np.float64, "order": "C", "copy": sparse.issparse(X)}
    return check_array(X, "csr", accept_large_sparse=False, **options)


def _kernel_if_worthwhile(model: Any, data: FoldData) -> "Kernel":
    validate_data(sklearn.clone(model), data.X, skip_check_array=True)  # For the columns' names.
    X, y = _as_libsvm_takes(data.X), np.asarray(data.y)
    if len(y) >= _MIN_SAMPLED_ROWS:
        rows = np.random.default_rng(0).permutation(len(y))[: len(y) // 10]
        # A tenth of the rows may hold only one class.
        with suppress(ValueError), warnings.catch_warnings(action="ignore"):
            if len(sklearn.clone(model).fit(X[rows], y[rows]).support_) < MIN_SUPPORT_SHARE * len(
                rows
            ):
                raise NotShared("there are too few support vectors for a kernel matrix to pay")
    return Kernel(X, model.kernel, _gamma(model.gamma, X))


def _gamma(asked: Any, X: Any) -> float:
    if asked == "scale":
        variance = X.multiply(X).mean() - X.mean() ** 2 if sparse.issparse(X) else X.var()
        return float(1.0 / (X.shape[1] * variance)) if variance != 0 else 1.0
    return float(1.0 / X.shape[1] if asked == "auto" else asked)


class Kernel:
    """The linear or RBF kernel of X's rows, whose `matrix` rounds to libsvm's own values."""

    def __init__(self, X: Any, name: str, gamma: float) -> None:
        self.X, self.name, self.gamma = X, name, gamma
        count, width = X.shape
        operand, self._terms = X, width
        if sparse.issparse(X):
            X.sort_indices()
            # Elsewhere a compiler may have fused libsvm's multiplications with its additions.
            if platform.machine() not in ("x86_64", "AMD64") or not X.has_canonical_format:
                raise NotShared("libsvm's sums of these sparse rows can't be reproduced")
            self._terms = int(np.diff(X.indptr).max())
            operand = X.toarray() if X.nnz > _MIN_DENSITY * count * width else X
            # `bincount` adds up each row in order, as libsvm does.
            rows = np.repeat(np.arange(count), np.diff(X.indptr))
            self._squares = np.bincount(rows, X.data * X.data, count)
        else:
            self._squares = np.array([self._dot(row, row) for row in range(count)])
        self._operand, self._repeats = operand, 0
        self.matrix, step = np.empty((count, count)), max(16, _BLOCK_VALUES // count)
        for first in range(0, count, step):
            block = self._block(first, min(first + step, count))
            self.matrix[first : first + step, first:] = block
            self.matrix[first:, first : first + step] = block.T
        # libsvm keeps the diagonal in 64 bits.
        np.fill_diagonal(self.matrix, self._squares if name == "linear" else 1)
        del self._operand

    def _block(self, first: int, end: int) -> np.ndarray:
        """Return the values of some rows, against those rows and all later ones."""
        rows, later = self._operand[first:end], self._operand[first:]
        values: np.ndarray = safe_sparse_dot(rows, later.T, dense_output=True)
        # A sum of n products is off by at most n roundings of their sizes, here and in libsvm.
        roundings = (2 * self._terms + 12) * _ROUNDING
        if self.name == "linear":
            error = roundings * safe_sparse_dot(abs(rows), abs(later).T, dense_output=True)
        else:
            values *= -2
            values += self._squares[first:end, None] + self._squares[first:]
            values *= -self.gamma
            np.exp(values, out=values)
            in_exponent = self.gamma * roundings * 2 * self._squares.max()
            error = values * (math.expm1(in_exponent) + 16 * _ROUNDING)
        is_doubtful = (values - error).astype(np.float32) != (values + error).astype(np.float32)
        if is_doubtful.any():
            places = np.argwhere(is_doubtful)
            self._repeats += len(places)
            if self._repeats > _MAX_REPEATS_A_ROW * len(self._squares):
                raise NotShared("the features are too large for an exact kernel matrix")
            for row, column in places:
                values[row, column] = self._exact(first + row, first + column)
        return values

    def _exact(self, row: int, other: int) -> float:
        dot = self._dot(row, other)
        if self.name == "linear":
            return dot
        return math.exp(-self.gamma * (self._squares[row] + self._squares[other] - 2 * dot))

    def _dot(self, row: int, other: int) -> float:
        X = self.X
        if not sparse.issparse(X):
            return float(ddot(X[row], X[other]))
        own, others = (slice(*X.indptr[number : number + 2]) for number in (row, other))
        values = dict(zip(X.indices[others].tolist(), X.data[others].tolist(), strict=True))
        total = 0.0  # One at a time: Python's `sum` would make up for the rounding.
        for column, value in zip(X.indices[own].tolist(), X.data[own].tolist(), strict=True):
            total += value * values.get(column, 0.0)
        return total


STRATEGIES = [SvmStrategy]
