"""A stored run, as Python sees it."""

import os
from collections.abc import Iterator
from contextlib import contextmanager
from functools import cached_property
from pathlib import Path
from typing import TYPE_CHECKING

from msgspec.structs import replace

from throughput import store
from throughput.analysis.curves import scaling_of
from throughput.analysis.hosts import summarise_hosts
from throughput.analysis.imported import summarise_imported
from throughput.analysis.results import Summary
from throughput.analysis.summary import summarise
from throughput.analysis.sweep import summarise_sweep
from throughput.api.stored_sweep import Sweep
from throughput.errors import InputError, describe
from throughput.records.layout import Layout
from throughput.records.run import ClusterManifest, ImportedManifest, SweepManifest
from throughput.reporting import terminal
from throughput.reporting.document import Block
from throughput.reporting.flat import flat_rows
from throughput.reporting.redaction import shareable
from throughput.reporting.run_report import dry_run_report, full_report, run_report, title_of
from throughput.units import listing

if TYPE_CHECKING:
    from pandas import DataFrame


class Run:
    """Everything that one command measured. Printing it shows the report.

    `throughput.grid` and `throughput.load` return one. `path` is None for a dry run.
    """

    def __init__(self, figures: Summary, *kinds: Summary) -> None:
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
            choices = "; ".join(f"{each.id} for {str(each.variant) or 'default'}" for each in best)
            raise InputError(f"this run has several variants, each with its own best: {choices}")
        if not best:
            raise InputError("no layout was measured; see `status` and `reason` in the run's table")
        return Layout.parse(best[0].id)

    @cached_property
    def _summary(self) -> Summary:
        """The figures with the fitted curves, whose slow imports a plan can do without."""
        return replace(self._figures, scaling=tuple(scaling_of(self._figures)))

    def _document(self) -> list[Block]:
        return list((run_report if self.path else dry_run_report)(self._summary))

    def _write_reports(self) -> Path:
        from throughput.reporting.files import write_files

        assert self.path
        for kind in self._kinds if len(self._kinds) > 1 else ():
            Run(kind)._write_reports()
        summary = shareable(self._summary)
        table = ("layouts.csv", flat_rows(summary))
        return write_files(self.path, "report", title_of(summary), full_report(summary), table)

    def __repr__(self) -> str:
        return terminal.render(self._document())


def load_measured(path: str | os.PathLike[str]) -> Run:
    """Open a run that timed layouts."""
    if not isinstance(run := load(path), Run):
        raise InputError(f"{path}: this is a sweep, which has no layouts; see its candidates.csv")
    return run


def load(path: str | os.PathLike[str]) -> Run | Sweep:
    """Open a stored run or sweep, finished or not."""
    folder = Path(path)
    manifest, records = store.read_any_run(folder)
    if isinstance(manifest, ClusterManifest):
        if not (hosts := [load_measured(each)._figures for each in store.host_folders(folder)]):
            raise InputError(f"{folder}: no host has been measured yet")
        return Run(*summarise_hosts(hosts, records, str(folder)))
    with possible_values(folder):
        if isinstance(manifest, SweepManifest):
            return Sweep(manifest, summarise_sweep(manifest, records, str(folder)))
        if isinstance(manifest, ImportedManifest):
            return Run(summarise_imported(manifest, records, str(folder)))
        return Run(summarise(manifest, records, str(folder)))


@contextmanager
def possible_values(folder: Path) -> Iterator[None]:
    """Blame the run for arithmetic that fails on its records."""
    try:
        yield
    except (ArithmeticError, LookupError, ValueError) as error:
        raise InputError(
            f"{folder}: the run is damaged: its values are not possible ({describe(error)})"
        ) from error
