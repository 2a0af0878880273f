"""Turns a sweep with `by` into its groups, their trainer and their tasks.

`by` names the columns whose values, a key, divide the rows into groups. Each group gets a model,
and so may all the rows together, under the number `ALL_ROWS`. A large group's search is divided
among workers in stages. `params_from` names an earlier sweep whose chosen parameters the groups
take, and with `retrain` such a group gets only its final fit.
"""

from collections.abc import Callable, Sequence
from functools import partial
from pathlib import Path
from typing import TYPE_CHECKING, Any, NamedTuple

import numpy as np
from msgspec.structs import replace

from throughput.analysis.groups import numbers_to_train
from throughput.data.dataset import fingerprint, size_of
from throughput.data.groups import Partition, Rows, as_series, take_all
from throughput.data.table import KeyedFrame, Table
from throughput.errors import InputError, located
from throughput.models.group_header import Header
from throughput.records.experiment import SweepSection
from throughput.records.run import ALL_ROWS, DataSummary, SweepRecord, latest_fits
from throughput.search.callers.groups.choices import Choice, earlier_choices
from throughput.search.callers.groups.source import GroupStages, LargestFirst
from throughput.search.callers.groups.trainer import GroupTrainer
from throughput.workloads.base import EstimatorWorkload

if TYPE_CHECKING:
    from throughput.search.callers.sweeps.table import TableSearch


class GroupPlan(NamedTuple):
    """All that a sweep by groups needs to train its models and to store them."""

    # What all the saved models share.
    header: Header
    # The names of the columns in `by`.
    columns: tuple[str, ...]
    partition: Partition
    # The rows of all the groups, under the names that the trainer knows.
    rows: Rows
    # Takes a group's number, and returns what its trainer is to do if it is not divided.
    work: Callable[[int], Any]
    data: DataSummary
    trainer: GroupTrainer
    # Takes the run's records and the number of workers, and returns the source of what is left.
    source: Callable[[Sequence[SweepRecord], int], LargestFirst]

    @property
    def sizes(self) -> list[int]:
        """The number of rows in each group."""
        return self.partition.sizes


def plan_searches(
    search: "TableSearch",
    table: Table,
    workload: EstimatorWorkload,
    section: SweepSection,
    candidates: Sequence[dict[str, Any]],
    folder: Path,
) -> GroupPlan:
    """Plan a sweep that searches an estimator's `candidates` for each group, and for all rows.

    `search` is the same sweep without groups. `folder` is what a relative `params_from` starts
    from. All rows are encoded once, so that each group has the same features.
    """
    from sklearn.base import clone

    from throughput.models.encoding import Encoding
    from throughput.models.libraries import encoded_column
    from throughput.search.callers.groups.estimators import takes_threads
    from throughput.search.callers.groups.folds import fold_roles
    from throughput.search.callers.groups.searches import (
        GroupSearch,
        GroupSearchTrainer,
        SearchSettings,
        Whole,
    )

    def choice_of(params: dict[str, Any], rounds: int | None = None) -> Choice:
        """Make a choice, without an earlier sweep's `rounds` if this one finds its own."""
        stops_again = section.early_stopping_rounds and not section.retrain
        return Choice(params, workload.estimator_params(params), None if stops_again else rounds)

    folds = search.folds
    has_classes = search.summary.task != "regression"
    keys = [as_series(column) for column in table.keys]
    # Whether the folds keep together the rows with the same value in `split_by`.
    keeps_together = getattr(section.split, "groups", None) is not None
    if keeps_together and table.split_by and any(key.name == table.split_by.name for key in keys):
        raise InputError("sweep.split: a group would have no rows to test on; name another column")

    partition = Partition.by(keys)
    columns = tuple(column.name for column in table.keys)
    choice_for = _given_choices(section, folder, columns, partition, choice_of)

    # Missing numbers are filled in later, from each group's own rows.
    encoder = clone(folds.encoder).set_params(fill=False)
    data: dict[str, Any] = {
        "X": encoder.fit_transform(folds.X),
        "y": folds.y,
        "roles": fold_roles(section, partition, folds.y, has_classes, table.split_by),
        "group": partition.group_of_each_row(),
    }
    if folds.weights is not None:
        data["weights"] = folds.weights
    if table.split_by:
        data["split_groups" if keeps_together else "time"] = table.split_by.array

    classes = np.unique(search.labels) if has_classes else None
    settings = SearchSettings(
        estimator=search.estimator,
        for_two_classes=workload.estimator(candidates[0], 2) if has_classes else None,
        wrapper=search.wrapper,
        saved_wrapper=search.saved_wrapper,
        scorer=search.scorer,
        is_log_loss=section.scoring == "neg_log_loss",
        has_classes=has_classes,
        labels=None if folds.y is search.labels else classes,
        weights_key=folds.weights_key,
        fill=folds.encoder.fill,
        candidates=[choice_of(params) for params in candidates],
        section=section,
    )

    def stages(group: int, max_parts: int) -> GroupStages:
        """Return a group's search as stages, each cut into at most `max_parts` tasks."""
        rows: Rows = data if group == ALL_ROWS else take_all(data, partition.rows_of(group))
        return GroupSearch(settings, group, rows).stages(choice_for(group), max_parts)

    def work(group: int) -> Whole:
        """Return the work of a group that is searched in one task."""
        return Whole(choice_for(group))

    def source(records: Sequence[SweepRecord], workers: int) -> LargestFirst:
        return LargestFirst(
            partition,
            data,
            _untrained_groups(partition, section, records, has_all_rows=True),
            workers,
            work=work,
            stages=stages,
            takes_threads=partial(takes_threads, search.estimator),
        )

    _require_a_large_enough_group(partition, section)
    # How the keys were written is saved, so that rows to predict can be matched with their groups.
    key_columns = [
        replace(encoded_column(column.name, column), levels=list(column.levels))
        for column in table.keys
    ]
    key_encoding = Encoding(
        columns=key_columns,
        missing=encoder.template.missing,
        headerless=encoder.template.headerless,
    )
    has_probabilities = hasattr(search.estimator, "predict_proba")
    header = Header(partition.keys, key_encoding, encoder, classes, has_probabilities)

    fingerprint_with_keys = fingerprint(np.array([search.summary.fingerprint]), *keys)
    summary = replace(search.summary, fingerprint=fingerprint_with_keys)
    trainer = GroupSearchTrainer(settings)
    return GroupPlan(header, columns, partition, data, work, summary, trainer, source)


