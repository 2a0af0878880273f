"""The one set-up for measuring: read the data, check the workload, and get each host ready.

A host is a machine that runs trials, each a few seconds of timed training. The workload is what is
trained. A run is a folder of trials, with a manifest of what was measured and on what. A policy
decides the next trial, and a grid is the layouts (workers × threads) to time.
"""

from pathlib import Path
from time import monotonic
from typing import Any

from msgspec.structs import replace

from throughput.analysis.trial_log import TrialLog
from throughput.benchmark.grid_policy import GridPolicy
from throughput.benchmark.hosts import ClusterHosts, Host, LocalHost
from throughput.benchmark.trial_loop import OpenRun
from throughput.benchmark.tune_policy import TunePolicy
from throughput.errors import located
from throughput.experiment.resume import require_same
from throughput.experiment.setup import ExperimentSetup
from throughput.local.inspection import Inspection
from throughput.local.scratch import writing_scratch
from throughput.local.supervisor import TrialPlan
from throughput.machine.environment import restoring_environment
from throughput.records.experiment import Grid
from throughput.records.run import Manifest
from throughput.records.trial import Trial
from throughput.store import RunWriter

# What a budget must leave for writing the report.
_REPORTING_SECONDS = 1.5


class BenchmarkSetup:
    """Gets an experiment's data, workload and hosts ready for trials.

    The constructor reads the data, before any other process has been started to slow that down.
    Call `inspect` next, and then `prepare` for each host.
    """

    def __init__(self, setup: ExperimentSetup) -> None:
        self._setup = setup
        self._started = monotonic()
        with located(setup.source):
            self._data = setup.read_data()
        self._reading_seconds = monotonic() - self._started
        self.has_data = self._data is not None
        self._data_file: Path | None = None
        self.manifests: dict[Host, Manifest] = {}
        self.inspections: dict[Host, Inspection] = {}

    def inspect(self, hosts: LocalHost | ClusterHosts, **manifest_fields: Any) -> None:
        """Check the workload on each host, and save the data in the form that it needs.

        This fills `inspections` and `manifests`. Every manifest also gets `manifest_fields`.
        """
        setup = self._setup
        data = self._data
        sample = setup.sample_of(data)
        timeout = setup.experiment.measure.timeout_seconds

        def inspect_host(host: Host) -> tuple[ExperimentSetup, Inspection]:
            """Return the experiment as it is on a host's machine, and what the check found."""
            host_setup = setup.for_machine(host.machine())
            with located(setup.source):
                inspection = host.inspect(host_setup.loader, host_setup.jobs(), sample, timeout)
            return host_setup, inspection

        inspected = hosts.on_each(inspect_host)
        _, first_inspection = next(iter(inspected.values()))
        with located(setup.source):
            # `forms` are conversions that the model needs, such as sparse to dense. All hosts get
            # the same data, so the first host's check decides.
            data = setup.reshaped(data, first_inspection.forms)

        for host, (host_setup, inspection) in inspected.items():
            manifest = host_setup.manifest(
                data.summary if data else None, inspection.environment, first_inspection.fingerprint
            )
            self.manifests[host] = replace(manifest, host=host.name, **manifest_fields)
            self.inspections[host] = inspection

        if data:
            self._data_file = hosts.scratch / "data"
            # Saving may import a library that sets environment variables, which are removed again.
            with writing_scratch(), restoring_environment():
                data.save(self._data_file)
        self._data = None  # The file that workers map is now the only copy.

    def prepare(self, host: Host, writer: RunWriter) -> tuple[GridPolicy | TunePolicy, OpenRun]:
        """Get a host ready to add to a run, which may be a resumed one.

        Return the policy, which is `tune`'s if there is a time budget, and the open run.
        """
        manifest = self.manifests[host]
        inspection = self.inspections[host]
        grid, trials = _grid_and_trials(writer, manifest)
        log = TrialLog(trials, grid.measure.baseline)
        # Each command that adds to the run has a number. A resume tries failed layouts again.
        invocation = 0
        if trials:
            invocation = trials[-1].invocation + 1
            log.forget_failures()

        problems = inspection.gpu_problems
        policy: GridPolicy | TunePolicy
        if manifest.budget_seconds:
            end = self._started + manifest.budget_seconds - _REPORTING_SECONDS
            policy = TunePolicy(
                grid, manifest.machine, log, lambda: end - monotonic(), problems, manifest.limits
            )
        else:
            policy = GridPolicy(grid, manifest.machine, log, invocation, problems)

        work = TrialPlan(
            replace(self._setup.loader, data=self._data_file),
            tuple(policy.likely_layouts()),
            grid.variants,
            grid.measure.timeout_seconds,
            inspection.uses_all_threads,
        )
        import_seconds = host.prepare(work) or 0
        startup_seconds = self._reading_seconds + import_seconds
        if manifest.budget_seconds:
            manifest = replace(manifest, setup_seconds=monotonic() - self._started)
        if not writer.begun:
            writer.begin(replace(manifest, startup_seconds=startup_seconds))
        return policy, OpenRun(host, log, writer.append, invocation)


def _grid_and_trials(writer: RunWriter, manifest: Manifest) -> tuple[Grid, list[Trial]]:
    """Return the grid and the trials so far. A resumed run keeps the grid that it began with.

    A resume is refused if `manifest` differs from the stored one in machine, software or work.
    """
    stored = writer.resume(Manifest)
    if not stored:
        return manifest.experiment.grid, []

    stored_manifest, trials = stored
    with located(writer.folder):
        require_same(stored_manifest, manifest)
    return stored_manifest.experiment.grid, trials
