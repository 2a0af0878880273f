"""Does the same thing on every host of a cluster at once, and goes on without those that fail."""

from collections.abc import Callable, Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor, wait
from itertools import combinations
from typing import TypeVar

from throughput.benchmark.station import open_station
from throughput.errors import InputError, MeasurementError
from throughput.remote.agent import Agent
from throughput.remote.client import ClusterClient, SchedulerLost
from throughput.remote.worker_info import WorkerInfo, by_host
from throughput.units import listing

T = TypeVar("T")


class Fleet:
    """`problems` says what became of each host that has dropped out."""

    def __init__(self, cluster: ClusterClient, workers: Sequence[WorkerInfo]) -> None:
        self._cluster, self._hosts = cluster, by_host(workers)
        self._agents = {name: Agent(cluster, own) for name, own in self._hosts.items()}
        self._threads = ThreadPoolExecutor(len(self._agents), "throughput")
        self.problems: dict[str, str] = {}

    def open(self) -> None:
        self.on_each(lambda host, agent: agent.open(open_station))

    def on_each(
        self, step: Callable[[str, Agent], T], meanwhile: Callable[[], None] = lambda: None
    ) -> dict[str, T]:
        """Return each host's result. If none has one, or the scheduler is lost, it is an error."""
        hosts = [host for host in self._agents if host not in self.problems]
        running = {host: self._threads.submit(self._attempt, step, host) for host in hosts}
        while wait(running.values(), 0.5).not_done:
            meanwhile()
        results, errors = {}, []
        for host, future in running.items():
            try:
                results[host] = future.result()
            except SchedulerLost:
                raise
            except (InputError, MeasurementError) as error:
                self.problems[host] = str(error)
                errors.append(type(error) if isinstance(error, InputError) else MeasurementError)
        if not results:
            raise errors[0](f"on {hosts[0]}: {self.problems[hosts[0]]}")
        return results

    def overlaps(self) -> Iterator[str]:
        """Warn of containers, or addresses, that are really the same CPUs."""

        def own(host: str) -> set[tuple[str, int]]:
            unlimited = (each for each in self._hosts[host] if not each.machine.quota_cpus)
            return {(each.boot, cpu) for each in unlimited for cpu in each.machine.cpu_ids}

        cpus = {host: own(host) for host in self._hosts}
        sharing = {host for a, b in combinations(cpus, 2) if cpus[a] & cpus[b] for host in (a, b)}
        if sharing:
            yield (
                f"{listing(sorted(sharing))} share CPUs of one machine, so measuring them side by "
                "side slows each. Give their workers CPUs of their own."
            )

    def close(self) -> None:
        self._cluster.end_leases(
            [each for agent in self._agents.values() for each in agent.dismiss()]
        )
        self._threads.shutdown()

    def _attempt(self, step: Callable[[str, Agent], T], host: str) -> T:
        try:
            return step(host, self._agents[host])
        except BaseException:
            self._cluster.end_leases(self._agents[host].dismiss())
            raise
