"""Cross-validation of an estimator's candidates, with the scores that scikit-learn would give."""

import copy
import math
import pickle
import sys
import warnings
from collections import defaultdict
from collections.abc import Collection, Iterable, Iterator, Mapping, Sequence
from contextlib import suppress
from time import perf_counter
from typing import TYPE_CHECKING, Any, NamedTuple, NoReturn, Self

import numpy as np
import sklearn
from sklearn.base import clone
from sklearn.model_selection import GridSearchCV

from throughput.data.dataset import size_of
from throughput.errors import describe
from throughput.execution.launcher import Preload
from throughput.records.sweep import Fitted
from throughput.search import allow_list
from throughput.search.work import Trainer, Unit
from throughput.workloads.layout_params import own_name, thread_settings

if TYPE_CHECKING:
    from throughput.search.sharing import SharedWork

# Parameters that a fit's time is roughly in proportion to, with the value to assume for None.
_COSTLY = {"n_estimators": 100, "max_iter": 100, "max_depth": 8, "num_parallel_tree": 1}
_MOST_CACHED_FOLDS = 32
_LIBRARIES = ("catboost", "imblearn", "lightgbm", "sklearn", "xgboost")


class Arrays(NamedTuple):
    X: Any
    y: Any
    splits: Sequence[tuple[Any, Any]]
    fit_params: Mapping[str, Any]


