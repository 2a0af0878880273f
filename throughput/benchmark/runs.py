"""`grid`, `tune`, `compare` and `probe`, on this machine or on every host of a cluster.

Each is a policy, which decides the next trial (a few seconds of timed work), on a loop that runs
that trial and records it. On a cluster the loops stay in this process, one for each host.

A run is a folder of trials, with a manifest of what was measured and on what. `observer` is told of
progress. `located` puts a name before any input error from its block, and `writing_scratch` turns
an OSError into advice about a full temporary folder.
"""

from collections.abc import Callable, Sequence
from contextlib import ExitStack, closing, suppress
from functools import partial
from pathlib import Path
from time import monotonic
from typing import Any
from uuid import uuid4

from msgspec import Struct

from throughput import store
from throughput.analysis.bandwidth import Probe, summarise_probe
from throughput.analysis.hosts import probe_of_hosts
from throughput.analysis.results import Summary
from throughput.analysis.summary import summarise
from throughput.analysis.trial_log import TrialLog
from throughput.benchmark.bandwidth_trials import PROBE_TIMEOUT_SECONDS
from throughput.benchmark.compare_policy import ComparePolicy, Side, shared_cells
from throughput.benchmark.grid_policy import GridPolicy
from throughput.benchmark.hosts import ClusterHosts, Host, LocalHost, RemoteHost
from throughput.benchmark.probe_policy import ProbePolicy
from throughput.benchmark.setup import BenchmarkSetup
from throughput.benchmark.trial_loop import OpenRun, run_trials
from throughput.errors import InputError, located
from throughput.experiment.resume import require_same_work
from throughput.experiment.setup import ExperimentSetup, RunOptions
from throughput.local.dashboard import Dashboard
from throughput.local.inspection import inspect_here
from throughput.local.scratch import writing_scratch
from throughput.local.supervisor import TrialPlan
from throughput.machine.resources import this_machine
from throughput.observer import Observer
from throughput.records.experiment import XgboostSpec
from throughput.records.layout import Layout
from throughput.records.run import FORMAT, ClusterManifest, ClusterWarning, Manifest, Transfer, now
from throughput.remote.client import ClusterClient, WorkerLost, connected
from throughput.remote.transfers import MESSAGE_BYTES, Messages, all_transfers, pairs_of
from throughput.remote.worker_info import WorkerInfo, by_host, workers_to_measure
from throughput.store import write_run
from throughput.units import plural
from throughput.workloads.loader import WorkloadLoader

_USUAL_PROBE_SECONDS = 20


def dry_run(setup: ExperimentSetup) -> Summary:
    """Check everything that a run would, and return what is known without measuring."""
    with located(setup.source):
        data, inspection = inspect_here(setup, setup.read_data())
    data_summary = data.summary if data else None
    manifest = setup.manifest(data_summary, inspection.environment, inspection.fingerprint)
    # The policy runs nothing here. It only says which layouts the machine would have to skip.
    policy = GridPolicy(
        setup.experiment.grid, setup.machine, TrialLog(), gpu_problems=inspection.gpu_problems
    )
    return summarise(manifest, policy.known_skips, run=None)


def run_grid(
    setup: ExperimentSetup, options: RunOptions, dashboard: Dashboard | None = None
) -> Path:
    """Measure what the run still lacks, and return its folder. With a budget, this is `tune`."""
    observer = options.observer
    with ExitStack() as stack:
        writer = stack.enter_context(write_run(options.out, setup.experiment.name, options.resume))
        benchmark = BenchmarkSetup(setup)
        if dashboard:
            observer.dashboard(dashboard.link)
        stack.enter_context(writing_scratch())
        host = LocalHost(stack, setup.machine, dashboard)
        benchmark.inspect(host)
        policy, run = benchmark.prepare(host, writer)
        observer.began(writer.folder)
        manifest = benchmark.manifests[host]
        tables_shown = 0

        def announce(title: str, seconds_left: float) -> None:
            """Report progress, and show the timings so far if the policy says that it is time.

            The observer draws its pages now, between two trials, so as not to slow one.
            """
            nonlocal tables_shown
            spent = sum(trial.wall_seconds for trial in run.log.trials)
            tables_due = policy.tables_due(spent)
            if tables_shown < tables_due:
                tables_shown = tables_due
                observer.provisional(summarise(manifest, run.log.trials, str(writer.folder)))
            observer.progress(title, seconds_left, spent / (spent + seconds_left))

        run_trials(policy, [run], announce)
        return writer.folder


