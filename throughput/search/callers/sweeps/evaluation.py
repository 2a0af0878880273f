"""How a sweep judges its candidates: the user's own labels, the scorer for them, and the folds.

A `section` is an experiment's `[sweep]` table. Its `split` is unset for shuffled folds,
"file-order" for unshuffled ones, or a `Split` that names a column of times or of groups.
"""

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

_MAX_CLASSES_TRIED = 1000
_MICROSECONDS_A_DAY = 86_400e6

# One fold's training rows and test rows.
Rows = tuple[np.ndarray, np.ndarray]

SEED = 0


def is_for_regression(scoring: str | None) -> bool:
    """Whether the scorer with this name is one of scikit-learn's for regression."""
    return bool(_REGRESSION_SCORERS.fullmatch(scoring or ""))


def original_labels(target: Values) -> np.ndarray:
    """Return each row's class as the user wrote it.

    `target.array` holds only numbers: positions in `levels` for a categorical column. Otherwise
    `spellings` may have the user's own text for a number, such as "Y" for 1 or "007" for 7.
    """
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


def make_scorer(scoring: str, classes: Sequence[Any], named_positive: Any, coded: bool) -> Any:
    """Return scikit-learn's scorer of this name, told which of two classes is the positive one.

    `named_positive` is the experiment's `data.positive`, or None. With `coded`, the scorer will
    get each class's number from 0, and not its label.
    """
    names = metrics.get_scorer_names()
    if scoring not in names:
        raise InputError(f'sweep.scoring: "{scoring}" is not known; {suggest(scoring, names)}')
    is_about_one_class = scoring in (*_ONE_CLASS_SCORERS, *_LIKELIHOOD_RATIOS)
    positive = _positive_position(classes, named_positive, scoring if is_about_one_class else None)
    takes_positive = is_about_one_class or scoring.endswith("brier_score")
    if len(classes) != 2 or not takes_positive:
        return metrics.get_scorer(scoring)

    labels = [0, 1] if coded else list(classes)
    positive_label = labels[positive]
    if scoring in _ONE_CLASS_SCORERS:
        function, response_method = _ONE_CLASS_SCORERS[scoring]
        return metrics.make_scorer(
            function, response_method=response_method, pos_label=positive_label
        )
    if scoring in _LIKELIHOOD_RATIOS:
        which = _LIKELIHOOD_RATIOS.index(scoring)
        negative_then_positive = [labels[1 - positive], positive_label]
        return metrics.make_scorer(
            _likelihood_ratio,
            greater_is_better=not which,
            labels=negative_then_positive,
            which=which,
        )
    is_loss = scoring == "neg_brier_score"
    return metrics.make_scorer(
        metrics.brier_score_loss if is_loss else metrics.d2_brier_score,
        response_method="predict_proba",
        greater_is_better=not is_loss,
        pos_label=positive_label,
    )


def _likelihood_ratio(truth: Any, predicted: Any, which: int, **options: Any) -> float:
    """Return the positive likelihood ratio if `which` is 0, and the negative one if it is 1."""
    return float(metrics.class_likelihood_ratios(truth, predicted, **options)[which])


def _positive_position(classes: Sequence[Any], named_positive: Any, needed_by: str | None) -> int:
    """Return the position of the class that precision, recall and F1 are about.

    That is `named_positive` if it is set, or else the one class that reads as "yes", or else the
    last. `needed_by` names a scorer for which the last of two is not a good enough guess.
    """
    if named_positive is not None:
        return _position_of_named_class(classes, named_positive)

    yes_positions = [
        position for position, label in enumerate(classes) if str(label).lower() in _YES
    ]
    if len(yes_positions) == 1:
        return yes_positions[0]  # As in scikit-learn, that is 1 even beside 2.
    if needed_by and len(classes) == 2:
        first, second = (Setting("positive", label) for label in classes)
        raise InputError(f"data: say which class {needed_by} is about, with {first} or {second}")
    return len(classes) - 1


