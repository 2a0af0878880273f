"""Trains the models of `PerGroup` that are not cached.

`PerGroup` is an estimator with a model for each group: the rows that share a key. Groups go by
their numbers in the `partition`, and `ALL_ROWS` is the number of a further model of every row.
"""

from collections.abc import Collection, Mapping, Sequence
from contextlib import ExitStack, closing
from functools import partial
from pathlib import Path
from tempfile import gettempdir
from typing import Any

import numpy as np
import sklearn
from sklearn.base import is_classifier

from throughput.data.dataset import size_of
from throughput.data.groups import Partition, Rows, split_params, take, take_all
from throughput.errors import MeasurementError
from throughput.models.model_file import ModelFile
from throughput.models.plain_arrays import as_plain_arrays
from throughput.records.run import ALL_ROWS, GroupFitted, Span
from throughput.search.cache.keys import deciding_seed
from throughput.search.cache.models import ModelCache
from throughput.search.callers.devices import devices_of
from throughput.search.callers.groups.estimators import FitOptions, PlainFits, takes_threads
from throughput.search.callers.groups.eval_sets import Divide, EvalSets
from throughput.search.callers.groups.source import LargestFirst
from throughput.search.callers.groups.trainer import group_record
from throughput.search.callers.verbose import Bar
from throughput.search.engine import driver
from throughput.search.engine.choice import Needs
from throughput.search.engine.driver import Where, Work, shared_generator_reason
from throughput.search.engine.tasks import FitResult
from throughput.search.training.early_stopping import require_stoppable
from throughput.state.seeds import Seeds

_SAMPLED_ROWS = 100
_NO_EVAL_ROWS = "an evaluation set has no rows of this group and its classes"