def run_pair(
    setups: Sequence[ExperimentSetup], threshold: float, out: Path | None, observer: Observer
) -> list[Path]:
    """Measure two experiments in turn, each into an ordinary run, and return the two folders.

    Trials are added while it is unclear whether a time changed by more than the share `threshold`.
    """
    if not shared_cells(*(setup.experiment.grid for setup in setups)):
        raise InputError("the two experiments share no layout; give them the same [[grid]]")

    pairing = uuid4().hex  # Both manifests get it, to show that their trials are paired.
    with ExitStack() as stack:
        stack.enter_context(writing_scratch())
        # Both are checked before either run is begun, so that a mistake leaves no folder.
        checked = []
        for setup, letter in zip(setups, "ab", strict=True):
            name = f"{setup.experiment.name}-{letter}"
            folder = out / letter if out else None
            writer = stack.enter_context(write_run(folder, name, resume=False))
            benchmark = BenchmarkSetup(setup)
            host = LocalHost(stack, setup.machine)
            benchmark.inspect(host, pairing=pairing)
            checked.append((benchmark, host, writer))

        runs = []
        sides = []
        for benchmark, host, writer in checked:
            policy, run = benchmark.prepare(host, writer)
            runs.append(run)
            sides.append(Side(policy.grid, run.log, policy.gpu_problems))

        run_trials(ComparePolicy(sides, setups[0].machine, threshold), runs, observer.progress)
        return [writer.folder for _, _, writer in checked]


def probe_here(sizes: Sequence[int], counts: Sequence[str], observer: Observer) -> Probe:
    """Describe this machine and measure its memory bandwidth, as `probe_host` does."""
    with ExitStack() as stack:
        return probe_host(LocalHost(stack, this_machine()), sizes, counts, observer)


def probe_host(
    host: Host, sizes: Sequence[int], counts: Sequence[str], observer: Observer
) -> Probe:
    """Describe a host, and measure its memory bandwidth at each size and process count.

    `sizes` are each process's bytes. `counts` are as the user typed them, such as "2" or "cores".
    Either may be empty, and is then chosen to suit the machine.
    """
    machine = host.machine()
    log = TrialLog()
    policy = ProbePolicy(machine, log, sizes, counts)

    # The report names the BLAS and OpenMP builds that the usual workload would load.
    usual_workload = WorkloadLoader(XgboostSpec(), Path.cwd())
    inspection = host.inspect(usual_workload, jobs=[], sample=None, timeout=PROBE_TIMEOUT_SECONDS)

    # There is no workload to load, and each process has one thread, as in the default layout.
    host.prepare(TrialPlan(None, (Layout(),)))
    run_trials(policy, [OpenRun(host, log)], observer.progress)
    return summarise_probe(machine, inspection.environment, log.trials, policy.notes)


def run_on_cluster(setup: ExperimentSetup, options: RunOptions) -> Path:
    """Measure on every host of a cluster at once, and return the folder that holds their runs.

    Each host has a run of its own in that folder, and measures only what its run still lacks.
    """
    name = setup.experiment.name
    observer = options.observer
    with ExitStack() as stack:
        cluster = stack.enter_context(connected(options.scheduler, options.dashboard, observer))
        workers = workers_to_measure(cluster)
        writer = stack.enter_context(store.write_run(options.out, name, options.resume))
        earlier_manifest = _earlier_host_manifest(writer)
        benchmark = BenchmarkSetup(setup)

        hosts = ClusterHosts(stack, cluster, workers)
        warnings = hosts.warn(observer)
        transfer = _shipping_rate(cluster, workers) if benchmark.has_data else None
        hosts.open()
        benchmark.inspect(hosts, transfer=transfer)
        if earlier_manifest:
            with located(writer.folder):
                require_same_work(earlier_manifest, next(iter(benchmark.manifests.values())))

        if not writer.begun:
            writer.begin(ClusterManifest(FORMAT, now()))
        writer.append(*map(ClusterWarning, warnings))
        observer.began(writer.folder)
        progress = _ClusterProgress(observer.progress)

        def measure(host: RemoteHost) -> None:
            folder = store.host_folder(writer.folder, host.name)
            with store.write_run(folder, name, resume=True) as host_writer:
                policy, run = benchmark.prepare(host, host_writer)
                run_trials(policy, [run], partial(progress.note, host.name))

        try:
            hosts.on_each(measure, meanwhile=progress.report)
        finally:
            hosts.close()  # So that their threads have ended, and every problem is known.
            writer.append(*(ClusterWarning(text, host) for host, text in hosts.problems.items()))
        return writer.folder


