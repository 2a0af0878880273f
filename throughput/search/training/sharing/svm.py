"""Support vector machines: one kernel matrix of a fold's training rows, for every C.

libsvm works out each value in 64 bits and rounds it to 32. A matrix product sums in another order,
so now and then it rounds the other way, and the solver then takes another path. So each value gets
a bound on its error, and those that could round either way are worked out again as libsvm does.

A candidate is one combination of a search's parameters. `NotShared` sends it to a plain fit.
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
# libsvm needs only the support vectors' columns. If a smaller share of the rows than this are
# support vectors, it is quicker alone.
MIN_SUPPORT_SHARE = 0.25
# From this many rows on, that share is first estimated from a tenth of them.
_MIN_ROWS_TO_SAMPLE = 1000
# The matrix is built in blocks of about this many values, and of at least this many rows.
_BLOCK_VALUES = 200_000
_MIN_BLOCK_ROWS = 16
# Sparse rows that are denser than this are multiplied as a dense array.
_MIN_DENSITY = 0.02
# The matrix is given up if more values than this, for each row, must be worked out again.
_MAX_REPEATS_A_ROW = 20
# The largest relative error of one rounding to 64 bits.
_ROUNDING = 2.0**-53


class SvmStrategy(SharingStrategy):
    """Fits each candidate on a cached kernel matrix, which all those with that kernel share."""

    name = "svm"
    module = "sklearn.svm"
    classes = ("SVC", "SVR", "NuSVC", "NuSVR")
    reuses = "a fold's kernel matrix"
    has_costly_data = True
    can_stop = False

    def refusal(self, estimator: Any, settings: Settings) -> str | None:
        """Return why a candidate can't be fitted on a shared kernel matrix, or None if it can."""
        if settings.get("probability") is True:
            return "probability is set"
        allowed = SOLVER_PARAMS | KERNEL_PARAMS
        # `count` names a parameter that must be a whole number above zero. These kernels ignore
        # `degree`, but an invalid one must still fail.
        reason = sharing.usual_refusal(settings, allowed, count="degree", off=["verbose"])
        return reason or sharing.refusal_of_values(settings, kernel=["linear", "rbf"])

    def keys(self, settings: Mapping[str, Hashable]) -> SharingKeys:
        """Share only the data: each C is a task, so that a large machine can train all at once."""
        return SharingKeys(
            fit=sharing.key_without(settings, ()), data=sharing.key_without(settings, SOLVER_PARAMS)
        )

    def relative_cost(self, settings: Settings) -> float:
        """Guess that the time grows as the square root of C, up to a C of a million."""
        penalty = settings.get("C")
        if not isinstance(penalty, Real):
            return 1
        capped_penalty = min(abs(float(penalty)), 1e6)
        return 1 + float(capped_penalty**0.5)

    def fit(self, group: FitGroup) -> Iterator[SharedFit]:
        """Fit the group's only candidate on the kernel matrix, and let it predict as usual."""
        ((number, model),) = group.estimators.items()
        data = group.data
        start = perf_counter()

        if data.weights is not None and np.min(data.weights) <= 0:
            raise NotShared("a row has no weight")  # libsvm then numbers the other rows anew.
        size_bytes = 8 * len(data.y) ** 2  # A 64-bit value for each pair of rows.
        if size_bytes > MEMORY_SHARE * group.memory_limit_bytes:
            raise NotShared("the kernel matrix would take too much memory")

        kernel: Kernel = group.cached(partial(_kernel_if_worthwhile, model, data), size_bytes)
        model.set_params(kernel="precomputed")
        model.fit(kernel.matrix, data.y, data.weights)
        # The model then predicts from rows, as if it had been fitted on those.
        restore_kernel(model, kernel.X, kernel.name, kernel.gamma)

        def predict(method: str, part: Part) -> Any:
            return getattr(model, method)(_as_libsvm_takes(data.features(part)))

        yield SharedFit(number, predict, perf_counter() - start)


def _as_libsvm_takes(X: Any) -> Any:
    """Return rows as scikit-learn gives them to libsvm: 64-bit, and in C order or CSR format.

    Sparse rows are copied, since their indices will be sorted in place.
    """
    options = {"dtype": np.float64, "order": "C", "copy": sparse.issparse(X)}
    return check_array(X, "csr", accept_large_sparse=False, **options)


