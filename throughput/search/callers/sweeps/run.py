"""A sweep: check the experiment, train what its run still lacks, and refit the best candidate.

A run is the folder of a sweep's results: a manifest, which says what is swept, and a log of
records. Each command that works on it ends with an `Invocation` record. A layout is how a machine
is divided among workers. A resume may widen the sweep, which is to add candidates to it.
"""

import os
import sys
import warnings
from collections.abc import Iterator
from contextlib import ExitStack, closing, contextmanager, redirect_stdout
from pathlib import Path
from time import monotonic

from msgspec.structs import replace

from throughput import store
from throughput.analysis.sweep import SweepSummary, summarise_sweep
from throughput.errors import located
from throughput.experiment.resume import (
    as_stored,
    require_same_models,
    require_wider,
    with_values_of,
)
from throughput.experiment.setup import ExperimentSetup, RunOptions
from throughput.local.dashboard import Dashboard
from throughput.local.preload import Preload
from throughput.local.supervisor import PoolPlan, Supervisor
from throughput.observer import Observer
from throughput.records.experiment import EstimatorSpec, FunctionSpec, SweepSection
from throughput.records.layout import Layout
from throughput.records.run import (
    FORMAT,
    Changed,
    Invocation,
    SweepManifest,
    SweepRecord,
)
from throughput.remote.client import connected
from throughput.search.callers.sweeps import damage
from throughput.search.callers.sweeps.plan import SweepPlan, plan_sweep
from throughput.search.callers.sweeps.progress import SweepProgress
from throughput.search.callers.sweeps.results import CandidateStore, ResultStore
from throughput.search.engine import driver
from throughput.search.engine.backends.cluster_start import checked_workers
from throughput.search.engine.choice import Needs
from throughput.search.engine.driver import Where, Work
from throughput.search.engine.sources.in_stages import InStages
from throughput.state.caught_warnings import LAYOUT_WARNING
from throughput.system import PROCESSES


def run_sweep(
    setup: ExperimentSetup,
    layout: Layout | None,
    options: RunOptions,
    listener: Dashboard | None,
    accept_code_change: bool = False,
) -> tuple[SweepManifest, SweepSummary]:
    """Run a sweep, or resume one, and return its manifest and summary.

    With no `layout`, the driver chooses one. `listener` is the local dashboard, if there is one.
    With `accept_code_change`, a run may be resumed even though the user's code has changed.
    """
    out, resume, dashboard, scheduler, observer = options
    machine = setup.machine
    name = setup.experiment.name
    section = setup.experiment.sweep or SweepSection()
    progress = SweepProgress(observer)
    with ExitStack() as stack:
        writer = stack.enter_context(store.write_run(out, f"{name}-sweep", resume))
        supervisor = None
        cluster = None
        if scheduler is not None:
            cluster = stack.enter_context(connected(scheduler, dashboard, observer))
            checked_workers(cluster, layout, progress.warn)  # Before the data is read.
        else:
            preload = _early_preload(setup, section, has_dashboard=bool(listener))
            if preload:
                # The supervisor process starts Dask's workers while this one makes the plan.
                pool = PoolPlan(preload, layout or Layout())
                supervisor = stack.enter_context(closing(Supervisor(machine, listener, pool)))

        trains_here = not cluster
        plan, manifest, records = _plan_or_resume(
            writer, setup, layout, trains_here, accept_code_change
        )
        if listener:
            observer.dashboard(listener.link)
        if not writer.begun:
            writer.begin(manifest)
        observer.began(writer.folder)

        lost = list(damage.lost_models(writer.folder, records))
        if lost:
            writer.append(*lost)
            records += lost
            progress.warn(
                f"Saved models that were missing or damaged are trained again: {len(lost):,}."
            )

        models_at_once = layout.models_at_once if layout else machine.whole_cpus
        source = plan.source(records, models_at_once)
        results = _result_store(writer, manifest, records, plan)
        tasks = source.remaining().tasks
        progress.follow(results, source.board if isinstance(source, InStages) else None)

        # Dask's fork servers end whatever a function or a command starts, and stop a late model.
        is_estimator = isinstance(setup.experiment.workload, EstimatorSpec)
        needs_dask = bool(listener or not is_estimator or plan.trainer.timeout_seconds)
        needs = Needs(
            devices=plan.devices, shares_work=is_estimator, is_sweep=True, needs_dask=needs_dask
        )
        work = Work(plan.trainer, source, results.add, progress, needs=needs, warn=progress.warn)
        where = Where(machine, layout, scheduler, None, cluster, listener, supervisor)
        outcome = driver.train(work, where)

        used = outcome.layout.workers
        if used < outcome.planned.workers:
            progress.warn(
                f"The memory had room for only {used} of {outcome.planned.workers} workers."
            )
        invocation = Invocation(
            layout=outcome.layout.id,
            seconds=monotonic() - progress.started,
            forecast_seconds=progress.first_forecast_seconds,
            warnings=(*progress.warnings, *results.warnings()),
            hosts=outcome.hosts,
            has_pruned=section.prune and not section.key_columns,
            worker_seconds=None if records or cluster else progress.worker_seconds,
            peak_memory=progress.peak_memory,
        )
        summary = _finish(writer, manifest, plan, invocation, observer, trained_any=bool(tasks))
        return manifest, summary


