"""`grid`, `tune` and `probe` on every host of a cluster. The trial loops stay in this process."""

from collections.abc import Callable, Sequence
from contextlib import ExitStack, suppress
from dataclasses import dataclass, field
from functools import partial
from pathlib import Path
from time import monotonic

from throughput import store
from throughput.analysis.bandwidth import Probe
from throughput.analysis.hosts import probe_of_hosts
from throughput.benchmark.hosts import ClusterHosts, RemoteHost
from throughput.benchmark.local_runs import probe_host
from throughput.benchmark.setup import BenchmarkSetup
from throughput.benchmark.trial_loop import run_trials
from throughput.errors import InputError, located
from throughput.experiment.resume import require_same_work
from throughput.experiment.setup import ExperimentSetup
from throughput.observer import Observer
from throughput.records.run import FORMAT, ClusterManifest, ClusterWarning, Manifest, Transfer, now
from throughput.remote.client import ClusterClient, WorkerLost
from throughput.remote.transfers import MESSAGE_BYTES, Messages, all_transfers, pairs_of
from throughput.remote.worker_info import WorkerInfo, by_host, worker_infos
from throughput.units import plural

_USUAL_PROBE_SECONDS = 20


def run_on_cluster(
    setup: ExperimentSetup,
    cluster: ClusterClient,
    out: Path | None,
    resume: bool,
    observer: Observer,
) -> Path:
    """Measure what each host's run still lacks, and return the folder that holds them all."""
    name, workers = setup.experiment.name, worker_infos(cluster)
    with ExitStack() as stack:
        writer = stack.enter_context(store.write_run(out, name, resume))
        earlier, benchmark = _earlier_host(writer), BenchmarkSetup(setup)
        hosts = ClusterHosts(stack, cluster, workers)
        for warning in (warnings := list(hosts.warnings())):
            observer.warn(warning)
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
    cluster: ClusterClient, sizes: Sequence[int], counts: Sequence[str], observer: Observer
) -> Probe:
    """Probe every host side by side, and then the transfers between the workers."""
    workers = worker_infos(cluster)
    with ExitStack() as stack:
        hosts = ClusterHosts(stack, cluster, workers)
        for warning in (warnings := list(hosts.warnings())):
            observer.warn(warning)
        title = f"memory bandwidth on {plural(len(by_host(workers)), 'host')}"
        observer.progress(title, _USUAL_PROBE_SECONDS)
        hosts.open()
        found = hosts.on_each(lambda host: probe_host(host, sizes, counts, Observer()))
    probes = {str(host.name): probe for host, probe in found.items()}
    transfers: list[Transfer] = []
    if not (pairs := pairs_of([worker for worker in workers if worker.host in probes])):
        warnings.append("With one worker, there are no transfers to measure.")
    try:
        transfers += all_transfers(cluster, pairs, observer.progress)
    except WorkerLost as error:
        warnings.append(f"Not all transfers were measured: {error}.")
    return probe_of_hosts(probes, hosts.problems, transfers, warnings)


def _earlier_host(writer: store.RunWriter) -> Manifest | None:
    """Return the manifest of any host that the run already has."""
    if not writer.begun:
        return None
    if not isinstance(store.read_any_run(writer.folder)[0], ClusterManifest):
        raise InputError(f"{writer.folder}: this run is not of a cluster; choose another --out")
    writer.drop_torn_line()
    return next((store.read_run(folder)[0] for folder in store.host_folders(writer.folder)), None)


def _shipping_rate(cluster: ClusterClient, workers: list[WorkerInfo]) -> Transfer | None:
    if pairs := pairs_of(workers):
        with suppress(WorkerLost), Messages(cluster, pairs, MESSAGE_BYTES[-1]) as messages:
            return messages.time(1, both_ways=False)
    return None


@dataclass
class _Progress:
    """The hosts' threads note how they are doing, and the main one reports the furthest behind."""

    tell: Callable[[str, float], None]
    latest: dict[str, tuple[float, str]] = field(default_factory=dict)
    told: tuple[float, str] | None = None

    def note(self, host: str, title: str, seconds_left: float) -> None:
        self.latest[host] = monotonic() + seconds_left, f"{title} on {host}"

    def report(self) -> None:
        last = max(self.latest.copy().values(), default=None)
        if last and last != self.told:
            self.told = last
            self.tell(last[1], max(0.1, last[0] - monotonic()))
