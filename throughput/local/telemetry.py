"""Telemetry for one window, read by the supervisor so that the workers do nothing but train.

A window is the timed part of a trial, after its warm-up. The supervisor is the process that runs
the trial, and the fork server is the workers' parent. A process's `share_bytes` is its fair share
of the pages that it shares with others, and its `private_bytes` are its alone.
"""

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
    """One reading of the system's running totals. `workers` has each one's CPU seconds."""

    moment: float
    workers: list[float | None]
    cpus: dict[int, CpuTimes]
    throttled_seconds: float | None
    traffic: dict[str, int]


class TelemetrySampler:
    """Measures what a trial's workers, and the rest of the machine, do during a window.

    Counters are read at the window's two ends. Threads and children come and go, so they are
    sampled. Only a few workers are sampled, so that a sample costs no more on a large machine. They
    stand for the rest.

    `fork_server` and `workers` are process ids. `active_threads` is the most threads that one
    worker was seen to use at once. `slots` have the workers' CPUs, and `meters` read their GPUs.
    """

    def __init__(
        self,
        machine: Machine,
        slots: Sequence[Slot],
        fork_server: int,
        workers: Sequence[int],
        meters: Sequence[GpuMeter],
    ) -> None:
        self._machine = machine
        self._fork_server = fork_server
        self._workers = workers
        self._meters = meters
        self._cpus = {cpu for slot in slots for cpu in slot.cpus}
        self._threads: dict[int, ThreadTimes] = {}
        stride = ceil(len(workers) / MAX_SAMPLED_WORKERS)
        self._sampled = workers[::stride]
        # The most memory that each sampled worker's children were seen to hold.
        self._children_bytes = dict.fromkeys(self._sampled, 0)
        # The most that a worker was seen to hold, where the system keeps no peaks.
        self._worker_peak_bytes = 0
        self._has_seen_children = False
        self._children_private_bytes = 0
        self.begin()

    def begin(self) -> None:
        """Start a window. Peaks of memory carry over from the warm-up."""
        trees = self._process_trees(self._workers)
        self._sample_threads(trees)  # The next sample counts from here.
        self.active_threads = 0
        self._sampled_times = ThreadTimes(0.0, 0.0)
        self._sensors: list[Sensors] = []
        for meter in self._meters:
            meter.clear()
        self._first = self._read_counters(trees)
        self._next_sample = self._first.moment + _MIN_INTERVAL_SECONDS

    def sample_if_due(self) -> None:
        """Take a sample, but seldom enough that sampling stays within its share of a CPU."""
        if perf_counter() >= self._next_sample:
            start = thread_time()
            self._sample(self._process_trees(self._sampled))
            sample_seconds = thread_time() - start
            pause = max(_MIN_INTERVAL_SECONDS, sample_seconds / _MAX_CPU_SHARE)
            self._next_sample = perf_counter() + pause

    def telemetry(self) -> Telemetry:
        """Return the telemetry from `begin` until now. What can't be known is None."""
        first = self._first
        trees = self._process_trees(self._workers)
        last = self._read_counters(trees)
        self._sample(trees)

        seconds = last.moment - first.moment
        worker_seconds = tuple(
            after - before
            for before, after in zip(first.workers, last.workers, strict=True)
            if before is not None and after is not None
        )
        # Some systems forget the CPU time of a child that has ended, so the sum may be too low.
        misses_children = self._has_seen_children and not SYSTEM.counts_ended_children
        is_complete = len(worker_seconds) == len(self._workers) and not misses_children

        def not_ours(cpus: Sequence[int] | set[int]) -> tuple[float | None, float | None]:
            """Return the seconds that a hypervisor and other processes each took on these CPUs."""
            if not is_complete or not all(cpu in first.cpus and cpu in last.cpus for cpu in cpus):
                return None, None
            idle = sum(last.cpus[cpu].idle_seconds - first.cpus[cpu].idle_seconds for cpu in cpus)
            before = sum_known(first.cpus[cpu].steal_seconds for cpu in cpus)
            after = sum_known(last.cpus[cpu].steal_seconds for cpu in cpus)
            steal = None if before is None or after is None else after - before
            other = len(cpus) * seconds - idle - (steal or 0) - sum(worker_seconds)
            return steal, other

        steal, other = not_ours(self._cpus)
        throttled = None
        if first.throttled_seconds is not None and last.throttled_seconds is not None:
            throttled = last.throttled_seconds - first.throttled_seconds
        traffic = {
            name: last.traffic.get(name, before) - before for name, before in first.traffic.items()
        }
        return Telemetry(
            seconds=seconds,
            worker_cpu_seconds=worker_seconds if is_complete else None,
            wait_seconds=self._wait_seconds(sum(worker_seconds)),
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
        """Return the memory of all workers and of the largest, or None if any can't be read.

        Reading their pages is slow and takes their locks, so call this after the window.
        """
        readings = [SYSTEM.memory_use(pid) for pid in self._workers]
        workers = [use for use in readings if use]
        fork_server = SYSTEM.memory_use(self._fork_server)
        if len(workers) < len(self._workers) or not fork_server:
            return None

        sampled_peak = self._worker_peak_bytes
        workers_bytes = sum(max(use.share_bytes, sampled_peak) for use in workers)
        children_bytes = round(fmean(self._children_bytes.values()) * len(self._workers))
        private_bytes = max(sampled_peak, *(use.private_bytes for use in workers))
        return Memory(
            peak_bytes=fork_server.share_bytes + workers_bytes + children_bytes,
            worker_bytes=private_bytes + self._children_private_bytes,
        )

    def _wait_seconds(self, used_seconds: float) -> float | None:
        """Estimate how long the workers' threads waited for a CPU. None if none was sampled.

        The waiting that was sampled is scaled up to `used_seconds`, the CPU time of all workers, to
        allow for the threads that no sample saw.
        """
        if not self._threads:
            return None
        scale = max(1, used_seconds / max(self._sampled_times.cpu_seconds, 0.01))
        return self._sampled_times.wait_seconds * scale

    def _process_trees(self, workers: Sequence[int]) -> dict[int, list[int]]:
        """Map each worker's process id to a list of that id and then its descendants'."""
        return SYSTEM.process_trees(self._fork_server, workers)

    def _read_counters(self, trees: dict[int, list[int]]) -> _Counters:
        """Read the running totals now. A worker's CPU time includes that of all in its tree."""
        return _Counters(
            moment=perf_counter(),
            workers=[SYSTEM.cpu_seconds(trees[pid]) for pid in self._workers],
            cpus=SYSTEM.cpu_times(),
            throttled_seconds=SYSTEM.throttled_seconds() if self._machine.quota_cpus else None,
            traffic=traffic_bytes(),
        )

    def _sample(self, trees: dict[int, list[int]]) -> None:
        """Add a sample of threads, memory, sensors and GPUs to the totals and the peaks."""
        active, ran, waited = self._sample_threads(trees)
        self.active_threads = max(self.active_threads, active)
        self._sampled_times = ThreadTimes(
            self._sampled_times.cpu_seconds + ran, self._sampled_times.wait_seconds + waited
        )
        for worker in self._sampled:
            self._sample_memory(worker, children=trees[worker][1:])
        self._sensors.append(SYSTEM.sensors(self._cpus))
        for meter in self._meters:
            meter.sample()

    def _sample_memory(self, worker: int, children: list[int]) -> None:
        """Update the peaks of memory with what a worker and its children hold now."""
        if not SYSTEM.knows_peak_memory:
            worker_use = SYSTEM.memory_use(worker)
            if worker_use:
                self._worker_peak_bytes = max(self._worker_peak_bytes, worker_use.private_bytes)

        self._has_seen_children |= bool(children)
        readings = [SYSTEM.memory_use(pid) for pid in children]
        share_bytes = sum(use.share_bytes for use in readings if use)
        private_bytes = sum(use.private_bytes for use in readings if use)
        self._children_bytes[worker] = max(self._children_bytes[worker], share_bytes)
        self._children_private_bytes = max(self._children_private_bytes, private_bytes)

    def _sample_threads(self, trees: dict[int, list[int]]) -> tuple[int, float, float]:
        """Return the most threads that one worker used, and the seconds that all ran and waited.

        Each is since the last sample.
        """
        previous = self._threads
        self._threads = {}
        not_started = ThreadTimes(0.0, 0.0)
        most_active = 0
        ran_seconds = 0.0
        waited_seconds = 0.0
        for worker in self._sampled:
            worker_threads = SYSTEM.thread_times(worker)
            worker_threads.pop(worker, None)  # The main thread is Dask's event loop.
            child_threads: dict[int, ThreadTimes] = {}
            for child in trees[worker][1:]:
                child_threads |= SYSTEM.thread_times(child)
            threads = worker_threads | child_threads

            ran = {}
            waited = {}
            for thread, times in threads.items():
                before = previous.get(thread, not_started)
                ran[thread] = times.cpu_seconds - before.cpu_seconds
                waited[thread] = times.wait_seconds - before.wait_seconds

            threshold = _ACTIVE_SHARE * max(ran.values(), default=0)
            # The thread that starts a command is not one of that command's threads.
            for group in (worker_threads, child_threads):
                active = sum(ran[thread] > threshold for thread in group)
                most_active = max(most_active, active)
            ran_seconds += sum(ran.values())
            waited_seconds += sum(waited.values())
            self._threads |= threads
        return most_active, ran_seconds, waited_seconds