def _position_of_named_class(classes: Sequence[Any], name: Any) -> int:
    """Find `data.positive` among two classes: exactly, or in any case, or as a yes or a no."""
    if len(classes) != 2:
        raise InputError("data.positive: this is for a target with two classes; remove it")

    texts = [str(label).lower() for label in classes]
    exactly = [label == name or str(label) == str(name) for label in classes]
    in_any_case = [text == str(name).lower() for text in texts]
    as_yes_or_no = [(text in _YES) == name for text in texts] if isinstance(name, bool) else []
    for matches in (exactly, in_any_case, as_yes_or_no):
        if sum(matches) == 1:
            return matches.index(True)
    choices = listing([f'"{label}"' for label in classes])
    raise InputError(f'data.positive: "{name}" is not a class; they are {choices}')


def check_weighted_class(
    params: Mapping[str, Any], classes: Sequence[Any], named_positive: Any
) -> None:
    """Refuse a `scale_pos_weight` that would weigh the negative one of two classes."""
    is_set = any(
        own_name(name) == "scale_pos_weight" and value is not None for name, value in params.items()
    )
    if is_set and _positive_position(classes, named_positive, None) == 0:
        raise InputError(
            f'scale_pos_weight weighs the class that sorts last, "{classes[1]}", and the positive '
            f'one is "{classes[0]}"; label them 0 and 1, or set a column of weights with weight'
        )


def check_scorer(name: str, scorer: Any, y: np.ndarray, task: str) -> None:
    """Try a scorer on a model that only guesses, before any real one is trained for it.

    Raise if it does not suit the target `y`. `task` is "regression", "binary" or "multiclass".
    """
    _, first_rows = np.unique(y, return_index=True)
    one_of_each = first_rows[:_MAX_CLASSES_TRIED]
    rows = np.concatenate([one_of_each, one_of_each])
    problem = _scoring_problem(scorer, y, (rows, rows), task)
    if problem:
        usual = "r2" if task == "regression" else "accuracy, roc_auc_ovr or f1_macro"
        raise InputError(
            f'sweep.scoring: "{name}" does not suit this {task} task ({problem}); try {usual}'
        )


def check_classes(scorer: Any, y: np.ndarray, classes: Sequence[Any], splits: list[Rows]) -> None:
    """Refuse folds that can't be trained or scored for want of some classes."""
    _, class_numbers = np.unique(y, return_inverse=True)
    lacking = np.zeros(len(classes), bool)
    is_fatal = False
    for rows in splits:
        train, test = rows
        in_train = np.bincount(class_numbers[train], minlength=len(classes)) > 0
        in_test = np.bincount(class_numbers[test], minlength=len(classes)) > 0
        in_both = in_train & in_test
        if not in_both.all():
            lacking |= ~in_both
            cannot_score = scorer is not None and _scoring_problem(scorer, y, rows, "multiclass")
            is_fatal |= in_train.sum() < 2 or bool(cannot_score)

    if is_fatal:
        counts = np.bincount(class_numbers)
        rare = [
            f'"{classes[number]}" ({counts[number]:,})'
            for number in np.flatnonzero(lacking).tolist()
        ]
        raise InputError(
            f"sweep: some folds have no training rows or no test rows of {listing(rare, 1000)}, so "
            "they can't be scored; remove those rows, or use fewer folds or another scoring"
        )


def _scoring_problem(scorer: Any, y: np.ndarray, rows: Rows, task: str) -> str | None:
    """Say why a scorer fails on one fold for a model that only guesses. None if it works."""
    train, test = rows
    guess = DummyRegressor() if task == "regression" else DummyClassifier()
    try:
        with warnings.catch_warnings(action="ignore"):
            # Such a model ignores its features, so the rows' numbers stand in for them.
            score = scorer(guess.fit(train, y[train]), test, y[test])
    except (ValueError, TypeError, AttributeError) as error:
        return str(error)
    # A model that only guesses has no likelihood ratio.
    if np.isnan(score) and "likelihood" not in repr(scorer):
        return "it is undefined"
    return None


