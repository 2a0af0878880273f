"""How a sweep judges its candidates: the user's own labels, the scorer for them, and the folds."""

import re
import warnings
from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np
from sklearn import metrics
from sklearn.dummy import DummyClassifier, DummyRegressor
from sklearn.model_selection import GroupKFold, KFold, StratifiedKFold, TimeSeriesSplit

from throughput.data.columns import Values
from throughput.data.remedies import Setting
from throughput.errors import InputError, located, suggest
from throughput.records.experiment import Split, SweepSection
from throughput.search.training.hold_out import FoldsRule
from throughput.units import listing, parse_seconds
from throughput.workloads.layout_params import own_name

_REGRESSION_SCORERS = re.compile(
    r"neg_(mean|median|root|max)_.*|r2|explained_variance|d2_absolute_error_score"
)
# The scorers that are about one class, with the answers of a model that each takes.
_ONE_CLASS_SCORERS = {
    "f1": (metrics.f1_score, "predict"),
    "precision": (metrics.precision_score, "predict"),
    "recall": (metrics.recall_score, "predict"),
    "jaccard": (metrics.jaccard_score, "predict"),
    "average_precision": (metrics.average_precision_score, ("decision_function", "predict_proba")),
}
_LIKELIHOOD_RATIOS = ("positive_likelihood_ratio", "neg_negative_likelihood_ratio")
_YES = {"1", "true", "t", "yes", "y"}

Rows = tuple[np.ndarray, np.ndarray]

SEED = 0


def is_for_regression(scoring: str | None) -> bool:
    return bool(_REGRESSION_SCORERS.fullmatch(scoring or ""))


def own_labels(target: Values) -> np.ndarray:
    """Return each row's class as the user wrote it."""
    if target.type == "categorical":
        return np.asarray(np.array(target.levels)[target.array])
    values, positions = np.unique(target.array, return_inverse=True)
    spelled = [target.spellings.get(value) for value in values]
    if target.type == "boolean" and set(spelled) <= {"True", "False", None}:
        return target.array.astype(bool)
    if target.spellings:
        return np.asarray(np.array(spelled)[positions])
    is_whole = target.type == "number" and (values == np.round(values)).all()
    return target.array.astype(np.int64) if is_whole else np.asarray(target.for_pandas())


def make_scorer(scoring: str, classes: Sequence[Any], given: Any, coded: bool) -> Any:
    """`given` is `data.positive`. With `coded`, the scorer gets each class's number from 0."""
    if scoring not in (names := metrics.get_scorer_names()):
        raise InputError(f'sweep.scoring: "{scoring}" is not known; {suggest(scoring, names)}')
    is_about_one = scoring in (*_ONE_CLASS_SCORERS, *_LIKELIHOOD_RATIOS)
    positive = _positive(classes, given, scoring if is_about_one else None)
    if len(classes) != 2 or not (is_about_one or scoring.endswith("brier_score")):
        return metrics.get_scorer(scoring)
    labels = [0, 1] if coded else list(classes)
    label = labels[positive]
    if scoring in _ONE_CLASS_SCORERS:
        function, answers = _ONE_CLASS_SCORERS[scoring]
        return metrics.make_scorer(function, response_method=answers, pos_label=label)
    if scoring in _LIKELIHOOD_RATIOS:
        which = _LIKELIHOOD_RATIOS.index(scoring)
        order = [labels[1 - positive], label]
        return metrics.make_scorer(
            _likelihood_ratio, greater_is_better=not which, labels=order, which=which
        )
    is_loss = scoring == "neg_brier_score"
    return metrics.make_scorer(
        metrics.brier_score_loss if is_loss else metrics.d2_brier_score,
        response_method="predict_proba",
        greater_is_better=not is_loss,
        pos_label=label,
    )


def _likelihood_ratio(truth: Any, predicted: Any, which: int, **options: Any) -> float:
    return float(metrics.class_likelihood_ratios(truth, predicted, **options)[which])


