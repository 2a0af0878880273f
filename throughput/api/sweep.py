"""What `throughput sweep` does: check, train what the run still lacks, refit the best."""

import ctypes
import os
import sys
import warnings
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager, redirect_stdout
from dataclasses import dataclass, replace
from pathlib import Path
from time import monotonic
from typing import Any

import msgspec
from msgspec.structs import replace as changed

from throughput import store
from throughput.analysis.sweep import SweepSummary, summarise_sweep
from throughput.api.sweep_plan import plan_sweep
from throughput.api.workers import tuned_layout
from throughput.errors import InputError, located
from throughput.execution import dashboard
from throughput.measurement.grid_run import Observer
from throughput.measurement.resume import require_equal
from throughput.measurement.subject import Subject
from throughput.records.layout import Layout
from throughput.records.manifest import FORMAT, Manifest
from throughput.records.sweep import Fitted, Sitting, SweepManifest
from throughput.reporting.live_page import progress_page
from throughput.search.dispatch import Backlog
from throughput.search.sitting import Search, first_guess

_REPORT_EVERY_SECONDS = 1.0


def run_sweep(
    subject: Subject,
    layout: Layout | None,
    out: Path | None,
    resume: bool,
    address: str | None,
    observer: Observer,
) -> SweepSummary:
    started, experiment = monotonic(), subject.experiment
    name = f"{experiment.name}-sweep"
    with ExitStack() as stack:
        writer = stack.enter_context(
            store.write_run(out or (store.latest_run(name) if resume else None), name, resume)
        )
        if listener := dashboard.listen(address):
            stack.enter_context(listener)
        with located(subject.source), _stdout_kept_clean():
            plan = plan_sweep(subject, layout)
        manifest = SweepManifest(FORMAT, plan.about)
        records = _earlier_records(writer, plan.about)
        if listener:
            observer.dashboard(dashboard.link(listener))
        if not writer.begun:
            writer.begin(manifest)
        observer.began(writer.folder)

        trained = (each for each in records if isinstance(each, Fitted) and not each.error)
        backlog = plan.backlog({(each.candidate, each.fold) for each in trained})
        backlog.started = started
        progress = _Progress(experiment.name, backlog, observer, bool(listener))

        def keep(fitted: list[Fitted]) -> None:
            writer.append(*fitted)
            progress.report()

        def tune(budget_seconds: float) -> Layout | None:
            return tuned_layout(_typical(subject), budget_seconds, _Quiet(observer))

        search = Search(
            *(subject.machine, plan.trainer, plan.preload, backlog, keep),
            tune=None if layout else tune,
            dashboard=listener,
            opened=progress.opened,
        )
        ended_at = search.run(
            layout or first_guess(subject.machine, backlog.count, plan.data_bytes)
        )
        _, records = store.read_any_run(writer.folder)
        if backlog.count or not isinstance(records[-1], Sitting):
            seconds = monotonic() - started
            best = summarise_sweep(manifest, records, "").best_params
            with _stdout_kept_clean():
                file = None if best is None else plan.refit(best, writer.folder)
            records.append(Sitting(ended_at.id, seconds, backlog.first_forecast_seconds, file))
            writer.append(records[-1])
        return summarise_sweep(manifest, records, str(writer.folder))


@contextmanager
def _stdout_kept_clean() -> Iterator[None]:
    """Send what a library prints in this process, from Python or from C, to stderr."""
    sys.stdout.flush()
    saved = os.dup(1)
    os.dup2(2, 1)
    try:
        with redirect_stdout(sys.stderr), warnings.catch_warnings():
            warnings.filterwarnings("ignore", "'n_jobs' has no effect")  # The layout set it.
            yield
    finally:
        ctypes.CDLL(None).fflush(None)
        os.dup2(saved, 1)
        os.close(saved)


def _typical(subject: Subject) -> Subject:
    """Stand the middle candidate in for them all."""
    experiment = subject.experiment
    assert experiment.sweep
    middle = {name: values[len(values) // 2] for name, values in experiment.sweep.params.items()}
    workload = changed(experiment.workload, params=experiment.workload.params | middle)
    return replace(subject, experiment=changed(experiment, workload=workload))


def _earlier_records(writer: store.RunWriter, about: Manifest) -> list[Any]:
    """A sweep may go on at another layout or on another machine, but only with the same work."""

    def work(manifest: Manifest) -> dict[str, dict[str, Any]]:
        experiment = manifest.experiment
        sections = {
            "[workload]": experiment.workload,
            "[sweep]": msgspec.json.encode(experiment.sweep),
        }
        return {
            "experiment": sections | {"the workload's code": manifest.workload_fingerprint},
            "data": {"its fingerprint": manifest.data and manifest.data.fingerprint},
        }

    if not writer.begun:
        return []
    stored, records = store.read_any_run(writer.folder)
    with located(writer.folder):
        if not isinstance(stored, SweepManifest):
            raise InputError("this run was not made by `sweep`; choose another --out")
        require_equal(work(stored.about), work(about))
    writer.drop_torn_line()
    return records


class _Quiet(Observer):
    """Passes on the progress of a tuning, whose own folder is not worth resuming."""

    def __init__(self, observer: Observer) -> None:
        self._observer = observer

    def trial(self, title: str, seconds_left: float) -> None:
        self._observer.trial(f"choosing a layout: {title}", seconds_left)


@dataclass
class _Progress:
    name: str
    backlog: Backlog
    observer: Observer
    has_page: bool
    place: tuple[Layout, Path] | None = None
    due: float = 0

    def opened(self, layout: Layout, scratch: Path) -> None:
        self.place = layout, scratch

    def report(self) -> None:
        backlog, spent = self.backlog, monotonic() - self.backlog.started
        if not self.place or not backlog.seconds_left or spent < self.due:
            return
        self.due = spent + max(_REPORT_EVERY_SECONDS, min(30, spent / 50))
        layout, scratch = self.place
        doing = f"{backlog.done_count:,} of {backlog.count:,} trained at {layout}"
        self.observer.trial(doing, backlog.seconds_left)
        if self.has_page:
            dashboard.publish(scratch, progress_page(self.name, doing, spent, backlog.seconds_left))
