"""The machines that trials run on: this one, or every host of a user's cluster.

A trial is a few seconds of timed training, and the workload is what it trains. `Supervisor` runs
trials in a child process on its own machine. On a cluster each host gets an agent: a process of
this package's, which is started and called through one of the user's Dask workers. The agent lives
as long as its lease, a Dask future that the caller holds.
"""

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
_POLL_SECONDS = 0.5


class Host(Protocol):
    """A machine that runs trials. Call `machine`, `inspect` and `prepare`, and then `run`."""

    # Its name in the user's cluster, or None for this machine.
    name: str | None

    def machine(self) -> Machine:
        """Describe the host's CPUs, memory and GPUs."""

    def inspect(
        self, loader: WorkloadLoader, jobs: Sequence[Job], sample: "Dataset | None", timeout: float
    ) -> Inspection:
        """Check the workload on a `sample` of the data, in a short-lived process on the host."""

    def prepare(self, work: TrialPlan) -> float | None:
        """Get ready to time `work`, and return the seconds that the workload took to import."""

    def run(self, request: Request) -> Trial:
        """Run one trial, and return its raw result."""


class LocalHost(Supervisor, Host):
    """This machine as a host of trials. It is closed when `stack` closes."""

    name = None

    def __init__(
        self, stack: ExitStack, machine: Machine, dashboard: Dashboard | None = None
    ) -> None:
        super().__init__(machine, dashboard)
        self._machine = machine
        stack.callback(self.close)

    def on_each(self, step: Callable[[Host], T]) -> dict[Host, T]:
        """Call `step` on this one host, and return its result as `ClusterHosts.on_each` would."""
        return {self: step(self)}

    def machine(self) -> Machine:
        return self._machine

    def inspect(
        self, loader: WorkloadLoader, jobs: Sequence[Job], sample: "Dataset | None", timeout: float
    ) -> Inspection:
        return inspect_workload(loader, jobs, sample, timeout, self.scratch)


class _AgentHost(LocalHost):
    """A cluster's host as seen by the agent, the process that stands in for the caller there.

    `RemoteHost` calls its methods by name, and first sends it the code and the data.
    """

    def unpack_code(self, code: CodeBundle) -> WorkloadLoader:
        """Unpack the user's code into the scratch folder, and return a loader for that copy."""
        with writing_scratch():
            return self._stack.enter_context(code.unpacked(self.scratch / "code"))

    def add_data(self, part: bytes) -> Path:
        """Append one part to this host's copy of the data file, and return the copy's path."""
        with writing_scratch():
            path = self.scratch / "data"
            with path.open("ab") as file:
                file.write(part)
                file.flush()
                fsync(file.fileno())  # Or the kernel writes it back in the middle of a trial.
        return path


@contextmanager
def _open_agent_host() -> Iterator[_AgentHost]:
    """Open the host that an agent serves. This runs in the agent, on the cluster's machine."""
    with ExitStack() as stack:
        yield _AgentHost(stack, this_machine())


class RemoteHost(Agent, Host):
    """A cluster's host as the caller sees it. Each call is passed on to an `_AgentHost` there."""

    name: str

    def machine(self) -> Machine:
        return cast(Machine, self.call("machine"))

    def inspect(
        self, loader: WorkloadLoader, jobs: Sequence[Job], sample: "Dataset | None", timeout: float
    ) -> Inspection:
        """Send the user's code to the host, and check the workload there."""
        unpacked: WorkloadLoader = self.call("unpack_code", CodeBundle.of(loader))
        # The host's loader is kept for `prepare`. `by_group` says that a model is one group's.
        self._loader = replace(unpacked, by_group=loader.by_group)
        return cast(Inspection, self.call("inspect", self._loader, jobs, sample, timeout))

    def prepare(self, work: TrialPlan) -> float | None:
        """Send the data to the host, and get it ready with its own copies of the code and data."""
        # With no loader, only memory bandwidth is measured, which needs no code or data.
        if work.loader:
            data = self._send(work.loader.data) if work.loader.data else None
            work = work._replace(loader=replace(self._loader, data=data))
        return cast(float | None, self.call("prepare", work))

    def run(self, request: Request) -> Trial:
        return cast(Trial, self.call("run", request))

    def _send(self, path: Path) -> Path:
        """Copy the data file to the host in parts, and return its path there."""
        with path.open("rb") as file:
            while part := file.read(_DATA_PART_BYTES):
                copy: Path = self.call("add_data", part)
        return copy


