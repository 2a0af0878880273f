"""A stored sweep, as Python sees it."""

import warnings
from collections.abc import Mapping
from functools import cached_property
from pathlib import Path
from typing import TYPE_CHECKING, Any

from msgspec.structs import replace

from throughput.analysis.sweep import SweepSummary
from throughput.errors import InputError, located
from throughput.records.run import SweepManifest
from throughput.reporting import terminal
from throughput.reporting.sweep_report import candidate_rows, sweep_report, unseen_levels

if TYPE_CHECKING:
    import numpy as np
    from pandas import DataFrame

    from throughput.models.saved import Predictions, SavedModel


class Sweep:
    """A sweep's candidates and its best model. Printing it shows the report.

    `throughput.sweep` and `throughput.load` return one.

    Attributes:
        path: The run's folder.
        best_params: The best candidate's parameters, or None if none has a score.
    """

    def __init__(self, manifest: SweepManifest, summary: SweepSummary) -> None:
        self._manifest, self._summary = manifest, summary
        self.path = Path(summary.run)
        self.best_params: Mapping[str, Any] | None = summary.best_params

    @property
    def table(self) -> "DataFrame":
        """A row for each candidate, best first."""
        from pandas import DataFrame

        return DataFrame(candidate_rows(self._summary))

    def predict(self, frame: Any) -> "np.ndarray":
        """Return a prediction for each row, in the target's own labels.

        Args:
            frame: A DataFrame of raw columns, in any order. For a model of libsvm, synthetic or
                array data, it is an array or a sparse matrix.

        Raises:
            InputError: A column is missing, or can't be read as the type that it had in training.
        """
        return self._predictions(frame).labels

    def predict_proba(self, frame: Any) -> "np.ndarray":
        """Return each row's probability of each class. The classes are in sorted order."""
        if (probabilities := self._predictions(frame).probabilities) is None:
            raise InputError(f"{self.path}: this model gives no probabilities")
        return probabilities

    def _predictions(self, frame: Any) -> "Predictions":
        predictions = self._model.predict(frame)
        if predictions.unseen:
            warnings.warn(unseen_levels(predictions.unseen), stacklevel=3)
        return predictions

    @cached_property
    def _model(self) -> "SavedModel":
        from throughput.models.saved import SavedModel

        with located(self.path):
            if not (file := self._summary.model_file):
                raise InputError(
                    "this sweep has no model: only a finished search of xgboost or scikit-learn "
                    "saves one"
                )
            return SavedModel.open(self.path, self._manifest, file)

    def _write_table(self) -> None:
        from throughput.reporting.files import write_table
        from throughput.reporting.redaction import shareable_reason

        workload = self._manifest.about.experiment.workload
        candidates = tuple(
            replace(row, reason=shareable_reason(row, workload)) for row in self._summary.candidates
        )
        rows = list(candidate_rows(replace(self._summary, candidates=candidates)))
        write_table(self.path, "candidates.csv", rows)

    def __repr__(self) -> str:
        return terminal.render(sweep_report(self._summary))
