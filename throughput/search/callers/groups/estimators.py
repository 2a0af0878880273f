"""The trainers of groups whose model is an estimator.

A group is the rows that share a key, such as one store's. A task trains one group, whose number is
the task's only candidate. `ALL_ROWS` is the number of the model that is trained on every row.
"""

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
from throughput.search.training.sharing.steps import FitRows
from throughput.state.caught_warnings import guarding_warning_filters
from throughput.state.settings import without_autologging
from throughput.workloads.layout_params import library_modules


class EstimatorTrainer(GroupTrainer):
    """A trainer of groups whose model is an estimator, which it keeps to its task's threads."""

    @contextmanager
    def _training_context(self, task: FitTask) -> Iterator[None]:
        """Keep MLflow from logging each fit, and apply the task's count of threads."""
        with ExitStack() as stack:
            stack.enter_context(without_autologging())
            # They are threads: an `n_jobs` of a step must not start processes.
            stack.enter_context(joblib.parallel_config(backend="threading"))
            # The task has been lent idle workers' CPUs, so its thread pools must grow. The threads
            # of scikit-learn may then leave the warning filters empty, unless those are guarded.
            if task.borrowed_workers:
                stack.enter_context(thread_limits(task.threads or 1))
                stack.enter_context(guarding_warning_filters())
            yield


def takes_threads(estimator: Any, group: int) -> bool:
    """Whether a group's model may be lent more threads.

    It may only if more threads give the same model, as in a forest. The model of all rows is like a
    search's refit, so it may also be a boosted one.
    """
    if group == ALL_ROWS:
        _, final = last_step(estimator)
        if boosting_of(final):
            return True
    return only_a_forest_takes_threads(estimator)


def libraries_of(estimator: Any, *modules: str) -> Preload:
    """Name what workers should import ahead: some `modules`, and the estimator's libraries."""
    libraries = library_modules(estimator)
    return Preload(modules=(*modules, "throughput.search.callers.groups.source", *libraries))


class FitOptions(NamedTuple):
    """The options of `PerGroup` that change how each group is fitted.

    `frame_kind` is the kind of frame that the estimator gets, or None for pandas'.
    """

    frame_kind: FrameKind | None = None
    early_stopping_rounds: int | None = None


class PlainFits(EstimatorTrainer):
    """The trainer of `PerGroup`, which fits an estimator once on each group's rows "X" and "y".

    Any other rows are parameters of its `fit`. The `step` of a task's work has any further
    parameters that are the group's own. With `feature_names`, "X" is an array that stands for a
    DataFrame with those columns. `some_rows` show what kinds of object the data holds.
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
        # A fitter for each number of threads and device.
        self._fitters: dict[tuple[int | None, str], ModelFitter] = {}

    def roots(self) -> dict[str, Any]:
        """Return the user's objects whose code a fit depends on, by their names in messages."""
        return {
            "the estimator": self._estimator,
            "a parameter of fit": self._fit_params,
            "the data": (self._some_rows, self._options.frame_kind),
        }

    def preload(self) -> Preload:
        return libraries_of(self._estimator, __name__)

    def train_group(self, task: FitTask, is_cancelled: Callable[[], bool]) -> Trained:
        """Fit and pickle a group's model. If that is a search, record its best score and choice."""
        placement = task.threads, task.device
        if placement not in self._fitters:
            self._fitters[placement] = ModelFitter(self._estimator, task.threads, task.device)

        rows: Rows = task.work.rows()
        row_params = {name: value for name, value in rows.items() if name not in ("X", "y")}
        params = {**self._fit_params, **row_params, **task.work.step}
        # Column by column in memory, as in a DataFrame: a sum's last digits depend on that order.
        X = rows["X"] if self._feature_names is None else in_frame_order(rows["X"])
        if self._options.frame_kind:
            X = self._options.frame_kind.from_pandas(X)
        y = rows.get("y")

        (group,) = task.candidates
        record = GroupFitted(group)

        def set_rounds(model: Any) -> None:
            """With early stopping, find where the model would stop, and fix its rounds there."""
            nonlocal record
            patience = self._options.early_stopping_rounds
            if not patience:
                return
            rounds = rounds_until_no_gain(model, FitRows(X, y, params), patience)
            if rounds:
                model.set_params(**params_for_rounds(model, rounds, y))
                record = replace(record, rounds=rounds)

        model = self._fitters[placement].fit(X, y, params, set_rounds)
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
