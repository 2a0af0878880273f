"""The one set-up for measuring: read the data, check the workload, and get each host ready."""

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
from throughput.machine.environment import environment_kept
from throughput.records.experiment import Grid
from throughput.records.run import Manifest
from throughput.records.trial import Trial
from throughput.store import RunWriter

# What a budget must leave for writing the report.
_REPORTING_SECONDS = 1.5


class BenchmarkSetup:
    """Making one reads the data, before any other process has been started to slow that down.

    Call `inspect` next, and then `prepare` for each host.
    """

    def __init__(self, setup: ExperimentSetup) -> None:
        self._setup, self._started = setup, monotonic()
        with located(setup.source):
            self._data = setup.read_data()
        self._reading_seconds = monotonic() - self._started
        self.has_data = self._data is not None
        self._data_file: Path | None = None
        self.manifests: dict[Host, Manifest] = {}
        self.inspections: dict[Host, Inspection] = {}

    def inspect(self, hosts: LocalHost | ClusterHosts, **manifest_fields: Any) -> None:
        """Check the workload on each host, and save the data in the form that it needs."""
        setup, data = self._setup, self._data
        sample, timeout = setup.sample_of(data), setup.experiment.measure.timeout_seconds

        def inspect(host: Host) -> tuple[ExperimentSetup, Inspection]:
            own = setup.on(host.machine())
            with located(setup.source):
                return own, host.inspect(own.loader, own.jobs(), sample, timeout)

        found = hosts.on_each(inspect)
        _, first = next(iter(found.values()))
        with located(setup.source):
            data = setup.reshaped(data, first.forms)
        for host, (own, inspection) in found.items():
            manifest = own.manifest(
                data.summary if data else None, inspection.environment, first.fingerprint
            )
            self.manifests[host] = replace(manifest, host=host.name, **manifest_fields)
            self.inspections[host] = inspection
        if data:
            self._data_file = hosts.scratch / "data"
            with writing_scratch(), environment_kept():
                data.save(self._data_file)
        self._data = None  # The file that workers map is now the only copy.

    def prepare(self, host: Host, writer: RunWriter) -> tuple[GridPolicy | TunePolicy, OpenRun]:
        """Get a host ready to add to a run, which may be a resumed one."""
        manifest, inspection = self.manifests[host], self.inspections[host]
        grid, trials = _grid_and_trials(writer, manifest)
        log, invocation = TrialLog(trials, grid.measure.baseline), 0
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
        startup_seconds = self._reading_seconds + (host.prepare(work) or 0)
        if not writer.begun:
            writer.begin(replace(manifest, startup_seconds=startup_seconds))
        return policy, OpenRun(host, log, writer.append, invocation)


def _grid_and_trials(writer: RunWriter, manifest: Manifest) -> tuple[Grid, list[Trial]]:
    """Return the grid and the trials so far. A resumed run keeps the grid that it began with."""
    if not (stored := writer.resume(Manifest)):
        return manifest.experiment.grid, []
    with located(writer.folder):
        require_same(stored[0], manifest)
    return stored[0].experiment.grid, stored[1]
