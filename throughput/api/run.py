"""A stored run, as Python sees it."""

import os
from collections.abc import Sequence
from pathlib import Path
from typing import TYPE_CHECKING

from throughput import store
from throughput.analysis.summary import summarise
from throughput.errors import InputError
from throughput.records.layout import Layout
from throughput.records.manifest import Manifest
from throughput.records.trial import Trial
from throughput.reporting import terminal
from throughput.reporting.document import Block
from throughput.reporting.flat import flat_rows
from throughput.reporting.run_report import dry_run_report, run_report

if TYPE_CHECKING:
    from pandas import DataFrame


class Run:
    """Everything that one command measured. Printing it shows the report.

    `throughput.grid` and `throughput.load` return one. `path` is None for a dry run.
    """

    def __init__(self, manifest: Manifest, trials: Sequence[Trial], path: Path | None) -> None:
        self.path = path
        self._manifest = manifest
        self._summary = summarise(manifest, trials, str(path) if path else None)

    @property
    def table(self) -> "DataFrame":
        """A row for each layout, with the figures of the JSON."""
        from pandas import DataFrame

        return DataFrame(flat_rows(self._summary))

    @property
    def best(self) -> Layout:
        """The best layout. A run with several variants has no single one."""
        summary = self._summary
        if len(self._manifest.experiment.variants) > 1:
            choices = "; ".join(
                f"{best.id} for {str(best.variant) or 'the default'}" for best in summary.best
            )
            raise InputError(f"this run has several variants, each with its own best: {choices}")
        if not summary.best:
            raise InputError(
                "no layout was measured in this run; see `status` and `reason` in its table"
            )
        return Layout.parse(summary.best[0].id)

    def _document(self) -> list[Block]:
        report = run_report if self.path else dry_run_report
        return list(report(self._summary, self._manifest.experiment))

    def __repr__(self) -> str:
        return terminal.render(self._document())


def load(path: str | os.PathLike[str]) -> Run:
    """Open a stored run, finished or not."""
    return Run(*store.read_run(Path(path)), Path(path))
