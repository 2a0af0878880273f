"""`grid`, `tune`, `compare` and `probe`, on this machine or on every host of a cluster.

Each is a policy on the trial loop.
On a cluster the loops stay in this process, one for each host.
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
        data, found = inspect_here(setup, setup.read_data())
    manifest = setup.manifest(data.summary if data else None, found.environment, found.fingerprint)
    policy = GridPolicy(setup.experiment.grid, setup.machine, TrialLog(), 0, found.gpu_problems)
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
            """Pages are drawn now, between two trials, and never during one."""
            nonlocal tables_shown
            spent = sum(trial.wall_seconds for trial in run.log.trials)
            if tables_shown < (tables_due := policy.tables_due(spent)):
                tables_shown = tables_due
                observer.provisional(summarise(manifest, run.log.trials, str(writer.folder)))
            observer.progress(title, seconds_left, spent / (spent + seconds_left))

        run_trials(policy, [run], announce)
        return writer.folder


def run_pair(
    setups: Sequence[ExperimentSetup], threshold: float, out: Path | None, observer: Observer
) -> list[Path]:
    """Measure two experiments in turn, each into an ordinary run, and return the two folders."""
    if not shared_cells(*(setup.experiment.grid for setup in setups)):
        raise InputError("the two experiments share no layout; give them the same [[grid]]")
    pairing, checked, runs, sides = uuid4().hex, [], [], []
    with ExitStack() as stack:
        stack.enter_context(writing_scratch())
        # Both are checked before either run is begun, so that a mistake leaves no folder.
        for setup, letter in zip(setups, "ab", strict=True):
            name = f"{setup.experiment.name}-{letter}"
            writer = stack.enter_context(write_run(out and out / letter, name, resume=False))
            benchmark, host = BenchmarkSetup(setup), LocalHost(stack, setup.machine)
            benchmark.inspect(host, pairing=pairing)
            checked.append((benchmark, host, writer))
        for benchmark, host, writer in checked:
            policy, run = benchmark.prepare(host, writer)
            runs.append(run)
            sides.append(Side(policy.grid, run.log, policy.gpu_problems))
        run_trials(ComparePolicy(sides, setups[0].machine, threshold), runs, observer.progress)
        return [writer.folder for _, _, writer in checked]


def probe_here(sizes: Sequence[int], counts: Sequence[str], observer: Observer) -> Probe:
    with ExitStack() as stack:
        return probe_host(LocalHost(stack, this_machine()), sizes, counts, observer)


def probe_host(
    host: Host, sizes: Sequence[int], counts: Sequence[str], observer: Observer
) -> Probe:
    machine, log = host.machine(), TrialLog()
    policy = ProbePolicy(machine, log, sizes, counts)
    # The report names the BLAS and OpenMP builds that the usual workload would load.
    usual = host.inspect(WorkloadLoader(XgboostSpec(), Path.cwd()), [], None, PROBE_TIMEOUT_SECONDS)
    host.prepare(TrialPlan(None, (Layout(),)))
    run_trials(policy, [OpenRun(host, log)], observer.progress)
    return summarise_probe(machine, usual.environment, log.trials, policy.notes)


def run_on_cluster(setup: ExperimentSetup, options: RunOptions) -> Path:
    """Measure what each host's run still lacks, and return the folder that holds them all."""
    name, observer = setup.experiment.name, options.observer
    with ExitStack() as stack:
        cluster = stack.enter_context(connected(options.scheduler, options.dashboard, observer))
        workers = workers_to_measure(cluster)
        writer = stack.enter_context(store.write_run(options.out, name, options.resume))
        earlier, benchmark = _earlier_host(writer), BenchmarkSetup(setup)
        hosts = ClusterHosts(stack, cluster, workers)
        warnings = hosts.warn(observer)
        transfer = _shipping_rate(cluster, workers) if benchmark.has_data else None
        hosts.open()
        benchmark.inspect(hosts, transfer=transfer)
        if earlier:
            with located(writer.folder):
                require_same_work(earlier, next(iter(benchmark.manifests.values())))
        if not writer.begun:
            writer.begin(ClusterManifest(FORMAT, now()))
        writer.append(*map(ClusterWarning, warnings))
        observer.began(writer.folder)
        progress = _Progress(observer.progress)

        def measure(host: RemoteHost) -> None:
            folder = store.host_folder(writer.folder, host.name)
            with store.write_run(folder, name, resume=True) as own_writer:
                policy, run = benchmark.prepare(host, own_writer)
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
    """Probe every host side by side, and then the transfers between the workers."""
    transfers: list[Transfer] = []
    with connected(scheduler, "off", observer) as cluster, ExitStack() as stack:
        hosts = ClusterHosts(stack, cluster, workers := workers_to_measure(cluster))
        warnings = hosts.warn(observer)
        title = f"memory bandwidth on {plural(len(by_host(workers)), 'host')}"
        observer.progress(title, _USUAL_PROBE_SECONDS)
        hosts.open()
        found = hosts.on_each(lambda host: probe_host(host, sizes, counts, Observer()))
        probes = {str(host.name): probe for host, probe in found.items()}
        stack.close()
        probed = [worker for name in probes for worker in by_host(workers)[name]]
        if not (pairs := pairs_of(probed)):
            warnings.append("With one worker, there are no transfers to measure.")
        try:
            transfers += all_transfers(cluster, pairs, observer.progress)
        except WorkerLost as error:
            warnings.append(f"Not all transfers were measured: {error}.")
    return probe_of_hosts(probes, hosts.problems, transfers, warnings)


def _earlier_host(writer: store.RunWriter) -> Manifest | None:
    """Return the manifest of any host that the run already has."""
    writer.resume(ClusterManifest)
    return next((store.read_run(folder)[0] for folder in store.host_folders(writer.folder)), None)


def _shipping_rate(cluster: ClusterClient, workers: list[WorkerInfo]) -> Transfer | None:
    if pairs := pairs_of(workers):
        with suppress(WorkerLost), closing(Messages(cluster, pairs, MESSAGE_BYTES[-1])) as messages:
            return messages.time(1, both_ways=False)
    return None


class _Progress(Struct):
    """The hosts' threads note how they are doing, and the main one reports the furthest behind."""

    tell: Callable[[str, float], None]
    latest: dict[str, tuple[float, str]] = {}
    told: tuple[float, str] | None = None

    def note(self, host: str, title: str, seconds_left: float) -> None:
        self.latest[host] = monotonic() + seconds_left, f"{title} on {host}"

    def report(self) -> None:
        last = max(self.latest.copy().values(), default=None)
        if last and last != self.told:
            self.told = last
            self.tell(last[1], max(0.1, last[0] - monotonic()))