def plan_functions(
    keyed: KeyedFrame, section: SweepSection, candidates: Sequence[dict[str, Any]], folder: Path
) -> GroupPlan:
    """Plan a sweep that calls the user's function on each group's rows, for each candidate.

    `folder` is what a relative `params_from` starts from. There is no model of all rows.
    """
    from throughput.search.callers.groups.functions import GroupFunctions

    def choice_of(params: dict[str, Any], rounds: int | None = None) -> Choice:
        return Choice(params, params)

    frame, keys, target, y = keyed
    partition = Partition.by([frame[key] for key in keys])
    columns = tuple(str(key) for key in keys)
    _require_a_large_enough_group(partition, section)
    choice_for = _given_choices(section, folder, columns, partition, choice_of)
    data = {"frame": frame}
    if y is not None:
        data["y"] = y

    def source(records: Sequence[SweepRecord], workers: int) -> LargestFirst:
        missing = _untrained_groups(partition, section, records, has_all_rows=False)
        return LargestFirst(partition, data, missing, workers, work=choice_for)

    not_features = list(keys) if target is None else [*keys, target]
    feature_positions = [
        position for position, name in enumerate(frame) if name not in not_features
    ]
    data_fingerprint = fingerprint(frame, y)
    summary = DataSummary(
        len(frame), len(feature_positions), None, None, data_fingerprint, size_of(frame)
    )
    trainer = GroupFunctions(
        [choice_of(params) for params in candidates],
        feature_positions,
        has_plain_keys=not isinstance(section.by, tuple),
        lower_is_better=section.direction == "minimize",
    )
    header = Header(partition.keys)
    return GroupPlan(header, columns, partition, data, choice_for, summary, trainer, source)


def _require_a_large_enough_group(partition: Partition, section: SweepSection) -> None:
    """Refuse a sweep in which no group has the `min_rows` that it needs to get a model."""
    largest = max(partition.sizes)
    if largest < section.min_rows:
        raise InputError(f"sweep.min_rows: the largest group has only {largest:,}; lower this")


def _given_choices(
    section: SweepSection,
    folder: Path,
    columns: Sequence[str],
    partition: Partition,
    choice_of: Callable[[dict[str, Any], int | None], Choice],
) -> Callable[[int], Choice | None]:
    """Return a function that gives a group's choice from `params_from`, or None to search it.

    A group that the earlier sweep lacks is searched. With `retrain` or no `params`, it takes that
    sweep's choice for all rows instead.
    """
    if section.params_from is None:
        return lambda group: None

    with located("sweep.params_from"):
        run = folder / Path(section.params_from).expanduser()
        chosen = earlier_choices(run, columns, partition.keys, choice_of)

    searches_new_groups = section.params and not section.retrain
    for_new_group = None if searches_new_groups else chosen.get(ALL_ROWS)
    return lambda group: chosen.get(group, for_new_group)


def _untrained_groups(
    partition: Partition, section: SweepSection, records: Sequence[SweepRecord], has_all_rows: bool
) -> list[int]:
    """Return the numbers of the groups that should have a model, but have none in the records.

    With `has_all_rows`, the model of all rows may be among them.
    """
    done = {group for group, fit in latest_fits(records).items() if not fit.error}
    wanted = numbers_to_train(partition.sizes, section, has_all_rows)
    return [group for group in wanted if group not in done]
