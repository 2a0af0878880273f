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

from msgspec.structs import replace as changed

from throughput import store
from throughput.analysis.sweep import SweepSummary, summarise_sweep
from throughput.api.measure import guest_of
from throughput.api.sweep_plan import SweepPlan, known_preload, plan_sweep
from throughput.api.workers import tuned_layout
from throughput.errors import InputError, located
from throughput.execution import dashboard
from throughput.execution.pool import head_start
from throughput.measurement.observer import Observer
from throughput.measurement.resume import require_same_work
from throughput.measurement.subject import Subject
from throughput.records.layout import Layout
from throughput.records.manifest import FORMAT, Manifest
from throughput.records.sweep import Fitted, Sitting, SweepManifest
from throughput.reporting.live_page import progress_page
from throughput.search.backlog import Backlog
from throughput.search.sitting import Search, first_guess

_REPORT_EVERY_SECONDS = 1.0


def run_sweep(
    subject: Subject,
    layout: Layout | None,
    out: Path | None,
    resume: bool,
    address: str | None,
    observer: Observer,
    scheduler: Any = None,
) -> SweepSummary:
    started, name, remarks = monotonic(), subject.experiment.name, dict[str, None]()

    def warn(text: str) -> None:
        if text not in remarks:
            remarks[text] = None
            observer.warn(text)

    with ExitStack() as stack:
        writer = stack.enter_context(store.write_run(out, f"{name}-sweep", resume))
        listener = visit = begun = None
        if scheduler is None:
            listener = stack.enter_context(dashboard.listening(address))
            if preload := known_preload(subject.experiment.workload):
                # The workers import their libraries while this process imports its own.
                start = head_start(subject.machine, layout or Layout(), preload, listener)
                begun = stack.enter_context(start)
        else:
            from throughput.search.visit import Visit

            visit = Visit(stack.enter_context(guest_of(scheduler, address, observer)), layout, warn)
        with located(subject.source), _stdout_kept_clean():
            plan = plan_sweep(subject, layout, trains_here=not visit)
        records = _earlier_records(writer, plan.about)
        if listener:
            observer.dashboard(dashboard.link(listener))
        if not writer.begun:
            writer.begin(SweepManifest(FORMAT, plan.about))
        observer.began(writer.folder)

        trained = (each for each in records if isinstance(each, Fitted) and not each.error)
        backlog = plan.backlog({(each.candidate, each.fold) for each in trained})
        backlog.started = started
        progress = _Progress(name, backlog, observer)

        def keep(fitted: list[Fitted]) -> None:
            writer.append(*fitted)
            progress.report()

        def tune(budget_seconds: float) -> Layout | None:
            return tuned_layout(_typical(subject), budget_seconds, _Quiet(observer))

        if visit:
            progress.opened(ended_at := visit.layout_for(backlog), None)
            visit.run(plan.trainer, backlog, keep)
        else:
            ended_at = Search(
                *(subject.machine, plan.trainer, plan.preload, backlog, keep),
                tune=None if layout else tune,
                dashboard=listener,
                opened=lambda at, scratch: progress.opened(at, scratch if listener else None),
            ).run(layout or first_guess(subject.machine, backlog.count, plan.data_bytes), begun)
        seconds, forecast = monotonic() - started, backlog.first_forecast_seconds
        sitting = Sitting(
            ended_at.id, seconds, forecast, None, tuple(remarks), visit.hosts if visit else 1
        )
        return _finish(writer, plan, sitting, trained_any=bool(backlog.count))


def _finish(
    writer: store.RunWriter, plan: SweepPlan, sitting: Sitting, trained_any: bool
) -> SweepSummary:
    """Refit the best, unless an earlier command has and nothing has changed."""
    manifest, records = SweepManifest(FORMAT, plan.about), store.read_any_run(writer.folder)[1]
    if trained_any or not isinstance(records[-1], Sitting):
        best = summarise_sweep(manifest, records, "").best_params
        with _stdout_kept_clean():
            file = None if best is None else plan.refit(best, writer.folder)
        records.append(changed(sitting, model_file=file))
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
    if not writer.begun:
        return []
    stored, records = store.read_any_run(writer.folder)
    with located(writer.folder):
        if not isinstance(stored, SweepManifest):
            raise InputError("this run was not made by `sweep`; choose another --out")
        require_same_work(stored.about, about)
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
    place: tuple[Layout, Path | None] | None = None
    due: float = 0

    def opened(self, layout: Layout, scratch: Path | None) -> None:
        """The dashboard's page goes in `scratch`, if there is one."""
        self.place = layout, scratch

    def report(self) -> None:
        backlog, spent = self.backlog, monotonic() - self.backlog.started
        if not self.place or not backlog.seconds_left or spent < self.due:
            return
        self.due = spent + max(_REPORT_EVERY_SECONDS, min(30, spent / 50))
        layout, scratch = self.place
        doing = f"{backlog.done_count:,} of {backlog.count:,} trained at {layout}"
        self.observer.trial(doing, backlog.seconds_left)
        if scratch:
            dashboard.publish(scratch, progress_page(self.name, doing, spent, backlog.seconds_left))
