"""Gathers fitted folds into the table that scikit-learn calls `cv_results_`."""

import warnings
from collections import Counter
from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np
from scipy.stats import rankdata
from sklearn.exceptions import FitFailedWarning

from throughput.records.sweep import Fitted


def cv_results(
    candidates: Sequence[Mapping[str, Any]], folds: int, fits: Sequence[Fitted], error_score: Any
) -> dict[str, Any]:
    _report_failures(fits, error_score)
    names = list(next(fit.results for fit in fits if not fit.error))
    tables = {name: np.empty((len(candidates), folds)) for name in names}
    for fit in fits:
        failed = {"fit_time": fit.seconds, "score_time": 0}
        for name, table in tables.items():
            value = failed.get(name, error_score) if fit.error else fit.results.get(name)
            table[fit.candidate, fit.fold] = np.nan if value is None else value

    results: dict[str, Any] = {}
    for name in ("fit_time", "score_time"):
        times = tables.pop(name)
        results |= {f"mean_{name}": times.mean(axis=1), f"std_{name}": times.std(axis=1)}
    for name in {name: None for params in candidates for name in params}:
        results[f"param_{name}"] = _column(
            {at: p[name] for at, p in enumerate(candidates) if name in p}, len(candidates)
        )
    results["params"] = list(candidates)
    for name, table in tables.items():
        results |= {f"split{fold}_{name}": table[:, fold] for fold in range(folds)}
        means = table.mean(axis=1)
        results |= {f"mean_{name}": means, f"std_{name}": table.std(axis=1)}
        if not np.isfinite(means).all():
            message = f"One or more of the {name.partition('_')[0]} scores are non-finite: {means}"
            warnings.warn(message, stacklevel=3)
        if name.startswith("test_"):
            ranks = rankdata(-np.where(np.isnan(means), -np.inf, means), method="min")
            results[f"rank_{name}"] = ranks.astype(np.int32)
    return results


def _column(values: Mapping[int, Any], length: int) -> np.ma.MaskedArray:
    """Numbers get a numeric column. A candidate without the parameter is masked."""
    numeric = all(
        isinstance(value, int | float | np.number | np.bool_) for value in values.values()
    )
    kind = np.array(list(values.values())).dtype if numeric else object
    column = np.ma.MaskedArray(np.empty(length, kind), mask=True)
    for at, value in values.items():
        column[at] = value
    return column


def _report_failures(fits: Sequence[Fitted], error_score: Any) -> None:
    errors = Counter(fit.error for fit in fits if fit.error)
    details = "".join(f"\n{count} fits failed with {error}" for error, count in errors.items())
    if errors.total() == len(fits):
        raise ValueError(f"All the {len(fits)} fits failed; is the model set up right?{details}")
    if errors:
        warnings.warn(
            f"{errors.total()} fits failed out of a total of {len(fits)}. Their scores are "
            f"{error_score}; error_score='raise' shows where they failed.{details}",
            FitFailedWarning,
            stacklevel=4,
        )
