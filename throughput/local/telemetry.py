"""Telemetry for one window, read by the supervisor so that the workers do nothing but train."""

from collections.abc import Sequence
from math import ceil
from statistics import fmean
from time import perf_counter, thread_time
from typing import NamedTuple

from throughput.machine.gpus import GpuMeter
from throughput.machine.resources import traffic_bytes
from throughput.records.layout import Slot
from throughput.records.machine import Machine
from throughput.records.trial import Memory, Telemetry
from throughput.stats import max_known, mean_known, sum_known
from throughput.system import SYSTEM
from throughput.system.base import CpuTimes, Sensors, ThreadTimes

MAX_SAMPLED_WORKERS = 8
_MIN_INTERVAL_SECONDS = 0.2
_MAX_CPU_SHARE = 0.005  # The share of one CPU that sampling may take.
_ACTIVE_SHARE = 0.02  # A thread is working if it runs this much of the time that the busiest does.


class _Counters(NamedTuple):
    moment: float
    workers: list[float | None]
    cpus: dict[int, CpuTimes]
    throttled_seconds: float | None
    traffic: dict[str, int]


class TelemetrySampler:
    """Counters are read at the two ends. Threads and children come and go, so they are sampled.

    Only a few workers are sampled, so that a sample costs no more on a large machine. They stand
    for the rest.
    """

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
        self._threads: dict[int, ThreadTimes] = {}
        self._sampled = workers[:: ceil(len(workers) / MAX_SAMPLED_WORKERS)]
        self._children_bytes = dict.fromkeys(self._sampled, 0)
        # The most that a worker was seen to hold, where the system keeps no peaks.
        self._worker_peak_bytes = 0
        self._has_seen_children = False
        self._children_private_bytes = 0
        self.begin()

    def begin(self) -> None:
        """Start a window. Peaks of memory carry over from the warm-up."""
        self._sample_threads(trees := self._process_trees(self._workers))
        self.active_threads = 0
        self._seen = ThreadTimes(0.0, 0.0)
        self._sensors: list[Sensors] = []
        for meter in self._meters:
            meter.clear()
        self._first = self._read(trees)
        self._next_sample = self._first.moment + _MIN_INTERVAL_SECONDS

    def sample_if_due(self) -> None:
        if perf_counter() >= self._next_sample:
            start = thread_time()
            self._sample(self._process_trees(self._sampled))
            pause = max(_MIN_INTERVAL_SECONDS, (thread_time() - start) / _MAX_CPU_SHARE)
            self._next_sample = perf_counter() + pause

    def telemetry(self) -> Telemetry:
        first, last = self._first, self._read(trees := self._process_trees(self._workers))
        self._sample(trees)
        seconds = last.moment - first.moment
        pairs = zip(first.workers, last.workers, strict=True)
        used = tuple(b - a for a, b in pairs if a is not None and b is not None)
        misses_children = self._has_seen_children and not SYSTEM.counts_ended_children
        known = len(used) == len(self._workers) and not misses_children

        def not_ours(cpus: Sequence[int] | set[int]) -> tuple[float | None, float | None]:
            """Return stolen time, and other processes' time, on these CPUs."""
            if not (known and all(cpu in first.cpus and cpu in last.cpus for cpu in cpus)):
                return None, None
            idle = sum(last.cpus[cpu].idle_seconds - first.cpus[cpu].idle_seconds for cpu in cpus)
            before, after = (
                sum_known(end.cpus[c].steal_seconds for c in cpus) for end in (first, last)
            )
            steal = None if before is None or after is None else after - before
            return steal, len(cpus) * seconds - idle - (steal or 0) - sum(used)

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
            clock_hertz=mean_known(reading.clock_hertz for reading in self._sensors),
            temperature_celsius=max_known(reading.temperature_celsius for reading in self._sensors),
            gpus=tuple(meter.result() for meter in self._meters),
        )

    def memory(self) -> Memory | None:
        """Read the workers' pages. That is slow and takes their locks, so it follows the window."""
        own = [use for pid in self._workers if (use := SYSTEM.memory_use(pid))]
        fork_server = SYSTEM.memory_use(self._fork_server)
        if len(own) < len(self._workers) or not fork_server:
            return None
        seen = self._worker_peak_bytes
        shares = fork_server.share_bytes + sum(max(use.share_bytes, seen) for use in own)
        private = max(seen, *(use.private_bytes for use in own))
        return Memory(
            peak_bytes=shares + round(fmean(self._children_bytes.values()) * len(self._workers)),
            worker_bytes=private + self._children_private_bytes,
        )

    def _wait_seconds(self, used_seconds: float) -> float | None:
        """Scale up the waiting seen, to allow for the threads that no sample saw."""
        if not self._threads:
            return None
        return self._seen.wait_seconds * max(1, used_seconds / max(self._seen.cpu_seconds, 0.01))

    def _process_trees(self, workers: Sequence[int]) -> dict[int, list[int]]:
        return SYSTEM.process_trees(self._fork_server, workers)

    def _read(self, trees: dict[int, list[int]]) -> _Counters:
        return _Counters(
            moment=perf_counter(),
            workers=[SYSTEM.cpu_seconds(trees[pid]) for pid in self._workers],
            cpus=SYSTEM.cpu_times(),
            throttled_seconds=SYSTEM.throttled_seconds() if self._machine.quota_cpus else None,
            traffic=traffic_bytes(),
        )

    def _sample(self, trees: dict[int, list[int]]) -> None:
        active, ran, waited = self._sample_threads(trees)
        self.active_threads = max(self.active_threads, active)
        self._seen = ThreadTimes(self._seen.cpu_seconds + ran, self._seen.wait_seconds + waited)
        for worker in self._sampled:
            if not SYSTEM.knows_peak_memory and (own := SYSTEM.memory_use(worker)):
                self._worker_peak_bytes = max(self._worker_peak_bytes, own.private_bytes)
            children = trees[worker][1:]
            self._has_seen_children |= bool(children)
            uses = [use for pid in children if (use := SYSTEM.memory_use(pid))]
            held = sum(use.share_bytes for use in uses)
            self._children_bytes[worker] = max(self._children_bytes[worker], held)
            private = sum(use.private_bytes for use in uses)
            self._children_private_bytes = max(self._children_private_bytes, private)
        self._sensors.append(SYSTEM.sensors(self._cpus))
        for meter in self._meters:
            meter.sample()

    def _sample_threads(self, trees: dict[int, list[int]]) -> tuple[int, float, float]:
        """Return the most threads that one worker used, and the seconds that all ran and waited.

        Each is since the last sample.
        """
        before, self._threads = self._threads, {}
        not_started = ThreadTimes(0.0, 0.0)
        active, running, waited = 0, 0.0, 0.0
        for worker in self._sampled:
            own = SYSTEM.thread_times(worker)
            own.pop(worker, None)  # The main thread is Dask's event loop.
            of_children = {
                t: times
                for pid in trees[worker][1:]
                for t, times in SYSTEM.thread_times(pid).items()
            }
            now = own | of_children
            ran = {t: now[t].cpu_seconds - before.get(t, not_started).cpu_seconds for t in now}
            least = _ACTIVE_SHARE * max(ran.values(), default=0)
            # The thread that starts a command is not one of that command's threads.
            active = max(
                active, *(sum(ran[t] > least for t in group) for group in (own, of_children))
            )
            running += sum(ran.values())
            waited += sum(
                now[t].wait_seconds - before.get(t, not_started).wait_seconds for t in now
            )
            self._threads |= now
        return active, running, waited
