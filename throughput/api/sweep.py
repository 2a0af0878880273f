"""`throughput.sweep`: check, train what the run still lacks, refit the best."""

import ctypes
import os
import sys
import warnings
from collections.abc import Iterator, Mapping
from contextlib import ExitStack, contextmanager, redirect_stdout
from dataclasses import dataclass
from pathlib import Path
from time import monotonic
from typing import Any

from msgspec.structs import replace as changed

from throughput import store
from throughput.analysis.sweep import summarise_sweep
from throughput.api.stored_sweep import Sweep
from throughput.api.sweep_plan import SweepPlan, known_preload, plan_sweep
from throughput.api.workers import usable_layout
from throughput.errors import InputError, located
from throughput.experiment.resume import require_same_models
from throughput.experiment.setup import ExperimentSetup, setup_of
from throughput.local import dashboard
from throughput.local.supervisor import PoolPlan, start_supervisor
from throughput.machine.environment import environment_kept
from throughput.observer import Logging, Observer
from throughput.records.layout import Layout
from throughput.records.run import FORMAT, Fitted, Invocation, SweepManifest
from throughput.remote.connect import connected
from throughput.reporting.live_page import progress_page
from throughput.search.backlog import Backlog
from throughput.search.relay import LAYOUT_WARNING
from throughput.search.results import ResultStore
from throughput.search.sitting import Search, first_guess
from throughput.search.work import FitResult

_REPORT_EVERY_SECONDS = 1.0


def sweep(
    experiment: Any,
    X: Any = None,
    y: Any = None,
    *,
    sweep: Mapping[str, Any] | None = None,
    layout: Layout | str | None = None,
    out: str | os.PathLike[str] | None = None,
    resume: bool = False,
    dashboard: str | None = None,
    scheduler: Any = None,
) -> Sweep:
    """Train the real models of an experiment's `[sweep]` section, and store them.

    Args:
        experiment, X, y, out, resume, dashboard, scheduler: As for `throughput.grid`.
        sweep: Keys of `[sweep]`, over the experiment's.
        layout: The layout to train at, such as a run's `best`. By default it picks one.

    Raises:
        InputError: The experiment, the data or the folder is not usable.
    """
    setup = setup_of(experiment, X, y, blocks={}, sweep=sweep)
    machine = setup.machine if scheduler is None else None
    chosen = None if layout is None else usable_layout(layout, machine)
    folder = None if out is None else Path(out)
    with environment_kept():
        result = run_sweep(setup, chosen, folder, resume, dashboard, Logging(), scheduler)
    result._write_table()
    return result


def run_sweep(
    setup: ExperimentSetup,
    layout: Layout | None,
    out: Path | None,
    resume: bool,
    address: str | None,
    observer: Observer,
    scheduler: Any = None,
) -> Sweep:
    started, name, remarks = monotonic(), setup.experiment.name, dict[str, None]()

    def warn(text: str) -> None:
        if text not in remarks:
            remarks[text] = None
            observer.warn(text)

    with ExitStack() as stack:
        writer = stack.enter_context(store.write_run(out, f"{name}-sweep", resume))
        listener = visit = begun = None
        if scheduler is None:
            listener = stack.enter_context(dashboard.listening(address))
            if preload := known_preload(setup.experiment.workload):
                # The workers import their libraries while this process imports its own.
                start = start_supervisor(
                    setup.machine, listener, PoolPlan(preload, layout or Layout())
                )
                begun = stack.enter_context(start)
        else:
            from throughput.search.visit import Visit

            visit = Visit(
                stack.enter_context(connected(scheduler, address, observer)), layout, warn
            )
        with located(setup.source), _stdout_kept_clean():
            plan = plan_sweep(setup, layout, trains_here=not visit)
        manifest, records = _manifest_and_records(writer, SweepManifest(FORMAT, plan.about))
        if listener:
            observer.dashboard(listener.link)
        if not writer.begun:
            writer.begin(manifest)
        observer.began(writer.folder)

        trained = (each for each in records if isinstance(each, Fitted) and not each.error)
        backlog = plan.backlog({(each.candidate, each.fold) for each in trained})
        backlog.started = started
        progress, results = _Progress(name, backlog, observer), ResultStore(writer, plan.candidates)

        def keep(finished: list[FitResult]) -> None:
            results.keep(finished)
            progress.report()

        if visit:
            progress.opened(ended_at := visit.layout_for(backlog), None)
            visit.run(plan.trainer, backlog, keep)
        else:
            search = Search(
                *(setup.machine, plan.trainer, plan.preload, backlog, keep),
                dashboard=listener,
                opened=lambda at, scratch: progress.opened(at, scratch if listener else None),
            )
            guess = first_guess(setup.machine, backlog.count, plan.data_bytes)
            ended_at = search.run(layout or guess, begun, None if layout else plan.data_bytes)
            if not layout and ended_at.workers < guess.workers:
                warn(f"The memory had room for only {ended_at.workers} of {guess.workers} workers.")
        seconds, forecast = monotonic() - started, backlog.first_forecast_seconds
        warned, hosts = (*remarks, *results.warnings()), visit.hosts if visit else 1
        sitting = Invocation(ended_at.id, seconds, forecast, None, warned, hosts)
        return _finish(writer, manifest, plan, sitting, trained_any=bool(backlog.count))


def _finish(
    writer: store.RunWriter,
    manifest: SweepManifest,
    plan: SweepPlan,
    sitting: Invocation,
    trained_any: bool,
) -> Sweep:
    """Refit the best, unless an earlier command has and nothing has changed."""
    records = store.read_any_run(writer.folder)[1]
    if trained_any or not isinstance(records[-1], Invocation):
        best = summarise_sweep(manifest, records, "").best_params
        with _stdout_kept_clean():
            file = None if best is None else plan.refit(best, writer.folder)
        records.append(changed(sitting, model_file=file))
        writer.append(records[-1])
    return Sweep(manifest, summarise_sweep(manifest, records, str(writer.folder)))


@contextmanager
def _stdout_kept_clean() -> Iterator[None]:
    """Send what a library prints in this process, from Python or from C, to stderr."""
    sys.stdout.flush()
    saved = os.dup(1)
    os.dup2(2, 1)
    try:
        with redirect_stdout(sys.stderr), warnings.catch_warnings():
            warnings.filterwarnings("ignore", LAYOUT_WARNING)
            yield
    finally:
        ctypes.CDLL(None).fflush(None)
        os.dup2(saved, 1)
        os.close(saved)


def _manifest_and_records(
    writer: store.RunWriter, new: SweepManifest
) -> tuple[SweepManifest, list[Any]]:
    """A sweep may go on at another layout or on another machine, but only with the same models."""
    if not writer.begun:
        return new, []
    stored, records = store.read_any_run(writer.folder)
    with located(writer.folder):
        if not isinstance(stored, SweepManifest):
            raise InputError("this run was not made by `sweep`; choose another --out")
        require_same_models(stored, new)
    writer.drop_torn_line()
    return stored, records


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
        self.observer.progress(doing, backlog.seconds_left)
        if scratch:
            dashboard.publish(scratch, progress_page(self.name, doing, spent, backlog.seconds_left))
