"""Stored runs and sweeps as Python sees them, and runs made from a table measured elsewhere.

A run timed layouts, which are ways to divide a machine among models: "8x2" is 8 workers with 2
threads each. A variant is one choice of rows and parameters that it timed. A sweep trained real
models: a search's candidates or, with `by`, a model for each group of rows. The model of all rows
predicts for any group that has none.
"""

import os
import warnings
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from functools import cached_property
from pathlib import Path
from typing import TYPE_CHECKING, Any, cast

from msgspec.structs import replace

from throughput import store
from throughput.analysis.curves import scaling_of
from throughput.analysis.hosts import summarise_hosts
from throughput.analysis.imported import summarise_imported
from throughput.analysis.results import Summary
from throughput.analysis.summary import summarise
from throughput.analysis.sweep import SweepSummary, summarise_sweep
from throughput.errors import InputError, describe, located
from throughput.records.experiment import DataSpec
from throughput.records.layout import Layout
from throughput.records.run import FORMAT, ClusterManifest, ImportedManifest, SweepManifest, now
from throughput.reporting import terminal
from throughput.reporting.document import Block, Heading, Paragraph
from throughput.reporting.group_report import (
    describe_fallback_rows,
    group_report,
    group_rows,
)
from throughput.reporting.redaction import shareable, shareable_sweep
from throughput.reporting.run_report import (
    closing_words,
    dry_run_report,
    run_report,
    running_report,
    title_of,
)
from throughput.reporting.sweep_answers import best_sentence
from throughput.reporting.sweep_report import (
    candidate_rows,
    describe_unseen_levels,
    sweep_report,
)
from throughput.reporting.tables import flat_rows
from throughput.reporting.terminal import printable
from throughput.units import listing

if TYPE_CHECKING:
    import numpy as np
    from pandas import DataFrame

    from throughput.models.group_header import Header
    from throughput.models.group_models import GroupModels
    from throughput.models.saved import Predictions, SavedModel
    from throughput.models.saved_groups import SavedGroups


class Run:
    """Everything that one command measured. Printing it shows the report.

    `grid`, `tune` and `load` return one. It is not made directly.

    Attributes
    ----------
    table : DataFrame
        A row for each layout, with the figures of the JSON.
    best : Layout
        The best layout. With several variants or kinds of host, reading it is an InputError.
    path : Path or None
        The run's folder, or None for a dry run.

    Examples
    --------
    The repository has a run that was imported from a published study.

    >>> import throughput
    >>> run = throughput.load("reports/example-ml-perf")
    >>> run.best.id
    '70x1'
    >>> float(run.table.set_index("id").loc["70x1", "boost"].round(1))
    25.8
    """

    def __init__(self, figures: Summary, *kinds: Summary) -> None:
        """Take the whole run's `figures` and, for a mixed cluster, those of each kind of host."""
        self.path = Path(figures.run) if figures.run else None
        self._figures = figures
        # The figures of each kind of host. Only a cluster can have several.
        self._kinds = kinds or (figures,)

    @property
    def table(self) -> "DataFrame":
        """A row for each layout, with the figures of the JSON."""
        from pandas import DataFrame

        return DataFrame(flat_rows(self._figures))

    @property
    def best(self) -> Layout:
        """The best layout. A run with several variants, or kinds of host, has no single one."""
        best = self._figures.best
        if len(self._kinds) > 1:
            runs = listing(self._figures.runs)
            raise InputError(f"each kind of host in this run has its own best; use one of {runs}")
        if len(self._figures.by_variant()) > 1:
            choices = "; ".join(f"{row.id} for {str(row.variant) or 'default'}" for row in best)
            raise InputError(f"this run has several variants, each with its own best: {choices}")
        if not best:
            raise InputError("no layout was measured; see `status` and `reason` in the run's table")
        return Layout.parse(best[0].id)

    @cached_property
    def _summary(self) -> Summary:
        """The figures, with curves of how the speed scales fitted to them.

        Fitting needs slow imports, so it waits for a report. A capacity plan does without it.
        """
        return replace(self._figures, scaling=tuple(scaling_of(self._figures)))

    @property
    def _statuses(self) -> set[str]:
        """The statuses that any layout has on any kind of host, such as "ok" and "failed"."""
        return {row.status for figures in self._kinds for row in figures.layouts}

    def _document(self) -> list[Block]:
        """Return the report for the terminal."""
        if not self.path:
            return list(dry_run_report(self._summary))
        report = run_report(self._summary, has_charts=False)
        return [Heading(title_of(self._summary)), *report, *closing_words(self._summary)]

    def _page(self, is_running: bool = False) -> list[Block]:
        """Return the report for a page. People send those on, so it holds no secrets.

        While the run `is_running`, this is the report so far, for the live page.
        """
        if is_running:
            return list(running_report(shareable(self._figures)))
        return list(run_report(shareable(self._summary)))

    def _write_reports(self) -> Path | None:
        """Write the report's files into the run's folder, and return the page's path.

        Of several kinds of host, each gets a report too. A dry run writes nothing, and gives None.
        """
        from throughput.reporting.files import write_files

        if not self.path:
            return None
        if len(self._kinds) > 1:
            for figures in self._kinds:
                Run(figures)._write_reports()
        table = ("layouts.csv", flat_rows(shareable(self._summary)))
        return write_files(self.path, "report", title_of(self._summary), self._page(), table)

    def __repr__(self) -> str:
        return terminal.render(self._document())