class GroupFits:
    """Trains the groups' models for one fit of `PerGroup`, or takes them from the cache.

    After `train`, each of its groups is in `records`, and in `spans` if it has a model. A span is
    the model's place in `file`, which is temporary, so that the models depend on no folder.
    `cached` has the groups whose models came from the cache.
    """

    def __init__(
        self,
        estimator: Any,
        data: Rows,
        fit_params: Mapping[str, Any],
        partition: Partition,
        divide: Divide,
        where: Where,
        options: FitOptions,
    ) -> None:
        """Prepare the rows and the trainer.

        `data` has "X", and perhaps "y". `divide` finds the groups of any evaluation sets in
        `fit_params`. `where` is the user's choice of workers.
        """
        self._estimator = estimator
        self._partition = partition
        self._where = where
        self._options = options
        if options.early_stopping_rounds:
            require_stoppable([estimator], fit_params)

        # A parameter of `fit` is of an evaluation set, has a value for each row, or is constant.
        self._eval_sets = EvalSets(fit_params, divide)
        training_params = {
            name: value for name, value in fit_params.items() if name not in self._eval_sets.names
        }
        by_row, constant_params = split_params(training_params, len(partition.order))
        self._data = {**by_row, **data}
        self._params_not_by_row = {
            name: value for name, value in fit_params.items() if name not in by_row
        }

        # Workers get plain arrays in the place of frames, where the estimator allows that.
        needs_frames = self._eval_sets.names or options.frame_kind
        arrays = None if needs_frames else as_plain_arrays(estimator, self._data)
        self._data_to_send = arrays or self._data
        feature_names = data["X"].columns.to_numpy(object) if arrays else None
        some_rows = take_all(self._data, slice(_SAMPLED_ROWS))
        self._trainer = PlainFits(estimator, constant_params, feature_names, some_rows, options)

        self._cache: ModelCache | None = None
        self.file = ModelFile()
        self.records: dict[int, GroupFitted] = {}
        self.spans: dict[int, Span] = {}
        self.cached: set[int] = set()

    def train(self, groups: Collection[int], cache: Path | None, verbose: int) -> None:
        """Get a model or an error for each of the `groups`, using the `cache` folder if any."""
        trainer = self._trainer
        trainer.seed = Seeds.of_global_state()
        if cache:
            self._take_cached(cache, groups)

        if self._eval_sets.names:
            for group in set(groups) - {ALL_ROWS}:
                if self._eval_sets.lacks(self._partition.keys[group], self._classes_of(group)):
                    self.records[group] = GroupFitted(group, error=_NO_EVAL_ROWS)

        missing = [group for group in groups if group not in self.records]
        if missing:
            self._train_on_workers(missing, verbose)
        # The groups' seeds came from the global generators, which must move on for the next fit.
        trainer.seed.advance_global_generators(trainer.references.may_use_pythons_generator)

    def _train_on_workers(self, groups: Collection[int], verbose: int) -> None:
        """Hand some groups to the driver, which chooses where they train, and store the results."""
        trainer = self._trainer
        # Unless the user asked for workers, notice a fit that writes to one of the user's
        # variables, since a worker would write only to its own copy.
        trainer.watches_variables = not self._where.asks_for_workers
        source = LargestFirst(
            self._partition,
            self._data_to_send,
            groups,
            work=self._eval_params,
            takes_threads=partial(takes_threads, self._estimator),
        )
        needs = Needs(
            data_bytes=size_of(self._data["X"]) // len(self._partition.sizes),
            devices=devices_of([self._estimator], self._where.layout),
            caller_only_reason=shared_generator_reason(trainer),
            # A crash in the user's own code must fail one group, and not end the caller.
            needs_workers=not trainer.references.is_library_code,
        )

        work = Work(trainer, source, self._store, needs=needs)
        if self._cache:
            # Models from a cluster whose libraries differ from this process's must not be cached.
            work.on_unlike_libraries = self._cache.folder.stop_keeping
        with ExitStack() as stack:
            if verbose:
                work.progress = stack.enter_context(closing(Bar(len(groups), "models")))
            driver.train(work, self._where)

    def _eval_params(self, group: int) -> dict[str, Any]:
        """Return the parameters of `fit` that hold a group's own rows of the evaluation sets."""
        if not self._eval_sets.names:
            return {}
        key = None if group == ALL_ROWS else self._partition.keys[group]
        return self._eval_sets.params_for(key, self._classes_of(group))

    def _classes_of(self, group: int) -> np.ndarray | None:
        """Return the classes in a group's rows, or None unless it is a classifier of one target."""
        y = self._data.get("y")
        if y is None or y.ndim != 1 or not is_classifier(self._estimator):
            return None
        return np.unique(take(y, self._partition.rows_of(group)))

    def _take_cached(self, folder: Path, groups: Collection[int]) -> None:
        """Open the cache in `folder`, and take the model and record of each group that it has."""
        common_key = {
            "estimator": self._estimator,
            "parameters": self._params_not_by_row,
            # The evaluation sets are hashed whole, so their rows must count with their keys.
            "keys": self._partition.keys if self._eval_sets.names else None,
            "configuration": sklearn.get_config(),
            # None, unless NumPy's global generator was seeded and the estimator may draw from it.
            "seed": deciding_seed(self._estimator),
            "frames": self._options.frame_kind and self._options.frame_kind.cache_key(),
            "early stopping": self._options.early_stopping_rounds,
            "on a GPU": bool(self._where.layout and self._where.layout.gpus),
        }

        # Only the user's own code might read the index, which a new row moves for all after it.
        with_index = not self._trainer.references.is_library_code
        data = self._data
        if self._eval_sets.names:
            data = {**data, "group": self._partition.group_of_each_row()}
        self._cache = ModelCache(folder, common_key, self._partition, data, with_index)

        for group in groups:
            entry = self._cache.find(group)
            if entry:
                model, record = entry
                self.records[group] = record
                self.cached.add(group)
                self._add_models([group], [model])

    def _add_models(self, groups: Sequence[int], models: Sequence[bytes]) -> None:
        """Append some groups' pickled models to the file, and note where each one is."""
        try:
            self.spans.update(zip(groups, self.file.append(models), strict=True))
        except OSError as error:
            reason = f"can't save models in {gettempdir()}: {error.strerror}"
            raise MeasurementError(reason) from None

    def _store(self, results: list[FitResult]) -> None:
        """Keep a batch's models and records, and show what its fits printed and warned of."""
        trained = [result for result in results if result.returned]
        groups = [result.record.candidate for result in trained]
        models = [result.returned or b"" for result in trained]
        if self._cache:
            self._cache.keep([group_record(result) for result in trained], models)
        self._add_models(groups, models)
        for result in results:
            self.records[result.record.candidate] = group_record(result)
            result.show()