class CrossValidation(Trainer):
    """`options` are `scoring`, `error_score` and `return_train_score`, as in `GridSearchCV`."""

    arrays: Arrays

    def __init__(
        self,
        estimator: Any,
        candidates: Sequence[Mapping[str, Any]],
        arrays: Arrays,
        options: dict[str, Any],
    ) -> None:
        self.arrays = arrays
        self._estimator, self._candidates, self._options = estimator, candidates, options
        self._config = sklearn.get_config()
        self.data_bytes = _size(arrays.X)
        self._shared: SharedWork | None = None

    def units(self, done: Collection[tuple[int, int]] = ()) -> Iterator[Unit]:
        """Group candidates that differ only in rounds. `done` holds candidate and fold."""
        may_share = allow_list.search_may_share(self._options["scoring"], self.arrays.fit_params)
        groups: dict[object, list[int]] = defaultdict(list)
        matrices: dict[object, int] = {}
        facts = []
        for at, params in enumerate(self._candidates):
            model, matrix = self.model(at), None
            if may_share and (
                keys := allow_list.sharing_keys(model, params, self.arrays.fit_params)
            ):
                matrix = matrices.setdefault(keys.matrix, len(matrices))
            groups[at if matrix is None or not keys else keys.booster].append(at)
            facts.append((_cost(model), matrix))
        for group in groups.values():
            for fold in range(len(self.arrays.splits)):
                if left := tuple(at for at in group if (at, fold) not in done):
                    yield Unit(left, fold, max(facts[at][0] for at in left), facts[left[0]][1])

    def runs_only_xgboost(self, units: Iterable[Unit]) -> bool:
        """Whether all of it is shared boosting on the CPU, with no code of the user's."""
        settings = [self._estimator.get_params(deep=False), *self._candidates]
        return (
            all(unit.matrix is not None for unit in units)
            and allow_list.split_off_booster(self._estimator)[1] is self._estimator
            and all(each.get("device") in (None, "cpu") for each in settings)
            and all(isinstance(each, str | None) for each in _scorers(self._options["scoring"]))
            and np.ndim(self.arrays.y) == 1
        )

    def twin(self) -> Self:
        """Return one for another thread. pandas and scipy may write to data that they are given."""
        X, y, splits, fit_params = self.arrays
        X, y, fit_params = pickle.loads(pickle.dumps((X, y, fit_params)))
        twin = copy.copy(self)
        twin.arrays = Arrays(X, y, splits, fit_params)
        return twin

    def preload(self) -> Preload:
        """Name the installed libraries that the estimator is made of."""
        parts = [self._estimator, *self._estimator.get_params().values()]
        modules = {type(part).__module__ for part in parts if hasattr(part, "fit")}
        known = {name for name in modules if name.partition(".")[0] in _LIBRARIES}
        sharing = ["throughput.search.sharing"] * any(name.startswith("xgboost") for name in known)
        return Preload(modules=(__name__, *sorted(known), *sharing))

    def raise_error_of(self, fit: Fitted) -> NoReturn:
        """Fit it again here, for the exception itself, unless that might crash this process."""
        if fit.seconds:
            self.score(self.model(fit.candidate), self.arrays.X, fit.fold)
        raise RuntimeError(f"the candidate {self._candidates[fit.candidate]} failed: {fit.error}")

    def model(self, candidate: int) -> Any:
        """Return a candidate as the user asked for it."""
        return clone(self._estimator).set_params(**clone(self._candidates[candidate], safe=False))

    def train(self, unit: Unit) -> list[Fitted]:
        if self.device == "cuda" and "xgboost" in sys.modules:
            from throughput.workloads.boosting import require_usable_gpu

            require_usable_gpu()
        with sklearn.config_context(**self._config):
            if unit.matrix is not None:
                try:
                    return self._train_together(unit)
                except Exception as error:
                    # Each now gets a fit of its own, which succeeds or gives its own error.
                    warnings.warn(f"work could not be shared: {describe(error)}", stacklevel=1)
            return [self._train_alone(candidate, unit.fold) for candidate in unit.candidates]

    def score(self, model: Any, X: Any, fold: int) -> dict[str, float | None]:
        """Fit and score one fold through scikit-learn's own search, and so by all of its rules."""
        search = GridSearchCV(
            model, {}, cv=[self.arrays.splits[fold]], refit=False, **self._options
        )
        table = search.fit(X, self.arrays.y, **self.arrays.fit_params).cv_results_
        results = {
            name.removeprefix("split0_").removeprefix("mean_"): float(column[0])
            for name, column in table.items()
            if name.startswith("split0_") or name in ("mean_fit_time", "mean_score_time")
        }
        return {name: None if math.isnan(value) else value for name, value in results.items()}

    def _placed(self, candidate: int) -> Any:
        # Each time that xgboost gives its parameters, it draws from a generator that is its seed.
        model, settings = self.model(candidate), self.model(candidate).get_params()
        chosen: dict[str, Any] = thread_settings(settings, self.threads)
        if self.device == "cuda":
            chosen |= {key: "cuda" for key in settings if own_name(key) == "device"}
        return model.set_params(**chosen)

    def _train_alone(self, candidate: int, fold: int) -> Fitted:
        self.stop_if_abandoned()
        start = perf_counter()
        try:
            results = self.score(self._placed(candidate), self.arrays.X, fold)
        except BaseException as error:  # A model's `sys.exit` too.
            return Fitted(candidate, fold, perf_counter() - start, error=_cause(error))
        return Fitted(candidate, fold, perf_counter() - start, results)

    def _train_together(self, unit: Unit) -> list[Fitted]:
        from throughput.search.sharing import SharedWork

        # A cached fold holds up to 8 times the data, and the cache a quarter of the memory.
        folds = min(max(1, self.room_bytes // (32 * max(1, self.data_bytes))), _MOST_CACHED_FOLDS)
        self._shared = self._shared or SharedWork(self.arrays, folds)
        models = {candidate: self._placed(candidate) for candidate in unit.candidates}
        fitted = []
        prefixes = self._shared.prefixes(models, unit, self.stop_if_abandoned)
        for candidate, stand_in, fit_seconds in prefixes:
            start = perf_counter()
            results = self.score(stand_in, self._shared.row_numbers, unit.fold)
            results["fit_time"] = fit_seconds
            fitted.append(
                Fitted(candidate, unit.fold, fit_seconds + perf_counter() - start, results)
            )
        return fitted


def _scorers(scoring: Any) -> Iterable[Any]:
    if isinstance(scoring, dict):
        return scoring.values()
    return scoring if isinstance(scoring, list | tuple | set) else [scoring]


def _size(X: Any) -> int:
    """Return the bytes of a frame, an array or a sparse matrix, and 0 for anything else."""
    with suppress(AttributeError):
        return size_of(X)
    return 0


def _cost(model: Any) -> float:
    values = (
        value if isinstance(value, int) and value > 0 else _COSTLY[own_name(key)]
        for key, value in model.get_params().items()
        if own_name(key) in _COSTLY
    )
    return float(math.prod(values))


def _cause(error: BaseException) -> str:
    """Take the fit's own error out of scikit-learn's report that all of one fits failed."""
    text = str(error).split("Stack trace:")[0]
    if "All the 1 fits failed" not in text:
        return describe(error)
    lines = text.rpartition("Traceback (most recent call last):\n")[2].splitlines()
    first = next((at for at, line in enumerate(lines) if line and not line.startswith(" ")), 0)
    return "\n".join(lines[first:]).strip()[:2000]