class ClusterHosts:
    """Does the same thing on every host of a cluster at once, and goes on without those that fail.

    `problems` has the error of each host that has dropped out, by name. `scratch` is a folder on
    the caller's machine, for the data that will be sent to the hosts.
    """

    def __init__(
        self, stack: ExitStack, cluster: ClusterClient, workers: Sequence[WorkerInfo]
    ) -> None:
        self._cluster = cluster
        self._workers = by_host(workers)
        self._hosts = [
            RemoteHost(cluster, name, host_workers) for name, host_workers in self._workers.items()
        ]
        self._threads = ThreadPoolExecutor(len(self._hosts), "throughput")
        self.problems: dict[str, str] = {}
        self.scratch = stack.enter_context(scratch_folder())
        stack.callback(self.close)

    def warn(self, observer: Observer) -> list[str]:
        """Warn of other work on the cluster and of hosts that share CPUs. Return the warnings."""
        warnings = list(self._cluster.busy_warnings())
        sharing = self._hosts_that_share_cpus()
        if sharing:
            warnings.append(
                f"{listing(sorted(sharing))} share CPUs of one machine, so measuring them side by "
                "side slows each. Give their workers CPUs of their own."
            )
        for warning in warnings:
            observer.warn(warning)
        return warnings

    def _hosts_that_share_cpus(self) -> set[str]:
        """Name the hosts that are really the same CPUs, as two containers or addresses can be.

        `kernel_id` tells real machines apart. A worker under a CPU quota is left out, since it may
        list all of a machine's CPUs and use only its share.
        """
        cpus = {
            host: {
                (worker.kernel_id, cpu)
                for worker in workers
                for cpu in worker.machine.cpu_ids
                if not worker.machine.quota_cpus
            }
            for host, workers in self._workers.items()
        }
        sharing: set[str] = set()
        for first, second in combinations(cpus, 2):
            if cpus[first] & cpus[second]:
                sharing |= {first, second}
        return sharing

    def open(self) -> None:
        """Start an agent on every host."""
        self.on_each(lambda host: host.open(_open_agent_host))

    def on_each(
        self, step: Callable[[RemoteHost], T], meanwhile: Callable[[], None] = lambda: None
    ) -> dict[Host, T]:
        """Call `step` on every remaining host at once, and return each host's result.

        `meanwhile` is called twice a second while they run. A host with an `InputError` or a
        `MeasurementError` drops out. That is raised only if all do, or if the scheduler is lost.
        """
        hosts = [host for host in self._hosts if host.name not in self.problems]
        running = {host: self._threads.submit(self._attempt, step, host) for host in hosts}
        while wait(running.values(), _POLL_SECONDS).not_done:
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
            first_error = running[hosts[0]].exception()
            error_class = InputError if isinstance(first_error, InputError) else MeasurementError
            raise error_class(f"on {hosts[0].name}: {first_error}")
        return results

    def close(self) -> None:
        """End every host's agent, and wait for the threads that were calling them."""
        self._cluster.end_leases([lease for host in self._hosts for lease in host.release()])
        self._threads.shutdown()

    def _attempt(self, step: Callable[[RemoteHost], T], host: RemoteHost) -> T:
        """Call `step` on one host. If that fails, end the host's agent at once."""
        try:
            return step(host)
        except BaseException:
            self._cluster.end_leases(host.release())
            raise
