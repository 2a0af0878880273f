"""One invocation of `grid` or `tune` on every host of a cluster, each into a run of its own."""

from collections.abc import Callable
from contextlib import ExitStack, closing, suppress
from dataclasses import dataclass, field
from functools import partial
from pathlib import Path
from time import monotonic

from msgspec.structs import replace

from throughput import store
from throughput.benchmark.fleet import Fleet
from throughput.benchmark.grid_run import Measuring, manifest_of, reshaped, share
from throughput.errors import InputError, located
from throughput.experiment.resume import require_same_work
from throughput.experiment.setup import ExperimentSetup, sample_of
from throughput.local.executor import scratch_folder
from throughput.local.inspection import Inspection
from throughput.observer import Observer
from throughput.records.machine import Environment, Machine
from throughput.records.run import FORMAT, ClusterManifest, ClusterWarning, Manifest, Transfer, now
from throughput.records.trial import Request, Trial
from throughput.remote.agent import Agent
from throughput.remote.client import ClusterClient, WorkerLost
from throughput.remote.transfers import MESSAGE_BYTES, Messages, pairs_of
from throughput.remote.worker_info import WorkerInfo, worker_infos
from throughput.workloads.code_bundle import CodeBundle

_PART_BYTES = 2**25


def run_on_cluster(
    setup: ExperimentSetup,
    cluster: ClusterClient,
    out: Path | None,
    resume: bool,
    label: str | None,
    observer: Observer,
) -> Path:
    """Measure what each host's run still lacks, and return the folder that holds them all."""
    called, name, workers = monotonic(), setup.experiment.name, worker_infos(cluster)
    with ExitStack() as stack:
        writer = stack.enter_context(store.write_run(out, name, resume))
        earlier = _earlier_host(writer)
        with located(setup.source):
            start, data = monotonic(), setup.read_data()
            reading_seconds, code = monotonic() - start, CodeBundle.of(setup.loader)
        fleet = stack.enter_context(closing(Fleet(cluster, workers)))
        for remark in (remarks := [*cluster.other_work(), *fleet.overlaps()]):
            observer.warn(remark)
        transfer = _shipping_rate(cluster, workers) if data else None
        fleet.open()

        def inspect(host: str, agent: Agent) -> tuple[ExperimentSetup, Inspection, Environment]:
            machine: Machine = agent.call("machine")
            own, timeout = setup.on(machine), setup.experiment.measure.timeout_seconds
            with located(setup.source):
                inspection, environment = agent.call("inspect", code, own.jobs(), sample, timeout)
            return own, inspection, environment

        sample = data and sample_of(data)
        found = fleet.on_each(inspect)
        _, inspection, _ = next(iter(found.values()))
        with located(setup.source):
            data = reshaped(data, inspection, setup)
        about = manifest_of(setup, data.summary if data else None, inspection, label)
        if earlier:
            with located(writer.folder):
                require_same_work(earlier, about)
        file = share(data, stack.enter_context(scratch_folder()))
        del data

        def measure(host: str, agent: Agent) -> None:
            own, inspection, environment = found[host]
            manifest = replace(
                about,
                machine=own.machine,
                environment=environment,
                experiment=own.experiment,
                host=host,
                transfer=transfer,
            )
            with store.write_run(store.host_folder(writer.folder, host), name, True) as own_writer:
                measuring = Measuring(manifest, inspection, own_writer, called)
                _send(file, agent)
                measuring.begin(reading_seconds, agent.call("prepare", measuring.work(None)))
                measuring.run(_Remote(agent), partial(progress.note, host))

        if not writer.begun:
            writer.begin(ClusterManifest(FORMAT, now()))
        writer.append(*map(ClusterWarning, remarks))
        observer.began(writer.folder)
        progress = _Progress(observer.trial)
        # Registered last, so that the hosts' threads have ended before anything else is closed.
        stack.callback(
            lambda: writer.append(*(ClusterWarning(t, h) for h, t in fleet.problems.items()))
        )
        stack.callback(fleet.close)
        fleet.on_each(measure, progress.report)
        return writer.folder


def _earlier_host(writer: store.RunWriter) -> Manifest | None:
    """Return the manifest of any host that the run already has."""
    if not writer.begun:
        return None
    if not isinstance(store.read_any_run(writer.folder)[0], ClusterManifest):
        raise InputError(f"{writer.folder}: this run is not of a cluster; choose another --out")
    writer.drop_torn_line()
    return next((store.read_run(each)[0] for each in store.host_folders(writer.folder)), None)


def _shipping_rate(cluster: ClusterClient, workers: list[WorkerInfo]) -> Transfer | None:
    if pairs := pairs_of(workers):
        with suppress(WorkerLost), Messages(cluster, pairs, MESSAGE_BYTES[-1]) as messages:
            return messages.time(1, both_ways=False)
    return None


def _send(file: Path | None, agent: Agent) -> None:
    if file:
        with file.open("rb") as source:
            while part := source.read(_PART_BYTES):
                agent.call("add_data", part)


@dataclass(frozen=True)
class _Remote:
    agent: Agent

    def run(self, request: Request) -> Trial:
        trial: Trial = self.agent.call("run", request)
        return trial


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