def _kernel_if_worthwhile(model: Any, data: FoldData) -> "Kernel":
    """Build the training rows' kernel, or raise `NotShared` if libsvm would be quicker alone."""
    validate_data(sklearn.clone(model), data.X, skip_check_array=True)  # For the columns' names.
    X = _as_libsvm_takes(data.X)
    y = np.asarray(data.y)

    if len(y) >= _MIN_ROWS_TO_SAMPLE:
        sample = np.random.default_rng(0).permutation(len(y))[: len(y) // 10]
        # A tenth of the rows may hold only one class.
        with suppress(ValueError), warnings.catch_warnings(action="ignore"):
            support_vectors = len(sklearn.clone(model).fit(X[sample], y[sample]).support_)
            if support_vectors < MIN_SUPPORT_SHARE * len(sample):
                raise NotShared("there are too few support vectors for a kernel matrix to pay")
    return Kernel(X, model.kernel, _gamma_value(model.gamma, X))


def _gamma_value(gamma: Any, X: Any) -> float:
    """Return the number that scikit-learn makes of a `gamma` that may be "scale" or "auto"."""
    if gamma == "scale":
        variance = X.multiply(X).mean() - X.mean() ** 2 if sparse.issparse(X) else X.var()
        return float(1.0 / (X.shape[1] * variance)) if variance != 0 else 1.0
    if gamma == "auto":
        return float(1.0 / X.shape[1])
    return float(gamma)


class Kernel:
    """The kernel of X's rows, whose `matrix` rounds in 32 bits to libsvm's own values.

    `name` is "linear" or "rbf". Making one raises `NotShared` if those values can't be reproduced.
    """

    def __init__(self, X: Any, name: str, gamma: float) -> None:
        self.X = X
        self.name = name
        self.gamma = gamma
        count, width = X.shape

        # `_operand` is X in the form that is quickest to multiply. `_terms` is the most products
        # that one dot product adds up, and `_squares` has each row's dot product with itself.
        self._operand = X
        if sparse.issparse(X):
            X.sort_indices()
            # Elsewhere a compiler may have fused libsvm's multiplications with its additions.
            if platform.machine() not in ("x86_64", "AMD64") or not X.has_canonical_format:
                raise NotShared("libsvm's sums of these sparse rows can't be reproduced")
            values_per_row = np.diff(X.indptr)
            self._terms = int(values_per_row.max())
            if X.nnz > _MIN_DENSITY * count * width:
                self._operand = X.toarray()
            # `bincount` adds up each row in order, as libsvm does.
            row_of_each_value = np.repeat(np.arange(count), values_per_row)
            self._squares = np.bincount(row_of_each_value, X.data * X.data, count)
        else:
            self._terms = width
            self._squares = np.array([self._dot(row, row) for row in range(count)])

        # How many values have had to be worked out again.
        self._repeats = 0
        self.matrix = np.empty((count, count))
        block_rows = max(_MIN_BLOCK_ROWS, _BLOCK_VALUES // count)
        for first in range(0, count, block_rows):
            end = min(first + block_rows, count)
            block = self._block(first, end)
            self.matrix[first:end, first:] = block
            self.matrix[first:, first:end] = block.T

        # libsvm keeps the diagonal in 64 bits.
        np.fill_diagonal(self.matrix, self._squares if name == "linear" else 1)
        del self._operand

    def _block(self, first: int, end: int) -> np.ndarray:
        """Return the kernel of the rows from `first` up to `end` with all rows from `first` on."""
        rows = self._operand[first:end]
        later_rows = self._operand[first:]
        values: np.ndarray = safe_sparse_dot(rows, later_rows.T, dense_output=True)

        # A sum of n products is off by at most n roundings of their sizes, here and in libsvm.
        relative_error = (2 * self._terms + 12) * _ROUNDING
        if self.name == "linear":
            error = relative_error * safe_sparse_dot(
                abs(rows), abs(later_rows).T, dense_output=True
            )
        else:
            # In place, turn each dot product a·b into exp(-gamma * (a·a + b·b - 2 * a·b)).
            values *= -2
            values += self._squares[first:end, None] + self._squares[first:]
            values *= -self.gamma
            np.exp(values, out=values)
            exponent_error = self.gamma * relative_error * 2 * self._squares.max()
            error = values * (math.expm1(exponent_error) + 16 * _ROUNDING)

        # Within its error, such a value could round to either of two 32-bit numbers.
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
        """Return the kernel of two rows, by their numbers, exactly as libsvm works it out."""
        dot = self._dot(row, other)
        if self.name == "linear":
            return dot
        return math.exp(-self.gamma * (self._squares[row] + self._squares[other] - 2 * dot))

    def _dot(self, row: int, other: int) -> float:
        """Return the dot product of two rows, by their numbers, added up in libsvm's order."""
        X = self.X
        if not sparse.issparse(X):
            return float(ddot(X[row], X[other]))

        other_values = dict(_stored_values(X, other))
        total = 0.0  # One at a time: Python's `sum` would make up for the rounding.
        for column, value in _stored_values(X, row):
            total += value * other_values.get(column, 0.0)
        return total


def _stored_values(X: Any, row: int) -> Iterator[tuple[int, float]]:
    """Return the column and the value of each entry that a CSR matrix stores for a row."""
    span = slice(X.indptr[row], X.indptr[row + 1])
    return zip(X.indices[span].tolist(), X.data[span].tolist(), strict=True)


STRATEGIES = [SvmStrategy]