def split_column(section: SweepSection) -> str | int | None:
    """Check the section's `split`, and return the column of times or groups that it names."""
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
    """Return each fold's training and test rows, as the section's `split` asks.

    `column` is the one that `split_column` named.
    """
    split = section.split
    folds = section.folds
    if isinstance(split, Split):
        if column is None:
            raise InputError("sweep.split: this data has no named columns to split by")
        gaps = int(column.missing.sum())
        if gaps:
            raise InputError(f'sweep.split: "{column.name}" is missing in {gaps:,} rows')

    try:
        # Whether a class has too few rows depends on the scorer, and is checked with that.
        with warnings.catch_warnings(action="ignore"):
            if isinstance(split, Split) and column:
                if split.time is not None:
                    return _time_splits(split, folds, column)
                return list(GroupKFold(folds).split(y, y, column.array))
            # Any other `split` asks for folds in the order of the rows.
            splitter_class = StratifiedKFold if has_classes else KFold
            splitter = (
                splitter_class(folds)
                if split
                else splitter_class(folds, shuffle=True, random_state=SEED)
            )
            return list(splitter.split(y, y))
    except InputError:
        raise
    except ValueError as error:
        raise InputError(f"sweep.folds: {error}") from None


def folds_rule(section: SweepSection, split_by: np.ndarray | None) -> FoldsRule:
    """Describe the folds of `make_splits`. `split_by` has the values of the column they follow.

    Early stopping holds out some of each fold's training rows by the same rule.
    """
    split = section.split
    if not isinstance(split, Split):
        return FoldsRule("in order" if split else "shuffled")
    return FoldsRule(groups=split_by) if split.time is None else FoldsRule(times=split_by)


def _time_splits(split: Split, folds: int, column: Values) -> list[Rows]:
    """Make folds that each test on one of the last periods, and train on what came before.

    Rows of one moment stay together. The split's `test` is a period's length, `gap` is the time
    left out before it, and `window` is how far back the training rows go.
    """
    if column.type not in ("date", "number"):
        raise InputError(f'sweep.split.time: "{column.name}" holds neither dates nor numbers')
    times = column.array
    if column.type == "date":
        # Whole microseconds, so that rounding never moves a row across the edge of a period.
        times = np.round(times * _MICROSECONDS_A_DAY)
    gap = _time_length(split, "gap", column)
    test_length = _time_length(split, "test", column)
    window = _time_length(split, "window", column)

    # Each period is a mask of one fold's test rows.
    moments = np.unique(times)
    if test_length:
        edges = moments[-1] - test_length * np.arange(folds, -1, -1)
        periods = [(times > edges[fold]) & (times <= edges[fold + 1]) for fold in range(folds)]
    else:
        parts = (moments[part] for _, part in TimeSeriesSplit(folds).split(moments))
        periods = [(times >= part[0]) & (times <= part[-1]) for part in parts]

    order = np.argsort(times, kind="stable")
    splits = []
    for number, period in enumerate(periods, start=1):
        train_end = times[period].min(initial=np.inf) - gap
        earlier = (times < train_end) & (times >= train_end - (window or np.inf))
        if not period.any() or not earlier.any():
            purpose = "train on" if period.any() else "test on"
            raise InputError(
                f"sweep.split: fold {number} of {folds} has no rows to {purpose}; "
                "use fewer folds, or another gap, test or window"
            )
        train_rows = order[earlier[order]]
        test_rows = order[period[order]]
        splits.append((train_rows, test_rows))
    return splits


def _time_length(split: Split, key: str, column: Values) -> float:
    """Return the split's `gap`, `test` or `window`, as `key` says, or 0 if that is not set.

    It is in microseconds for a column of dates, and otherwise in the column's own units.
    """
    value = getattr(split, key)
    if not value:
        return 0
    with located(f"sweep.split.{key}"):
        if column.type == "date":
            if not isinstance(value, str) or not value.strip()[-1:].isalpha():
                raise InputError('a length of time needs its unit, as in "7d"')
            return round(parse_seconds(value) * 1e6)
        if isinstance(value, str) or not value > 0:
            raise InputError(f'"{column.name}" holds numbers, so give a positive number of those')
        return float(value)
