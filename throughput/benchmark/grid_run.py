"""One invocation of `grid` or `tune`, from a checked experiment to trials on disk."""

from collections.abc import Callable
from contextlib import ExitStack
from dataclasses import replace
from pathlib import Path
from time import monotonic
from typing import TYPE_CHECKING

from msgspec.structs import replace as changed

from throughput import store
from throughput.analysis.trial_log import TrialLog
from throughput.benchmark.grid_policy import GridPolicy
from throughput.benchmark.live import DrawPage, LivePage
from throughput.benchmark.trial_loop import Policy, run_steps
from throughput.benchmark.tune_policy import TunePolicy
from throughput.errors import located
from throughput.experiment.resume import require_same
from throughput.experiment.setup import ExperimentSetup, sample_of
from throughput.local import dashboard
from throughput.local.executor import Work, scratch_folder, start_host, writing_scratch
from throughput.local.inspection import Inspection, inspect_workload
from throughput.machine.environment import environment_kept, read_environment
from throughput.observer import Observer
from throughput.records.experiment import SklearnSpec
from throughput.records.run import FORMAT, DataSummary, Manifest, now
from throughput.records.trial import Executor, Request, Trial
from throughput.workloads.code_bundle import code_fingerprint
from throughput.workloads.loader import WorkloadLoader

if TYPE_CHECKING:
    from throughput.data.dataset import Dataset

# What a budget must leave for writing the report.
_REPORTING_SECONDS = 1.5


def dry_run(setup: ExperimentSetup, label: str | None) -> tuple[Manifest, list[Trial]]:
    """Check everything that a run would, and return what is known without measuring."""
    with located(setup.source), scratch_folder() as scratch:
        data, inspection = inspect_subject(setup, setup.read_data(), scratch)
    policy = GridPolicy(setup.experiment, setup.machine, TrialLog(), 0, inspection.gpu_problem)
    return manifest_of(setup, data.summary if data else None, inspection, label), policy.known_skips


def run_grid(
    setup: ExperimentSetup,
    out: Path | None,
    resume: bool,
    label: str | None,
    address: str | None,
    observer: Observer,
    draw_page: DrawPage,
) -> Path:
    """Measure what the run still lacks, and return its folder."""
    called = monotonic()
    with ExitStack() as stack:
        writer = stack.enter_context(store.write_run(out, setup.experiment.name, resume))
        listener = stack.enter_context(dashboard.listening(address))
        with located(setup.source):
            start, data = monotonic(), setup.read_data()
        reading_seconds = monotonic() - start
        if listener:
            observer.dashboard(listener.link)

        scratch = stack.enter_context(scratch_folder())
        stack.enter_context(writing_scratch())
        executor = stack.enter_context(start_host(setup.machine, scratch, listener))
        with located(setup.source):
            data, inspection = inspect_subject(setup, data, scratch)
        manifest = manifest_of(setup, data.summary if data else None, inspection, label)
        measuring = Measuring(manifest, inspection, writer, called)
        loader = replace(setup.loader, data=share(data, scratch))
        del data  # The mapped file is now the only copy.
        measuring.begin(reading_seconds, executor.prepare(measuring.work(loader)))
        observer.began(writer.folder)
        page = LivePage(scratch, manifest, str(writer.folder), draw_page)

        def announce(title: str, seconds_left: float) -> None:
            observer.trial(title, seconds_left)
            if listener:
                page.update(measuring.log, title, seconds_left)

        measuring.run(executor, announce)
        return writer.folder


class Measuring:
    """One machine's run, new or resumed. A budget counts from `called`, on the monotonic clock."""

    def __init__(
        self, manifest: Manifest, inspection: Inspection, writer: store.RunWriter, called: float
    ) -> None:
        self._manifest, self._inspection, self._writer = manifest, inspection, writer
        self.log = log = TrialLog(_earlier_trials(writer, manifest))
        self._invocation = log.trials[-1].invocation + 1 if log.trials else 0
        given, problem = (manifest.experiment, manifest.machine, log), inspection.gpu_problem
        self.policy: Policy = GridPolicy(*given, self._invocation, problem)
        if budget := manifest.budget_seconds:
            deadline = called + budget - _REPORTING_SECONDS
            self.policy = TunePolicy(*given, lambda: deadline - monotonic(), problem)

    def work(self, loader: WorkloadLoader | None) -> Work:
        experiment = self._manifest.experiment
        return Work(
            loader,
            tuple(self.policy.likely_layouts()),
            experiment.variants,
            experiment.measure.timeout_seconds,
            self._inspection.uses_all_threads,
        )

    def begin(self, reading_seconds: float, importing_seconds: float | None) -> None:
        if not self._writer.begun:
            startup_seconds = reading_seconds + (importing_seconds or 0)
            self._writer.begin(changed(self._manifest, startup_seconds=startup_seconds))

    def run(self, executor: Executor, announce: Callable[[str, float], None]) -> None:
        """`announce` hears each trial's title, and the seconds that are left."""

        def before(request: Request) -> None:
            kind = "" if request.kind == "layout" else f": {request.kind}"
            title = self._manifest.experiment.title(request.cell) + kind
            announce(title, self.policy.seconds_left())

        steps, record = self.policy.steps(), self._writer.append
        run_steps(steps, executor, self.log, self._invocation, record, before)


def inspect_subject(
    setup: ExperimentSetup, data: "Dataset | None", scratch: Path
) -> "tuple[Dataset | None, Inspection]":
    """Check the workload, and give the data the form that it needs."""
    timeout = setup.experiment.measure.timeout_seconds
    sample = data and sample_of(data)
    inspection = inspect_workload(setup.loader, setup.jobs(), sample, scratch, timeout)
    return reshaped(data, inspection, setup), inspection


def reshaped(
    data: "Dataset | None", inspection: Inspection, setup: ExperimentSetup
) -> "Dataset | None":
    for form in inspection.forms:
        from throughput.data.forms import reshape

        with environment_kept():
            data = data and reshape(data, form, setup.machine.available_bytes)
    is_one_hot = data and data.summary.columns and hasattr(data.X, "indptr")
    if data and is_one_hot and isinstance(setup.experiment.workload, SklearnSpec):
        return data.noted(
            "One-hot columns make the matrix sparse, and some estimators are several times slower "
            "on that. If you train on dense data, give your own X to `throughput.grid`.",
            data.X,
        )
    return data


def manifest_of(
    setup: ExperimentSetup, data: DataSummary | None, inspection: Inspection, label: str | None
) -> Manifest:
    return Manifest(
        format=FORMAT,
        created=now(),
        label=label and label.encode(errors="backslashreplace").decode(),
        machine=setup.machine,
        environment=read_environment(inspection.packages, inspection.thread_pools),
        experiment=setup.experiment,
        data=data,
        workload_fingerprint=inspection.fingerprint or code_fingerprint(setup.loader),
        budget_seconds=setup.budget_seconds,
    )


def share(data: "Dataset | None", scratch: Path) -> Path | None:
    """Save the data for workers to map."""
    if not data:
        return None
    with writing_scratch(), environment_kept():
        data.save(path := scratch / "data")
    return path


def _earlier_trials(writer: store.RunWriter, manifest: Manifest) -> list[Trial]:
    if not writer.begun:
        return []
    stored, trials = store.read_run(writer.folder)
    with located(writer.folder):
        require_same(stored, manifest)
    writer.drop_torn_line()
    return trials
