"""One sitting of `grid` or `tune` on every host of a cluster, each into a run of its own."""

from collections.abc import Callable
from contextlib import ExitStack, closing, suppress
from dataclasses import dataclass, field
from functools import partial
from pathlib import Path
from time import monotonic

from msgspec.structs import replace

from throughput import store
from throughput.errors import InputError, located
from throughput.execution.executor import scratch_folder
from throughput.execution.inspection import Inspection
from throughput.measurement.fleet import Fleet
from throughput.measurement.grid_run import Measuring, manifest_of, reshaped, share
from throughput.measurement.observer import Observer
from throughput.measurement.resume import require_same_work
from throughput.measurement.subject import Subject, sample_of
from throughput.records.cluster import ClusterManifest, Remark, Transfer
from throughput.records.machine import Environment, Machine
from throughput.records.manifest import FORMAT, Manifest, now
from throughput.records.trial import Request, Trial
from throughput.remote.agent import Agent
from throughput.remote.guest import Guest, WorkerLost
from throughput.remote.members import Member, members_of
from throughput.remote.transfers import MESSAGE_BYTES, Messages, pairs_of
from throughput.workloads.shipping import Shipment

_PART_BYTES = 2**25


def run_on_cluster(
    subject: Subject,
    guest: Guest,
    out: Path | None,
    resume: bool,
    label: str | None,
    observer: Observer,
) -> Path:
    """Measure what each host's run still lacks, and return the folder that holds them all."""
    called, name, members = monotonic(), subject.experiment.name, members_of(guest)
    with ExitStack() as stack:
        writer = stack.enter_context(store.write_run(out, name, resume))
        earlier = _earlier_host(writer)
        with located(subject.source):
            start, data = monotonic(), subject.read_data()
            reading_seconds, code = monotonic() - start, Shipment.of(subject.recipe)
        fleet = stack.enter_context(closing(Fleet(guest, members)))
        for remark in (remarks := [*guest.other_work(), *fleet.overlaps()]):
            observer.warn(remark)
        transfer = _shipping_rate(guest, members) if data else None
        fleet.open()

        def inspect(host: str, agent: Agent) -> tuple[Subject, Inspection, Environment]:
            machine: Machine = agent.call("machine")
            own, timeout = subject.on(machine), subject.experiment.measure.timeout_seconds
            with located(subject.source):
                inspection, environment = agent.call("inspect", code, own.jobs(), sample, timeout)
            return own, inspection, environment

        sample = data and sample_of(data)
        found = fleet.on_each(inspect)
        _, inspection, _ = next(iter(found.values()))
        with located(subject.source):
            data = reshaped(data, inspection, subject)
        about = manifest_of(subject, data.summary if data else None, inspection, label)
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
        writer.append(*map(Remark, remarks))
        observer.began(writer.folder)
        progress = _Progress(observer.trial)
        # Registered last, so that the hosts' threads have ended before anything else is closed.
        stack.callback(lambda: writer.append(*(Remark(t, h) for h, t in fleet.problems.items())))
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


def _shipping_rate(guest: Guest, members: list[Member]) -> Transfer | None:
    if pairs := pairs_of(members):
        with suppress(WorkerLost), Messages(guest, pairs, MESSAGE_BYTES[-1]) as messages:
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
