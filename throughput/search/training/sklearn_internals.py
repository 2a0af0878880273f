"""The private names of scikit-learn that searches use.

Each has a test, which CI runs on scikit-learn's oldest and newest versions.
"""

import copy
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import Any, NamedTuple

import numpy as np
from scipy import sparse
from sklearn.model_selection._validation import _enforce_prediction_order, _fit_and_score
from sklearn.utils.metaestimators import _safe_split
from sklearn.utils.validation import _check_method_params, _num_samples

# What scikit-learn's own searches call for each fit.
fit_and_score = _fit_and_score
# Takes X, some parameters and row numbers, and cuts down each parameter that has a value a row.
params_of_rows = _check_method_params
count_rows = _num_samples
# Takes the numbers of a model's classes, its columns for those, the count of all the classes and
# the method's name, and gives each missing class a column.
with_every_class = _enforce_prediction_order


class FitCall(NamedTuple):
    """One call of `_fit_and_score` that scikit-learn has handed to joblib.

    Its `arguments` are the estimator, X and y, and its `options` are the keyword arguments.
    """

    function: Callable[..., dict[str, Any]]
    arguments: tuple[Any, Any, Any]
    options: dict[str, Any]

    @property
    def candidate(self) -> dict[str, Any]:
        """The parameters to set on the estimator."""
        params: dict[str, Any] = self.options["parameters"]
        return params

    @property
    def fold_and_count(self) -> tuple[int, int]:
        """The number of this call's fold, from 0, and the count of all the folds."""
        fold, folds = self.options["split_progress"]
        return fold, folds

    @property
    def split(self) -> tuple[Any, Any]:
        """The numbers of the training rows, and of the test rows."""
        return self.options["train"], self.options["test"]

    @property
    def metadata(self) -> tuple[dict[str, Any], dict[str, Any]]:
        """The parameters of the fit and of the scorer, for which scikit-learn 1.6 may give None."""
        return self.options["fit_params"] or {}, self.options["score_params"] or {}

    @property
    def scorer(self) -> Any:
        return self.options["scorer"]

    @property
    def scores_training_rows(self) -> bool:
        """Whether the user asked for training scores too."""
        return bool(self.options["return_train_score"])

    @property
    def callback_options(self) -> dict[str, Any]:
        """The keyword arguments through which a fit reports to scikit-learn's callbacks."""
        return {name: self.options[name] for name in ("caller", "callback_ctx")}


def as_fit_call(call: FitCall, scorer: Any) -> FitCall:
    """Turn one of `cross_val_predict`'s calls into the one that `cross_validate` would make.

    That `call` has all its values in `arguments`, and no `options`. `scorer` is what to score by.
    """
    arguments: Any = call.arguments
    estimator, X, y, train, test, fit_params, _ = arguments
    options = {
        "train": train,
        "test": test,
        "fit_params": fit_params,
        "score_params": {},
        "scorer": scorer,
        "return_train_score": False,
    }
    return FitCall(fit_and_score, (estimator, X, y), options)


def rows_to_predict(estimator: Any, X: Any, train: Any, test: Any) -> Any:
    """Return a fold's test rows. Of a matrix of distances, only the training rows' columns."""
    return _safe_split(estimator, X, None, np.asarray(test), np.asarray(train))[0]


def cv_results(
    search: Any, candidates: list[dict[str, Any]], folds: int, scores: list[dict[str, Any]]
) -> dict[str, Any]:
    """Return the `cv_results_` of some candidates, from what each of their fits returned."""
    return dict(search._format_results(candidates, folds, scores))


def has_callbacks(estimator: Any) -> bool:
    """Whether any of scikit-learn's own callbacks have been set on an estimator."""
    return bool(getattr(estimator, "_skl_callbacks", None))


def is_from_make_scorer(scorer: Any) -> bool:
    """Whether a scorer is one of `make_scorer`'s, which asks a model only for predictions."""
    return type(scorer).__name__ == "_Scorer"


def is_multimetric(scorer: Any) -> bool:
    """Whether a scorer is of the class in which scikit-learn holds a dictionary of metrics."""
    return type(scorer).__name__ == "_MultimetricScorer"


def has_several_metrics(scorer: Any) -> bool:
    """Whether a scorer has more than one metric. `cross_val_score` makes a multimetric of one."""
    return is_multimetric(scorer) and len(scorer._scorers) > 1


def strict_scorer(scorer: Any) -> Any:
    """Return a scorer that raises a metric's error, and does not turn it into a warning."""
    if not is_multimetric(scorer):
        return scorer
    strict = copy.copy(scorer)
    strict._raise_exc = True
    return strict


def boosting_loss(model: Any, y: Any, raw_predictions: np.ndarray, weights: np.ndarray) -> float:
    """Return the loss that a gradient boosting model minimises, as its early stopping scales it."""
    loss = model._loss
    factor = 2 if type(loss).__name__ in ("HalfSquaredError", "HalfBinomialLoss") else 1
    return float(factor * loss(np.asarray(y, float), raw_predictions, weights))


@contextmanager
def trees_made_quickly(forest: Any) -> Iterator[None]:
    """Have a forest make its unfitted trees as copies of the first, with the same seeds as ever.

    Its own way inspects each tree's parameters five times, which is a fifth of a small tree's time.
    """
    make_in_usual_way = forest._make_estimator
    first_tree: Any = None

    def make_tree(append: bool, random_state: np.random.RandomState) -> Any:
        nonlocal first_tree
        if first_tree is None:
            first_tree = make_in_usual_way(append=append, random_state=random_state)
            return copy.copy(first_tree)
        tree = copy.copy(first_tree)
        tree.random_state = random_state.randint(np.iinfo(np.int32).max)
        return tree

    forest._make_estimator = make_tree
    try:
        yield
    finally:
        del forest._make_estimator  # The cycle would keep the trees in memory.


def restore_kernel(svm: Any, X: Any, kernel: str, gamma: float) -> None:
    """Turn an SVM that was fitted on the kernel matrix of X into one that was fitted on X."""
    svm.kernel = kernel
    svm._gamma = gamma
    svm._sparse = sparse.issparse(X)
    svm.support_vectors_ = X[svm.support_]
    svm.shape_fit_ = X.shape
    svm.n_features_in_ = X.shape[1]
    if svm._sparse:
        # libsvm reads the stored values in order, so the zeros must be among them.
        coefficients = sparse.csr_matrix(np.ones(svm._dual_coef_.shape))
        coefficients.data = svm._dual_coef_.ravel()
        svm._dual_coef_ = coefficients
