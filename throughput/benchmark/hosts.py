"""The machines that trials run on: this one, or every host of a user's cluster."""

from collections.abc import Callable, Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor, wait
from contextlib import ExitStack, contextmanager
from itertools import combinations
from os import fsync
from pathlib import Path
from typing import TYPE_CHECKING, Protocol, TypeVar, cast

from msgspec.structs import replace

from throughput.errors import InputError, MeasurementError
from throughput.local.dashboard import Dashboard
from throughput.local.inspection import Inspection, inspect_workload
from throughput.local.scratch import scratch_folder, writing_scratch
from throughput.local.supervisor import Supervisor, TrialPlan
from throughput.machine.resources import this_machine
from throughput.observer import Observer
from throughput.records.machine import Machine
from throughput.records.trial import Request, Trial
from throughput.remote.agent import Agent
from throughput.remote.client import ClusterClient, SchedulerLost
from throughput.remote.worker_info import WorkerInfo, by_host
from throughput.units import listing
from throughput.workloads.base import Job
from throughput.workloads.code_bundle import CodeBundle
from throughput.workloads.loader import WorkloadLoader

if TYPE_CHECKING:
    from throughput.data.dataset import Dataset

T = TypeVar("T")

_DATA_PART_BYTES = 2**25


class Host(Protocol):
    """A machine that runs trials. Call `machine`, `inspect` and `prepare`, and then `run`."""

    # Its name in the user's cluster, or None for this machine.
    name: str | None

    def machine(self) -> Machine: ...

    def inspect(
        self, loader: WorkloadLoader, jobs: Sequence[Job], sample: "Dataset | None", timeout: float
    ) -> Inspection: ...

    def prepare(self, work: TrialPlan) -> float | None:
        """Get ready for trials, and return the seconds that the workload took to import."""

    def run(self, request: Request) -> Trial: ...


class LocalHost(Supervisor, Host):
    """This machine, for as long as `stack` is open."""

    name = None

    def __init__(
        self, stack: ExitStack, machine: Machine, dashboard: Dashboard | None = None
    ) -> None:
        super().__init__(machine, dashboard)
        self._machine = machine
        stack.callback(self.close)

    def on_each(self, step: Callable[[Host], T]) -> dict[Host, T]:
        return {self: step(self)}

    def machine(self) -> Machine:
        return self._machine

    def inspect(
        self, loader: WorkloadLoader, jobs: Sequence[Job], sample: "Dataset | None", timeout: float
    ) -> Inspection:
        return inspect_workload(loader, jobs, sample, timeout, self.scratch)


class _AgentHost(LocalHost):
    """A cluster's host as its own agent sees it. The code and the data must first be sent there."""

    def unpack_code(self, code: CodeBundle) -> WorkloadLoader:
        with writing_scratch():
            return self._stack.enter_context(code.unpacked(self.scratch / "code"))

    def add_data(self, part: bytes) -> Path:
        with writing_scratch(), (path := self.scratch / "data").open("ab") as file:
            file.write(part)
            file.flush()
            fsync(file.fileno())  # Or the kernel writes it back in the middle of a trial.
        return path


@contextmanager
def _open_agent_host() -> Iterator[_AgentHost]:
    with ExitStack() as stack:
        yield _AgentHost(stack, this_machine())


class RemoteHost(Agent, Host):
    """A cluster's host as the caller sees it."""

    name: str

    def machine(self) -> Machine:
        return cast(Machine, self.call("machine"))

    def inspect(
        self, loader: WorkloadLoader, jobs: Sequence[Job], sample: "Dataset | None", timeout: float
    ) -> Inspection:
        unpacked: WorkloadLoader = self.call("unpack_code", CodeBundle.of(loader))
        self._loader = replace(unpacked, by_group=loader.by_group)
        return cast(Inspection, self.call("inspect", self._loader, jobs, sample, timeout))

    def prepare(self, work: TrialPlan) -> float | None:
        if work.loader:
            data = self._send(work.loader.data) if work.loader.data else None
            work = work._replace(loader=replace(self._loader, data=data))
        return cast(float | None, self.call("prepare", work))

    def run(self, request: Request) -> Trial:
        return cast(Trial, self.call("run", request))

    def _send(self, path: Path) -> Path:
        with path.open("rb") as file:
            while part := file.read(_DATA_PART_BYTES):
                copy: Path = self.call("add_data", part)
        return copy


class ClusterHosts:
    """Does the same thing on every host of a cluster at once, and goes on without those that fail.

    `problems` says what became of each host that has dropped out. The data that they are to use
    is saved in `scratch`.
    """

    def __init__(
        self, stack: ExitStack, cluster: ClusterClient, workers: Sequence[WorkerInfo]
    ) -> None:
        self._cluster, self._workers = cluster, by_host(workers)
        self._hosts = [RemoteHost(cluster, name, own) for name, own in self._workers.items()]
        self._threads = ThreadPoolExecutor(len(self._hosts), "throughput")
        self.problems: dict[str, str] = {}
        self.scratch = stack.enter_context(scratch_folder())
        stack.callback(self.close)

    def warn(self, observer: Observer) -> list[str]:
        """Warn of other work, and of containers or addresses that are really the same CPUs."""
        warnings = list(self._cluster.other_work())
        cpus = {
            host: {
                (worker.kernel_id, cpu)
                for worker in workers
                for cpu in worker.machine.cpu_ids
                if not worker.machine.quota_cpus
            }
            for host, workers in self._workers.items()
        }
        sharing = {host for a, b in combinations(cpus, 2) if cpus[a] & cpus[b] for host in (a, b)}
        if sharing:
            warnings.append(
                f"{listing(sorted(sharing))} share CPUs of one machine, so measuring them side by "
                "side slows each. Give their workers CPUs of their own."
            )
        for warning in warnings:
            observer.warn(warning)
        return warnings

    def open(self) -> None:
        self.on_each(lambda host: host.open(_open_agent_host))

    def on_each(
        self, step: Callable[[RemoteHost], T], meanwhile: Callable[[], None] = lambda: None
    ) -> dict[Host, T]:
        """Return each host's result. If none has one, or the scheduler is lost, it is an error."""
        hosts = [host for host in self._hosts if host.name not in self.problems]
        running = {host: self._threads.submit(self._attempt, step, host) for host in hosts}
        while wait(running.values(), 0.5).not_done:
            meanwhile()
        results: dict[Host, T] = {}
        for host, future in running.items():
            try:
                results[host] = future.result()
            except SchedulerLost:
                raise
            except (InputError, MeasurementError) as error:
                self.problems[host.name] = str(error)
        if not results:
            first = running[hosts[0]].exception()
            kind = InputError if isinstance(first, InputError) else MeasurementError
            raise kind(f"on {hosts[0].name}: {first}")
        return results

    def close(self) -> None:
        self._cluster.end_leases([lease for host in self._hosts for lease in host.release()])
        self._threads.shutdown()

    def _attempt(self, step: Callable[[RemoteHost], T], host: RemoteHost) -> T:
        try:
            return step(host)
        except BaseException:
            self._cluster.end_leases(host.release())
            raise