class Sweep:
    """A sweep's candidates and its best model. Printing it shows the report.

    `sweep` and `load` return one. It is not made directly.

    Attributes
    ----------
    table : DataFrame
        A row for each candidate, best first. With `by`, a row for each group.
    best_params : dict or None
        The best candidate's parameters, or None if none has a score or there are groups.
    models : mapping
        With `by`, each group's model or what its function returned, loaded when it is asked for.
    path : Path
        The sweep's folder.

    Examples
    --------
    >>> import throughput
    >>> from sklearn.datasets import make_classification
    >>> from sklearn.tree import DecisionTreeClassifier
    >>> X, y = make_classification(500, random_state=0)
    >>> section = {"params": {"max_depth": [1, 3]}, "scoring": "roc_auc"}
    >>> result = throughput.sweep(DecisionTreeClassifier(), X, y, sweep=section)
    >>> result.table["param_max_depth"].tolist()
    [3, 1]
    >>> result.predict_proba(X[:5]).shape
    (5, 2)
    """

    def __init__(self, manifest: SweepManifest, summary: SweepSummary) -> None:
        self._manifest = manifest
        self._summary = summary
        self.path = Path(summary.run)
        self.best_params: Mapping[str, Any] | None = summary.best_params

    @property
    def table(self) -> "DataFrame":
        """A row for each candidate, best first. With `by`, a row for each group."""
        from pandas import DataFrame

        rows = group_rows(self._summary) if self._summary.by else candidate_rows(self._summary)
        return DataFrame(rows)

    @property
    def models(self) -> Mapping[Any, Any]:
        """With `by`, each group's model by its key, which is a tuple if `by` is a list."""
        _, group_models = self._groups
        return group_models.models

    def predict(self, frame: Any) -> "np.ndarray":
        """Predict raw rows with the best model or, with `by`, each with its group's.

        Parameters
        ----------
        frame : DataFrame, array or sparse matrix
            Raw columns, in any order. A model of libsvm, synthetic or array data takes a matrix.

        Returns
        -------
        ndarray of shape (rows,)
            The predictions, in the target's own labels.

        Raises
        ------
        InputError
            If a column is missing, or can't be read as the type that it had in training.
        """
        return self._predictions(frame).labels

    def predict_proba(self, frame: Any) -> "np.ndarray":
        """Predict each raw row's probability of each class.

        Parameters
        ----------
        frame : DataFrame, array or sparse matrix
            Raw columns, in any order. A model of libsvm, synthetic or array data takes a matrix.

        Returns
        -------
        ndarray of shape (rows, classes)
            The probabilities, with the classes in sorted order.
        """
        probabilities = self._predictions(frame).probabilities
        if probabilities is None:
            raise InputError(f"{self.path}: this model gives no probabilities")
        return probabilities

    def fallback_reasons(self, frame: Any) -> "np.ndarray":
        """With `by`, say which rows the model of all rows predicts, and why.

        Parameters
        ----------
        frame : DataFrame
            Rows with the columns of `by`.

        Returns
        -------
        ndarray of shape (rows,)
            "small", "failed" or "unseen", or None for a row whose group has a model.
        """
        _, group_models = self._groups
        saved = cast("SavedGroups", self._model)
        return group_models.fallback_reasons(saved.partition(frame))

    def _predictions(self, frame: Any) -> "Predictions":
        """Predict raw rows, and warn of the categories and groups that training never saw."""
        predictions = self._model.predict(frame)
        if predictions.unseen:
            warnings.warn(describe_unseen_levels(predictions.unseen), stacklevel=3)
        if predictions.fallback_reasons is not None:
            unseen_rows = int((predictions.fallback_reasons == "unseen").sum())
            if unseen_rows:
                warnings.warn(describe_fallback_rows({"unseen": unseen_rows}), stacklevel=3)
        return predictions

    @cached_property
    def _groups(self) -> "tuple[Header, GroupModels]":
        """With `by`, what the groups' models have in common, and those models."""
        from throughput.models.saved_groups import open_groups

        with located(self.path):
            _, records = store.read_any_run(self.path)
            return open_groups(self.path, self._manifest, records)

    @cached_property
    def _model(self) -> "SavedModel":
        """What predicts raw rows: the best model or, with `by`, all the groups' models."""
        from throughput.models.saved import SavedModel

        if self._summary.by and self._summary.complete:
            from throughput.models.saved_groups import SavedGroups

            header, models = self._groups
            spec = self._manifest.about.experiment.data or DataSpec()
            with located(self.path):
                return SavedGroups.of(header, models, spec)

        model_file = self._summary.model_file
        with located(self.path):
            if self._summary.by:
                raise InputError("some groups have no model yet; finish the sweep with --resume")
            if not model_file:
                raise InputError(
                    "this sweep has no model: only a finished search of xgboost or scikit-learn "
                    "saves one"
                )
            return SavedModel.open(self.path, self._manifest, model_file)

    @property
    def _statuses(self) -> set[str]:
        """The statuses that any of the sweep's models has, such as "ok" and "failed"."""
        return self._summary.statuses

    @cached_property
    def _shareable(self) -> SweepSummary:
        """The summary without what may be secret, for the files that people send on."""
        return shareable_sweep(self._summary, self._manifest.about.experiment.workload)

    def _document(self) -> list[Block]:
        """Return the report for the terminal, whose last lines are those that stay in view."""
        summary = self._summary
        report = group_report if summary.by else sweep_report
        blocks = [Heading(summary.name), *report(summary, self._manifest.about)]
        if summary.best_params is not None:
            blocks.append(Paragraph(best_sentence(summary), strong=True))
        return blocks

    def _page(self, is_running: bool = False) -> list[Block]:
        """Return the report for a page. People send those on, so it holds no secrets.

        While the sweep `is_running`, this is the report so far, for the live page.
        """
        report = group_report if self._summary.by else sweep_report
        return list(report(self._shareable, self._manifest.about, is_running))

    def _write_reports(self) -> Path:
        """Write the report's files into the sweep's folder, and return the page's path."""
        from throughput.reporting.files import write_files

        if self._summary.by:
            table = ("groups.csv", list(group_rows(self._shareable)))
        else:
            table = ("candidates.csv", list(candidate_rows(self._shareable)))
        return write_files(self.path, "report", self._summary.name, self._page(), table)

    def __repr__(self) -> str:
        return terminal.render(self._document())


