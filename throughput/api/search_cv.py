"""`throughput.GridSearchCV` and `throughput.RandomizedSearchCV`."""

from collections.abc import Mapping
from typing import Any, Self

import numpy as np
from sklearn import model_selection
from sklearn.base import BaseEstimator

from throughput.api.workers import usable_layout
from throughput.machine.resources import this_machine
from throughput.records.layout import Layout
from throughput.search.drop_in import DropInSearch


class _OnPlacedWorkers:
    """Decides where a search's fits run. Everything else is scikit-learn's own."""

    error_score: Any
    layout: Layout | str | None
    n_jobs: int | None
    pre_dispatch: Any
    refit: Any
    scheduler: Any
    scoring: Any

    def __sklearn_clone__(self) -> Self:
        """A client can't be copied, so clones share it."""
        plain = object.__new__(type(self))
        vars(plain).update(vars(self), scheduler=None)
        copy: Self = BaseEstimator.__sklearn_clone__(plain)
        copy.scheduler = self.scheduler
        return copy

    def __getstate__(self) -> dict[str, Any]:
        """A client can't be pickled, so its address stands in for it."""
        state: dict[str, Any] = dict(BaseEstimator.__getstate__(self))
        if hasattr(self.scheduler, "submit"):
            state["scheduler"] = getattr(self.scheduler.scheduler, "address", None)
        return state

    def fit(self, X: Any, y: Any = None, **params: Any) -> Self:
        """Cross-validate every candidate, and refit the best. `params` are as in scikit-learn."""
        machine, layout = this_machine(), None
        if self.layout is not None:
            layout = usable_layout(self.layout, machine if self.scheduler is None else None)
        search = DropInSearch(
            machine=machine,
            layout=layout,
            scheduler=self.scheduler,
            n_jobs=self.n_jobs,
            pre_dispatch=self.pre_dispatch,
            scoring=self.scoring,
            error_score=self.error_score,
            refits=bool(self.refit),
            has_callbacks=bool(getattr(self, "_skl_callbacks", None)),
        )
        with search.taking_over_fits():
            super().fit(X, y, **params)  # type: ignore[misc]
        self.layout_ = search.layout
        return self


class GridSearchCV(_OnPlacedWorkers, model_selection.GridSearchCV):  # type: ignore[misc]
    """scikit-learn's `GridSearchCV` on placed workers, sharing xgboost's rounds and matrices.

    `layout` is a `Layout` or its id. Without one it picks its own, within `n_jobs` CPUs if that is
    set, and `layout_` says which. A plain xgboost search may then run on threads of this process,
    and one with nothing to share runs on joblib's workers.
    `scheduler` is a Dask `Client`, an address or a scheduler file, to train on that cluster.
    """

    def __init__(
        self,
        estimator: Any,
        param_grid: Any,
        *,
        scoring: Any = None,
        n_jobs: int | None = None,
        refit: Any = True,
        cv: Any = None,
        verbose: int = 0,
        pre_dispatch: Any = "2*n_jobs",
        error_score: Any = np.nan,
        return_train_score: bool = False,
        layout: Layout | str | None = None,
        scheduler: Any = None,
    ) -> None:
        _keep_arguments(self, locals())


class RandomizedSearchCV(_OnPlacedWorkers, model_selection.RandomizedSearchCV):  # type: ignore[misc]
    """scikit-learn's `RandomizedSearchCV`, changed as `throughput.GridSearchCV` is."""

    def __init__(
        self,
        estimator: Any,
        param_distributions: Any,
        *,
        n_iter: int = 10,
        scoring: Any = None,
        n_jobs: int | None = None,
        refit: Any = True,
        cv: Any = None,
        verbose: int = 0,
        pre_dispatch: Any = "2*n_jobs",
        random_state: Any = None,
        error_score: Any = np.nan,
        return_train_score: bool = False,
        layout: Layout | str | None = None,
        scheduler: Any = None,
    ) -> None:
        _keep_arguments(self, locals())


def _keep_arguments(search: object, arguments: Mapping[str, Any]) -> None:
    """An estimator's constructor stores each argument under its own name, and does nothing else."""
    vars(search).update({name: value for name, value in arguments.items() if name != "self"})
