"""One sitting of `grid` or `tune`, from a checked experiment to trials on disk."""

from contextlib import ExitStack
from dataclasses import replace
from pathlib import Path
from time import monotonic
from typing import TYPE_CHECKING

from msgspec.structs import replace as changed

from throughput import store
from throughput.analysis.ledger import Ledger
from throughput.errors import located
from throughput.execution import dashboard
from throughput.execution.executor import Work, scratch_folder, start_host, writing_scratch
from throughput.execution.inspection import Inspection, inspect_workload
from throughput.machine.environment import read_environment
from throughput.measurement.grid_policy import GridPolicy
from throughput.measurement.live import DrawPage, LivePage
from throughput.measurement.race_policy import RacePolicy
from throughput.measurement.resume import require_same
from throughput.measurement.runner import Policy, run_steps
from throughput.measurement.subject import Subject, environment_kept, sample_of
from throughput.records.manifest import FORMAT, Manifest, now
from throughput.records.trial import Request, Trial

if TYPE_CHECKING:
    from throughput.data.dataset import Dataset

# What a budget must leave for writing the report.
_REPORTING_SECONDS = 1.5


class Observer:
    """Hears how a run is going. This one says nothing."""

    def dashboard(self, link: str) -> None:
        pass

    def began(self, folder: Path) -> None:
        """From now on the run can be resumed."""

    def trial(self, title: str, seconds_left: float) -> None:
        pass


def dry_run(subject: Subject, label: str | None) -> tuple[Manifest, list[Trial]]:
    """Check everything that a run would, and return what is known without measuring."""
    with located(subject.source), scratch_folder() as scratch:
        data, inspection = inspect_subject(subject, subject.read_data(), scratch)
    policy = GridPolicy(subject.experiment, subject.machine, Ledger(), 0, inspection.gpu_problem)
    return manifest_of(subject, data, inspection, label), policy.known_skips


def run_grid(
    subject: Subject,
    out: Path | None,
    resume: bool,
    label: str | None,
    address: str | None,
    observer: Observer,
    draw_page: DrawPage,
) -> Path:
    """Measure what the run still lacks, and return its folder."""
    experiment, machine, called = subject.experiment, subject.machine, monotonic()
    if resume and out is None:
        out = store.latest_run(experiment.name)
    with ExitStack() as stack:
        writer = stack.enter_context(store.write_run(out, experiment.name, resume))
        if listener := dashboard.listen(address):
            stack.enter_context(listener)
        start = monotonic()
        with located(subject.source):
            data = subject.read_data()
        reading_seconds = monotonic() - start
        if listener:
            observer.dashboard(dashboard.link(listener))

        scratch = stack.enter_context(scratch_folder())
        stack.enter_context(writing_scratch())
        executor = stack.enter_context(start_host(machine, scratch, listener))
        with located(subject.source):
            data, inspection = inspect_subject(subject, data, scratch)
        manifest = manifest_of(subject, data, inspection, label)
        ledger = Ledger(_earlier_trials(writer, manifest))
        recipe = replace(subject.recipe, data=_share(data, scratch) if data else None)
        del data  # The mapped file is now the only copy.

        sitting = ledger.trials[-1].sitting + 1 if ledger.trials else 0
        policy: Policy = GridPolicy(experiment, machine, ledger, sitting, inspection.gpu_problem)
        if budget := subject.budget_seconds:
            deadline = called + budget - _REPORTING_SECONDS
            policy = RacePolicy(
                experiment, machine, ledger, lambda: deadline - monotonic(), inspection.gpu_problem
            )
        layouts, timeout = tuple(policy.likely_layouts()), experiment.measure.timeout_seconds
        work = Work(recipe, layouts, experiment.variants, timeout, inspection.uses_all_threads)
        importing_seconds = executor.prepare(work) or 0
        if not writer.begun:
            writer.begin(changed(manifest, startup_seconds=reading_seconds + importing_seconds))
        observer.began(writer.folder)
        page = LivePage(scratch, manifest, str(writer.folder), draw_page)

        def announce(request: Request) -> None:
            kind = "" if request.kind == "layout" else f": {request.kind}"
            title = experiment.title(request.cell) + kind
            left = policy.seconds_left()
            observer.trial(title, left)
            if listener:
                page.update(ledger, title, left)

        run_steps(policy.steps(), executor, ledger, sitting, writer.append, announce)
        return writer.folder


def inspect_subject(
    subject: Subject, data: "Dataset | None", scratch: Path
) -> "tuple[Dataset | None, Inspection]":
    """Check the workload, and give the data the form that it needs."""
    timeout = subject.experiment.measure.timeout_seconds
    sample = data and sample_of(data)
    inspection = inspect_workload(subject.recipe, subject.jobs(), sample, scratch, timeout)
    for form in inspection.forms:
        from throughput.data.forms import reshape

        with environment_kept():
            data = data and reshape(data, form, subject.machine.available_bytes)
    return data, inspection


def manifest_of(
    subject: Subject, data: "Dataset | None", inspection: Inspection, label: str | None
) -> Manifest:
    return Manifest(
        format=FORMAT,
        created=now(),
        label=label and label.encode(errors="backslashreplace").decode(),
        machine=subject.machine,
        environment=read_environment(inspection.packages, inspection.thread_pools),
        experiment=subject.experiment,
        data=data.summary if data else None,
        workload_fingerprint=inspection.fingerprint,
        budget_seconds=subject.budget_seconds,
    )


def _earlier_trials(writer: store.RunWriter, manifest: Manifest) -> list[Trial]:
    if not writer.begun:
        return []
    stored, trials = store.read_run(writer.folder)
    with located(writer.folder):
        require_same(stored, manifest)
    writer.drop_torn_line()
    return trials


def _share(data: "Dataset", scratch: Path) -> Path:
    data.save(path := scratch / "data")
    return path
