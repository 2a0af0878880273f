"""Telemetry for one window, read from the host so that the workers do nothing but train."""

from collections.abc import Sequence
from time import monotonic, thread_time
from typing import NamedTuple

from throughput.machine import cgroups, counters, processes
from throughput.machine.gpu_meter import GpuMeter
from throughput.records.layout import Slot
from throughput.records.machine import Machine
from throughput.records.trial import Memory, Telemetry
from throughput.stats import max_known, mean_known

_MIN_INTERVAL_SECONDS = 0.2
_MAX_COST = 0.005  # The share of one CPU that sampling may take.
_ACTIVE_SHARE = 0.02  # A thread is working if it runs this much of the time that the busiest does.


class _Counters(NamedTuple):
    at: float
    workers: list[float | None]
    cpus: dict[int, counters.CpuTimes]
    throttled_seconds: float | None
    traffic: dict[str, int]


class TelemetrySampler:
    """Counters are read at the two ends. Threads and children come and go, so they are sampled."""

    def __init__(
        self,
        machine: Machine,
        slots: Sequence[Slot],
        fork_server: int,
        workers: Sequence[int],
        meters: Sequence[GpuMeter],
    ) -> None:
        self._machine, self._fork_server, self._workers = machine, fork_server, workers
        self._meters = meters
        self._cpus = {cpu for slot in slots for cpu in slot.cpus}
        self._quota = cgroups.cpu_quota() if machine.quota_cpus else None
        self._threads: dict[int, processes.ThreadTimes] = {}
        self._children_bytes = dict.fromkeys(workers, 0)
        self._children_private_bytes = 0
        self.begin()

    def begin(self) -> None:
        """Start a window. Peaks of memory carry over from the warm-up."""
        self._sample_threads(process_trees := self._process_trees())
        self.active_threads = 0
        self._seen = processes.ThreadTimes(0.0, 0.0)
        self._hertz: list[float | None] = []
        self._celsius: list[float | None] = []
        for meter in self._meters:
            meter.clear()
        self._first = self._read(process_trees)
        self._next_sample = self._first.at + _MIN_INTERVAL_SECONDS

    def sample_if_due(self) -> None:
        if monotonic() >= self._next_sample:
            start = thread_time()
            self._sample(self._process_trees())
            pause = max(_MIN_INTERVAL_SECONDS, (thread_time() - start) / _MAX_COST)
            self._next_sample = monotonic() + pause

    def telemetry(self) -> Telemetry:
        first, last = self._first, self._read(process_trees := self._process_trees())
        self._sample(process_trees)
        seconds = last.at - first.at
        pairs = zip(first.workers, last.workers, strict=True)
        used = tuple(b - a for a, b in pairs if a is not None and b is not None)
        known = len(used) == len(self._workers)

        def not_ours(cpus: Sequence[int] | set[int]) -> tuple[float | None, float | None]:
            """Return stolen time, and other processes' time, on these CPUs."""
            if not (known and all(cpu in first.cpus and cpu in last.cpus for cpu in cpus)):
                return None, None
            idle = sum(last.cpus[cpu].idle_seconds - first.cpus[cpu].idle_seconds for cpu in cpus)
            steal = sum(last.cpus[c].steal_seconds - first.cpus[c].steal_seconds for c in cpus)
            return steal, len(cpus) * seconds - idle - steal - sum(used)

        steal, other = not_ours(self._cpus)
        throttled = None
        if first.throttled_seconds is not None and last.throttled_seconds is not None:
            throttled = last.throttled_seconds - first.throttled_seconds
        traffic = {name: last.traffic.get(name, n) - n for name, n in first.traffic.items()}
        return Telemetry(
            seconds=seconds,
            worker_cpu_seconds=used if known else None,
            wait_seconds=self._wait_seconds(sum(used)),
            throttled_seconds=throttled,
            steal_seconds=steal,
            other_seconds=other,
            outside_seconds=not_ours(self._machine.cpu_ids)[1],
            disk_read_bytes=traffic.get("disk_read"),
            disk_write_bytes=traffic.get("disk_write"),
            network_received_bytes=traffic.get("network_received"),
            network_sent_bytes=traffic.get("network_sent"),
            clock_hertz=mean_known(self._hertz),
            temperature_celsius=max_known(self._celsius),
            gpus=tuple(meter.result() for meter in self._meters),
        )

    def memory(self) -> Memory | None:
        """Read the workers' pages. That is slow and takes their locks, so it follows the window."""
        own = [each for pid in self._workers if (each := processes.memory_use(pid))]
        if len(own) < len(self._workers) or not (
            fork_server := processes.memory_use(self._fork_server)
        ):
            return None
        shares = sum(each.share_bytes for each in (fork_server, *own))
        return Memory(
            peak_bytes=shares + sum(self._children_bytes.values()),
            worker_bytes=max(each.private_bytes for each in own) + self._children_private_bytes,
        )

    def _wait_seconds(self, cpu_seconds: float) -> float | None:
        """A thread that ends between samples takes its counters along; it waited as others did."""
        if not self._threads:
            return None
        return self._seen.wait_seconds * max(1, cpu_seconds / max(self._seen.cpu_seconds, 0.01))

    def _process_trees(self) -> dict[int, list[int]]:
        return processes.process_trees(self._fork_server, self._workers)

    def _read(self, process_trees: dict[int, list[int]]) -> _Counters:
        return _Counters(
            at=monotonic(),
            workers=[processes.cpu_seconds(process_trees[pid]) for pid in self._workers],
            cpus=counters.cpu_times(),
            throttled_seconds=cgroups.throttled_seconds(self._quota) if self._quota else None,
            traffic=counters.traffic_bytes(),
        )

    def _sample(self, process_trees: dict[int, list[int]]) -> None:
        active, ran, waited = self._sample_threads(process_trees)
        self.active_threads = max(self.active_threads, active)
        self._seen = processes.ThreadTimes(self._seen[0] + ran, self._seen[1] + waited)
        for head, (_, *children) in process_trees.items():
            prints = [each for pid in children if (each := processes.memory_use(pid))]
            held = sum(each.share_bytes for each in prints)
            self._children_bytes[head] = max(self._children_bytes[head], held)
            private = sum(each.private_bytes for each in prints)
            self._children_private_bytes = max(self._children_private_bytes, private)
        self._hertz.append(counters.clock_hertz(self._cpus))
        self._celsius.append(counters.temperature_celsius())
        for meter in self._meters:
            meter.sample()

    def _sample_threads(self, process_trees: dict[int, list[int]]) -> tuple[int, float, float]:
        """Return, since the last sample, one worker's most threads, and all running and waiting."""
        before, self._threads = self._threads, {}
        unborn = processes.ThreadTimes(0.0, 0.0)
        active, running, waited = 0, 0.0, 0.0
        for head, family in process_trees.items():
            own = processes.thread_times(head)
            own.pop(head, None)  # The main thread is Dask's event loop.
            theirs = {
                t: times for pid in family[1:] for t, times in processes.thread_times(pid).items()
            }
            now = own | theirs
            ran = {t: now[t].cpu_seconds - before.get(t, unborn).cpu_seconds for t in now}
            least = _ACTIVE_SHARE * max(ran.values(), default=0)
            # The thread that starts a command is not one of that command's threads.
            active = max(active, *(sum(ran[t] > least for t in group) for group in (own, theirs)))
            running += sum(ran.values())
            waited += sum(now[t].wait_seconds - before.get(t, unborn).wait_seconds for t in now)
            self._threads |= now
        return active, running, waited