def _result_store(
    writer: store.RunWriter, manifest: SweepManifest, records: list[SweepRecord], plan: SweepPlan
) -> ResultStore:
    """Return the store for a plan's results: of its groups, or else of its candidates."""
    if plan.groups:
        from throughput.search.callers.groups.results import GroupStore

        return GroupStore(writer, manifest, records, plan.groups)
    return CandidateStore(writer, manifest, records, plan.candidates)


def _early_preload(
    setup: ExperimentSetup, section: SweepSection, has_dashboard: bool
) -> Preload | None:
    """Return what Dask's workers can import while this process imports its own libraries.

    None means that no workers are started ahead of the plan.
    """
    callers = "throughput.search.callers"
    if section.key_columns and isinstance(setup.experiment.workload, FunctionSpec):
        return Preload(setup.loader, (f"{callers}.groups.functions", f"{callers}.groups.source"))
    library = setup.loader.library_module
    if not library or not has_dashboard:
        return None
    trainer = "groups.searches" if section.key_columns else "sweeps.table"
    return Preload(modules=(f"{callers}.{trainer}", library))


def _finish(
    writer: store.RunWriter,
    manifest: SweepManifest,
    plan: SweepPlan,
    invocation: Invocation,
    observer: Observer,
    trained_any: bool,
) -> SweepSummary:
    """Refit the best candidate, record this invocation, and return the run's summary.

    If nothing was trained and the last refit's files are still whole, nothing is written.
    """
    _, records = store.read_any_run(writer.folder)
    last = records[-1]
    is_saved = isinstance(last, Invocation) and damage.has_best_model(writer.folder, manifest, last)
    if trained_any or not is_saved:
        best = summarise_sweep(manifest, records, "").candidates[0] if plan.refit else None
        # The groups' estimators are saved already. A function's groups have no encoder, and no
        # model to predict with.
        if plan.groups and plan.groups.header.encoder:
            invocation = replace(invocation, model_file=store.MODELS)
        elif plan.refit and best and best.score is not None:
            observer.progress("Training the best candidate on all rows", None, 1)
            with _stdout_kept_clean():
                model_file, checksums = plan.refit(best, writer.folder)
            invocation = replace(invocation, model_file=model_file, checksums=checksums)
        writer.append(invocation)
        records.append(invocation)
    return summarise_sweep(manifest, records, str(writer.folder))


@contextmanager
def _stdout_kept_clean() -> Iterator[None]:
    """Send what a library prints in this process, from Python or from C, to stderr.

    stdout is for the command's own result, which a program may be reading.
    """
    sys.stdout.flush()
    real_stdout = os.dup(1)
    os.dup2(2, 1)
    try:
        with redirect_stdout(sys.stderr), warnings.catch_warnings():
            # scikit-learn warns of an `n_jobs` that the layout has set, and the user has not.
            warnings.filterwarnings("ignore", LAYOUT_WARNING)
            yield
    finally:
        PROCESSES.flush_c_output()
        os.dup2(real_stdout, 1)
        os.close(real_stdout)


def _plan_or_resume(
    writer: store.RunWriter,
    setup: ExperimentSetup,
    layout: Layout | None,
    trains_here: bool,
    accept_code_change: bool,
) -> tuple[SweepPlan, SweepManifest, list[SweepRecord]]:
    """Plan a sweep, and return the plan, the run's manifest and the records that it has so far.

    A stored run may go on at another layout or on another machine, and with more candidates. It is
    checked against the experiment, and any change is appended to its records.
    """
    stored = writer.resume(SweepManifest)
    section = setup.experiment.sweep
    if stored and section:
        setup = _widened_setup(setup, section, stored[0], writer.folder)
    with located(setup.source), _stdout_kept_clean():
        plan = plan_sweep(setup, layout, trains_here)
    new_manifest = SweepManifest(FORMAT, plan.manifest, plan.own_metric)
    if not stored or not section:
        return plan, new_manifest, []

    manifest, records = stored
    with located(writer.folder):
        require_same_models(manifest, new_manifest, accept_code_change)
    fingerprint = plan.manifest.workload_fingerprint
    is_other_code = fingerprint != manifest.about.workload_fingerprint
    change = Changed(as_stored(section), fingerprint, is_other_code=is_other_code)
    if is_other_code or change.sweep != manifest.about.experiment.sweep:
        writer.append(change)

    manifest = store.manifest_after(manifest, change)
    # The stored parameter values have been through JSON, so the user's own are put back.
    about = replace(manifest.about, experiment=with_values_of(section, manifest.about.experiment))
    return plan, replace(manifest, about=about), records


def _widened_setup(
    setup: ExperimentSetup, section: SweepSection, stored: SweepManifest, folder: Path
) -> ExperimentSetup:
    """Return the setup with its `section` as a widening of the sweep that a run has stored.

    The stored sections number the candidates, even if only the order of the keys differs.
    """
    stored_section = stored.about.experiment.sweep
    if not stored_section:
        return setup
    with located(folder):
        require_wider(stored_section, section)

    # A changed section is put after the stored ones, which become `narrower_sweeps`. Their values
    # have been through JSON, so `with_values_of` puts the user's own back.
    changed = store.manifest_after(stored, Changed(as_stored(section), None))
    widened = with_values_of(section, changed.about.experiment)
    experiment = replace(
        setup.experiment, sweep=widened.sweep, narrower_sweeps=widened.narrower_sweeps
    )
    return replace(setup, experiment=experiment)