def _positive(classes: Sequence[Any], given: Any, needed_by: str | None) -> int:
    """Return the position of the class that precision, recall and F1 are about."""
    texts = [str(label).lower() for label in classes]
    if given is not None:
        if len(classes) != 2:
            raise InputError("data.positive: this is for a target with two classes; remove it")
        is_yes = [(text in _YES) == given for text in texts] if isinstance(given, bool) else []
        matches = [label == given or str(label) == str(given) for label in classes]
        for found in (matches, [text == str(given).lower() for text in texts], is_yes):
            if sum(found) == 1:
                return found.index(True)
        choices = listing([f'"{label}"' for label in classes])
        raise InputError(f'data.positive: "{given}" is not a class; they are {choices}')
    if len(yes := [position for position, text in enumerate(texts) if text in _YES]) == 1:
        return yes[0]  # As in scikit-learn, that is 1 even beside 2.
    if needed_by and len(classes) == 2:
        first, second = (Setting("positive", label) for label in classes)
        raise InputError(f"data: say which class {needed_by} is about, with {first} or {second}")
    return len(classes) - 1


def check_weighted_class(params: Mapping[str, Any], classes: Sequence[Any], given: Any) -> None:
    """Refuse a `scale_pos_weight` that would weigh the other of two classes."""
    is_set = any(own_name(k) == "scale_pos_weight" and v is not None for k, v in params.items())
    if is_set and _positive(classes, given, None) == 0:
        raise InputError(
            f'scale_pos_weight weighs the class that sorts last, "{classes[1]}", and the positive '
            f'one is "{classes[0]}"; label them 0 and 1, or set a column of weights with weight'
        )


def check_scorer(name: str, scorer: Any, y: np.ndarray, task: str) -> None:
    """Try a scorer on a model that only guesses, before any real one is trained for it."""
    one_of_each = np.unique(y, return_index=True)[1][:1000]
    rows = np.concatenate([one_of_each, one_of_each])
    if problem := _scoring_problem(scorer, y, (rows, rows), task):
        usual = "r2" if task == "regression" else "accuracy, roc_auc_ovr or f1_macro"
        raise InputError(
            f'sweep.scoring: "{name}" does not suit this {task} task ({problem}); try {usual}'
        )


def check_classes(scorer: Any, y: np.ndarray, classes: Sequence[Any], splits: list[Rows]) -> None:
    """Refuse folds that can't be trained or scored for want of some classes."""
    numbers = np.unique(y, return_inverse=True)[1]
    lacking, is_fatal = np.zeros(len(classes), bool), False
    for rows in splits:
        in_train, in_test = (
            np.bincount(numbers[part], minlength=len(classes)) > 0 for part in rows
        )
        if not (in_train & in_test).all():
            lacking |= ~(in_train & in_test)
            cannot_score = scorer is not None and _scoring_problem(scorer, y, rows, "multiclass")
            is_fatal |= in_train.sum() < 2 or bool(cannot_score)
    if is_fatal:
        counts = np.bincount(numbers)
        rare = [f'"{classes[n]}" ({counts[n]:,})' for n in np.flatnonzero(lacking).tolist()]
        raise InputError(
            f"sweep: some folds have no training rows or no test rows of {listing(rare, 1000)}, so "
            "they can't be scored; remove those rows, or use fewer folds or another scoring"
        )


def _scoring_problem(scorer: Any, y: np.ndarray, rows: Rows, task: str) -> str | None:
    train, test = rows
    guess = DummyRegressor() if task == "regression" else DummyClassifier()
    try:
        with warnings.catch_warnings(action="ignore"):
            score = scorer(guess.fit(train, y[train]), test, y[test])
    except (ValueError, TypeError, AttributeError) as error:
        return str(error)
    # A model that only guesses has no likelihood ratio.
    return "it is undefined" if np.isnan(score) and "likelihood" not in repr(scorer) else None


