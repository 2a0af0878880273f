"""The order of `probe`'s trials: memory bandwidth by working-set size and process count.

The `probe` command times processes that only read and write arrays. A working set is the bytes of
one process's arrays, and a point is one working set at one number of processes.
"""

from collections.abc import Iterator, Sequence
from itertools import product

from throughput.analysis.trial_log import TrialLog
from throughput.benchmark.bandwidth_trials import PROBE_TIMEOUT_SECONDS, process_counts
from throughput.benchmark.requests import PROBE_SECONDS, USABLE_MEMORY_SHARE, beyond_cache_bytes
from throughput.benchmark.trial_loop import Step
from throughput.errors import InputError, MeasurementError, located
from throughput.experiment.read import resolve_count
from throughput.placement import BARE_WORKER_BYTES, place
from throughput.records.layout import Cell, Layout
from throughput.records.machine import Machine
from throughput.records.trial import Request
from throughput.units import binary_size, plural, size

MIN_BYTES = 2**16
MAX_POINTS = 1000


class ProbePolicy:
    """Decides the trials of `probe`: one for each working-set size at each process count.

    With no sizes or no counts given, they are chosen from the machine's caches and cores.
    `notes` name the points that the memory has no room for.
    """

    def __init__(
        self, machine: Machine, log: TrialLog, sizes: Sequence[int], counts: Sequence[str]
    ) -> None:
        with located("--processes"):
            asked_counts = {resolve_count(count, machine) for count in counts}
        processes = sorted(asked_counts) or process_counts(machine)
        sizes = sorted(set(sizes)) or _usual_sizes(machine, max(processes))
        if sizes[0] < MIN_BYTES:
            raise InputError(
                f"--sizes: below {binary_size(MIN_BYTES)} the time is Python's, not memory's"
            )
        if len(sizes) * len(processes) > MAX_POINTS:
            raise InputError(f"--sizes × --processes: the limit is {MAX_POINTS:,} points")

        self._machine = machine
        self._log = log
        # Each point is a number of processes, and the bytes that each of them streams.
        self._points: list[tuple[int, int]] = []
        self.notes: list[str] = []
        room_bytes = USABLE_MEMORY_SHARE * machine.available_bytes
        # Counts change fastest, so that the figures to be compared are measured close in time.
        for stream_bytes, count in product(sizes, processes):
            # `BARE_WORKER_BYTES` is what a process takes before it has any arrays.
            if count * (stream_bytes + BARE_WORKER_BYTES) <= room_bytes:
                self._points.append((count, stream_bytes))
            else:
                self.notes.append(
                    f"{plural(count, 'process')} of {binary_size(stream_bytes)} won't fit in the "
                    f"{size(machine.available_bytes)} available."
                )
        if not self._points:
            raise InputError(f"--sizes: {self.notes[0]}")

    def steps(self) -> Iterator[Step]:
        """Yield a trial for each point. A trial that fails ends the probe with an error."""
        for count, stream_bytes in self._points:
            layout = Layout(workers=count)
            request = Request(
                kind="probe",
                cell=Cell(layout),
                repeat=0,
                slots=place(self._machine, layout),
                seconds=PROBE_SECONDS,
                models_per_worker=1,
                timeout_seconds=PROBE_TIMEOUT_SECONDS,
                stream_bytes=stream_bytes,
            )
            yield Step(request)

            trial = self._log.trials[-1]
            if trial.fatal:
                raise MeasurementError(f"the probe failed: {trial.reason}")

    def title(self, step: Step) -> str:
        """Name a step for a progress bar, as its processes × the size of each."""
        return f"{len(step.request.slots)} × {binary_size(step.request.stream_bytes)}"

    def seconds_left(self) -> float:
        """Estimate the time left, as if each remaining point took as long as the last."""
        trials = self._log.trials
        points_left = len(self._points) - len(trials)
        return points_left * (trials[-1].wall_seconds if trials else 1)


def _usual_sizes(machine: Machine, processes: int) -> list[int]:
    """Return the default working sets in bytes: from 512 KiB up by fours, to beyond the caches.

    One more size fits the last cache for one process but not for two. It replaces any near it.
    """
    largest = beyond_cache_bytes(machine, processes)
    sizes = {2**power for power in range(19, 31, 2) if 2**power <= largest // 2}
    cache_edge = machine.caches[-1].size_bytes * 3 // 4 if machine.caches else 0
    if cache_edge >= MIN_BYTES:
        sizes = {usual for usual in sizes if not cache_edge / 1.5 < usual < cache_edge * 1.5}
        sizes.add(cache_edge)
    return sorted(sizes | {largest})