def load_measured(path: str | os.PathLike[str]) -> Run:
    """Open a run that timed layouts. A sweep is refused."""
    run = load(path)
    if not isinstance(run, Run):
        raise InputError(f"{path}: this is a sweep, which has no layouts; see its report")
    return run


def load(path: str | os.PathLike[str]) -> Run | Sweep:
    """Open a stored run or sweep, finished or not.

    Parameters
    ----------
    path : str or path
        Its folder.

    Returns
    -------
    Run or Sweep
        Whichever the folder holds.

    Raises
    ------
    InputError
        If the folder is not a run, is damaged, or comes from a newer release.

    Examples
    --------
    >>> import throughput
    >>> run = throughput.load("reports/example-ml-perf")
    >>> type(run).__name__
    'Run'
    """
    folder = Path(path)
    manifest, records = store.read_any_run(folder)
    if isinstance(manifest, ClusterManifest):
        hosts = [load_measured(host)._figures for host in store.host_folders(folder)]
        if not hosts:
            raise InputError(f"{folder}: no host has been measured yet")
        return Run(*summarise_hosts(hosts, records, str(folder)))

    with blaming_damaged_run(folder):
        if isinstance(manifest, SweepManifest):
            return Sweep(manifest, summarise_sweep(manifest, records, str(folder)))
        if isinstance(manifest, ImportedManifest):
            return Run(summarise_imported(manifest, records, str(folder)))
        return Run(summarise(manifest, records, str(folder)))


@contextmanager
def blaming_damaged_run(folder: Path) -> Iterator[None]:
    """Report arithmetic that fails in the block as damage to the run in this folder.

    A file that was edited or corrupted may parse, and still hold values that no run could have
    stored.
    """
    try:
        yield
    except (ArithmeticError, LookupError, ValueError) as error:
        raise InputError(
            f"{folder}: the run is damaged: its values are not possible ({describe(error)})"
        ) from error


def import_table(
    table: Path, out: Path, cores: int | None, cpus: int | None, label: str | None, **reading: Any
) -> Run:
    """Store a table of timings that was measured elsewhere as a run in `out`, and return it.

    `cores` and `cpus` are those of the machine that it timed. `reading` are keys of `[data]` that
    say how to read the file.
    """
    from throughput.experiment.published import read_published
    from throughput.experiment.schema import data_spec

    if cores and cpus and cores > cpus:
        raise InputError(f"--cores {cores} is more than --cpus {cpus}; CPUs include siblings")

    # `shown_cpus` is the number of CPUs that the table itself gives, if any.
    records, shown_cpus, notes = read_published(table, data_spec(reading))
    cpus = cpus or shown_cpus
    # Control characters are spelled out, so that a stored name can't steer a terminal.
    name = printable(table.name)
    if label:
        label = printable(label)

    with store.write_run(out, table.stem, resume=False) as writer:
        writer.append(*records)  # First, so that a run with a manifest is always whole.
        writer.begin(ImportedManifest(FORMAT, now(), label, name, cores, cpus, tuple(notes)))
    return load_measured(out)