def split_column(section: SweepSection) -> str | int | None:
    """Check `split`, and return the column that it names."""
    split = section.split
    if not isinstance(split, Split):
        return None
    if (split.time is None) == (split.groups is None):
        raise InputError('sweep.split: give one of time and groups, as in { time = "date" }')
    if split.groups is not None and split != Split(groups=split.groups):
        raise InputError("sweep.split: gap, test and window are for time, and not for groups")
    return split.groups if split.time is None else split.time


def make_splits(
    section: SweepSection, y: np.ndarray, has_classes: bool, column: Values | None
) -> list[Rows]:
    """`column` is the one that `split_column` named."""
    split, folds = section.split, section.folds
    if isinstance(split, Split):
        if column is None:
            raise InputError("sweep.split: this data has no named columns to split by")
        if gaps := int(column.missing.sum()):
            raise InputError(f'sweep.split: "{column.name}" is missing in {gaps:,} rows')
    try:
        # Whether a class has too few rows depends on the scorer, and is checked with that.
        with warnings.catch_warnings(action="ignore"):
            if isinstance(split, Split) and column:
                if split.time is not None:
                    return _in_time_order(split, folds, column)
                return list(GroupKFold(folds).split(y, y, column.array))
            kind = StratifiedKFold if has_classes else KFold
            splitter = kind(folds) if split else kind(folds, shuffle=True, random_state=SEED)
            return list(splitter.split(y, y))
    except InputError:
        raise
    except ValueError as error:
        raise InputError(f"sweep.folds: {error}") from None


def folds_rule(section: SweepSection, split_by: np.ndarray | None) -> FoldsRule:
    """Describe the folds of `make_splits`. `split_by` has the values of the column they follow."""
    split = section.split
    if not isinstance(split, Split):
        return FoldsRule("in order" if split else "shuffled")
    return FoldsRule(groups=split_by) if split.time is None else FoldsRule(times=split_by)


def _in_time_order(split: Split, folds: int, column: Values) -> list[Rows]:
    """Test on the last periods, and train on what came before. Rows of one moment stay together."""
    if column.type not in ("date", "number"):
        raise InputError(f'sweep.split.time: "{column.name}" holds neither dates nor numbers')
    # Whole microseconds, so that rounding never moves a row across the edge of a period.
    times = np.round(column.array * 86_400e6) if column.type == "date" else column.array
    gap, test, window = (_length(split, key, column) for key in ("gap", "test", "window"))
    moments = np.unique(times)
    if test:
        ends = moments[-1] - test * np.arange(folds, -1, -1)
        periods = [(times > ends[n]) & (times <= ends[n + 1]) for n in range(folds)]
    else:
        parts = (moments[part] for _, part in TimeSeriesSplit(folds).split(moments))
        periods = [(times >= part[0]) & (times <= part[-1]) for part in parts]

    order, splits = np.argsort(times, kind="stable"), []
    for number, period in enumerate(periods, start=1):
        end = times[period].min(initial=np.inf) - gap
        earlier = (times < end) & (times >= end - (window or np.inf))
        if not period.any() or not earlier.any():
            rows = "train on" if period.any() else "test on"
            raise InputError(
                f"sweep.split: fold {number} of {folds} has no rows to {rows}; use fewer folds, or "
                "another gap, test or window"
            )
        splits.append((order[earlier[order]], order[period[order]]))
    return splits


def _length(split: Split, key: str, column: Values) -> float:
    """Return a length of time in the units of `times`, or 0 if it is not set."""
    if not (value := getattr(split, key)):
        return 0
    with located(f"sweep.split.{key}"):
        if column.type == "date":
            if not isinstance(value, str) or not value.strip()[-1:].isalpha():
                raise InputError('a length of time needs its unit, as in "7d"')
            return round(parse_seconds(value) * 1e6)
        if isinstance(value, str) or not value > 0:
            raise InputError(f'"{column.name}" holds numbers, so give a positive number of those')
        return float(value)
