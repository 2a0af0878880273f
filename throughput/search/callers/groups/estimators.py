"""The trainers of groups whose model is an estimator."""

from collections.abc import Callable, Iterator, Mapping
from contextlib import ExitStack, contextmanager
from typing import Any, NamedTuple

import joblib
import numpy as np
from msgspec.structs import replace

from throughput.data.frames import FrameKind
from throughput.data.groups import Rows
from throughput.local.preload import Preload
from throughput.models.fitter import ModelFitter
from throughput.models.libraries import last_step
from throughput.models.plain_arrays import in_frame_order, name_features
from throughput.records.run import ALL_ROWS, GroupFitted
from throughput.search.callers.groups.trainer import GroupTrainer, Trained
from throughput.search.engine.backends import thread_limits
from throughput.search.engine.tasks import FitTask
from throughput.search.training.early_stopping import params_for_rounds, rounds_until_no_gain
from throughput.search.training.refit import only_a_forest_takes_threads
from throughput.search.training.sharing.planner import boosting_of
from throughput.search.training.sharing.steps import Rows as FitRows
from throughput.state.caught_warnings import filters_kept_from_threads
from throughput.state.settings import without_autologging
from throughput.workloads.layout_params import (
    library_modules,
)


class EstimatorTrainer(GroupTrainer):
    """Keeps a model to its task's threads."""

    @contextmanager
    def _around(self, task: FitTask) -> Iterator[None]:
        with ExitStack() as stack:
            stack.enter_context(without_autologging())
            # They are threads: an `n_jobs` of a step must not start processes.
            stack.enter_context(joblib.parallel_config(backend="threading"))
            if task.borrowed_workers:
                stack.enter_context(thread_limits(task.threads or 1))
                stack.enter_context(filters_kept_from_threads())
            yield


def takes_threads(estimator: Any, group: int) -> bool:
    """A group gets more threads only if its model stays the same, which a forest does.

    The model of all rows is like a search's refit, so it may also be a boosted one.
    """
    is_boosted = group == ALL_ROWS and boosting_of(last_step(estimator)[1])
    return bool(is_boosted) or only_a_forest_takes_threads(estimator)


def libraries_of(estimator: Any, *modules: str) -> Preload:
    known = library_modules(estimator)
    return Preload(modules=(*modules, "throughput.search.callers.groups.source", *known))


class FitOptions(NamedTuple):
    """The kind of frame that the estimator gets if not pandas', and the patience of its fits."""

    frame_kind: FrameKind | None = None
    early_stopping_rounds: int | None = None


class PlainFits(EstimatorTrainer):
    """Fits an estimator on the rows "X" and "y". Any others are parameters of its `fit`.

    A task's work has any further parameters that are the group's own.
    With `feature_names`, "X" is an array that stands for a DataFrame with those columns.
    `some_rows` show what kinds of object the data holds.
    """

    needs_own_process = True

    def __init__(
        self,
        estimator: Any,
        fit_params: Mapping[str, Any],
        feature_names: np.ndarray | None,
        some_rows: Rows,
        options: FitOptions,
    ) -> None:
        self._options = options
        self._feature_names = feature_names
        self._estimator = estimator
        self._fit_params = fit_params
        self._some_rows = some_rows
        self._fitters: dict[tuple[int | None, str], ModelFitter] = {}

    def roots(self) -> dict[str, Any]:
        return {
            "the estimator": self._estimator,
            "a parameter of fit": self._fit_params,
            "the data": (self._some_rows, self._options.frame_kind),
        }

    def preload(self) -> Preload:
        return libraries_of(self._estimator, __name__)

    def train_group(self, task: FitTask, is_cancelled: Callable[[], bool]) -> Trained:
        if (placed := (task.threads, task.device)) not in self._fitters:
            self._fitters[placed] = ModelFitter(self._estimator, *placed)
        rows: Rows = task.work.rows()
        params = {name: value for name, value in rows.items() if name not in ("X", "y")}
        params = {**self._fit_params, **params, **task.work.step}
        X = rows["X"] if self._feature_names is None else in_frame_order(rows["X"])
        if self._options.frame_kind:
            X = self._options.frame_kind.of_pandas(X)
        y = rows.get("y")
        (group,) = task.candidates
        record = GroupFitted(group)

        def set_rounds(model: Any) -> None:
            nonlocal record
            patience = self._options.early_stopping_rounds
            if patience and (
                rounds := rounds_until_no_gain(model, FitRows(X, y, params), patience)
            ):
                model.set_params(**params_for_rounds(model, rounds, y))
                record = replace(record, rounds=rounds)

        model = self._fitters[placed].fit(X, y, params, set_rounds)
        if self._feature_names is not None:
            name_features(model, self._feature_names)
        if hasattr(model, "best_params_"):
            score = getattr(model, "best_score_", None)  # A callable `refit` leaves none.
            record = replace(
                record,
                score=None if score is None else float(score),
                exact_params=self.pickled(model.best_params_),
            )
        return Trained(record, self.pickled(model))