def probe_cluster(
    scheduler: Any, sizes: Sequence[int], counts: Sequence[str], observer: Observer
) -> Probe:
    """Probe every host's memory bandwidth side by side, and then the transfers between workers."""
    transfers: list[Transfer] = []
    # "off" is the setting of the dashboard, which a probe does not show.
    with connected(scheduler, "off", observer) as cluster, ExitStack() as stack:
        workers = workers_to_measure(cluster)
        hosts = ClusterHosts(stack, cluster, workers)
        warnings = hosts.warn(observer)

        title = f"memory bandwidth on {plural(len(by_host(workers)), 'host')}"
        observer.progress(title, _USUAL_PROBE_SECONDS)
        hosts.open()
        # A plain `Observer` is silent, so that the hosts do not all report progress at once.
        probes = hosts.on_each(lambda host: probe_host(host, sizes, counts, Observer()))
        probes_by_name = {str(host.name): probe for host, probe in probes.items()}
        stack.close()  # The hosts' agents are not needed for the transfers.

        probed_workers = [worker for name in probes_by_name for worker in by_host(workers)[name]]
        pairs = pairs_of(probed_workers)
        if not pairs:
            warnings.append("With one worker, there are no transfers to measure.")
        try:
            transfers += all_transfers(cluster, pairs, observer.progress)
        except WorkerLost as error:
            warnings.append(f"Not all transfers were measured: {error}.")
    return probe_of_hosts(probes_by_name, hosts.problems, transfers, warnings)


def _earlier_host_manifest(writer: store.RunWriter) -> Manifest | None:
    """Reopen a cluster's run, and return the manifest of one of its hosts, or None if it is new."""
    # This checks that any stored run is a cluster's, and cuts off a half-written last line.
    writer.resume(ClusterManifest)
    for folder in store.host_folders(writer.folder):
        manifest, _ = store.read_run(folder)
        return manifest
    return None


def _shipping_rate(cluster: ClusterClient, workers: list[WorkerInfo]) -> Transfer | None:
    """Time a large message between two workers, so that a plan can allow for sending the data.

    Return None if there is only one worker, or if one is lost.
    """
    pairs = pairs_of(workers)
    if pairs:
        with suppress(WorkerLost), closing(Messages(cluster, pairs, MESSAGE_BYTES[-1])) as messages:
            # One pair of workers is timed, in one direction.
            return messages.time(1, both_ways=False)
    return None


class _ClusterProgress(Struct):
    """The progress of a cluster's hosts, of which only the one that will finish last is shown.

    `show` takes a title and the seconds left. A status is a host's expected time of finishing, on
    the monotonic clock, and the title of its current trial.
    """

    show: Callable[[str, float], None]
    statuses: dict[str, tuple[float, str]] = {}
    shown_status: tuple[float, str] | None = None

    def note(self, host: str, title: str, seconds_left: float) -> None:
        """Record a host's status. Each host's own thread calls this."""
        finish_time = monotonic() + seconds_left
        self.statuses[host] = (finish_time, f"{title} on {host}")

    def report(self) -> None:
        """Show the status of the host that will finish last, if that has changed."""
        # The copy is safe from the hosts' threads, which may add to the original.
        status = max(self.statuses.copy().values(), default=None)
        if status and status != self.shown_status:
            self.shown_status = status
            finish_time, title = status
            self.show(title, max(0.1, finish_time - monotonic()))
