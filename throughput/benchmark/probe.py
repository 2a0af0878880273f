"""Measures bandwidth by working-set size and process count, on placed workers."""

from collections.abc import Callable, Sequence
from importlib import import_module

from throughput.analysis.bandwidth import Probe, summarise_probe
from throughput.benchmark.requests import PROBE_SECONDS, beyond_cache_bytes
from throughput.benchmark.skip_reasons import USABLE_MEMORY_SHARE
from throughput.errors import InputError, MeasurementError, located
from throughput.experiment.blocks import resolve_count
from throughput.local.executor import Work, scratch_folder, start_host
from throughput.local.fork_server import BARE_WORKER_BYTES
from throughput.machine.environment import environment_kept, loaded_thread_pools, read_environment
from throughput.placement import place
from throughput.records.layout import Cell, Layout
from throughput.records.machine import Machine
from throughput.records.trial import Request, Trial
from throughput.units import binary_size, plural, size

MIN_BYTES = 2**16
MAX_POINTS = 1000
_TIMEOUT_SECONDS = 600


def run_probe(
    machine: Machine,
    sizes: Sequence[int],
    counts: Sequence[str],
    announce: Callable[[str, float], None],
) -> Probe:
    """With no sizes or no counts given, choose them from the machine's caches and cores."""
    with located("--processes"):
        given = {resolve_count(count, machine) for count in counts}
    processes = sorted(given) or _usual_counts(machine)
    sizes = sorted(set(sizes)) or _usual_sizes(machine, max(processes))
    if sizes[0] < MIN_BYTES:
        raise InputError(
            f"--sizes: below {binary_size(MIN_BYTES)} the time is Python's, not memory's"
        )
    if len(sizes) * len(processes) > MAX_POINTS:
        raise InputError(f"--sizes × --processes: the limit is {MAX_POINTS:,} points")
    # Counts change fastest, so that the figures to be compared are measured close in time.
    points = [(count, each) for each in sizes for count in processes]
    room = USABLE_MEMORY_SHARE * machine.available_bytes
    fitting = [
        (count, each) for count, each in points if count * (each + BARE_WORKER_BYTES) <= room
    ]
    notes = [
        f"{plural(count, 'process')} of {binary_size(each)} won't fit in the "
        f"{size(machine.available_bytes)} available."
        for count, each in points
        if (count, each) not in fitting
    ]
    if not fitting:
        raise InputError(f"--sizes: {notes[0]}")

    trials: list[Trial] = []
    with scratch_folder() as scratch, start_host(machine, scratch, None) as executor:
        with environment_kept():  # While the host starts.
            import_module("xgboost")
            environment = read_environment((), loaded_thread_pools())
        executor.prepare(Work(None, (Layout(),)))
        for done, (count, each) in enumerate(fitting):
            usual = trials[-1].wall_seconds if trials else 1
            announce(f"{count} × {binary_size(each)}", (len(fitting) - done) * usual)
            layout = Layout(workers=count)
            slots = place(machine, layout)
            request = Request(
                "probe",
                Cell(layout),
                0,
                slots,
                PROBE_SECONDS,
                1,
                _TIMEOUT_SECONDS,
                stream_bytes=each,
            )
            trials.append(executor.run(request))
            if trials[-1].fatal:
                raise MeasurementError(f"the probe failed: {trials[-1].reason}")
    return summarise_probe(machine, environment, trials, notes)


def _usual_counts(machine: Machine) -> list[int]:
    cores, cpus = max(1, int(machine.usable_cores)), max(1, int(machine.usable_cpus))
    doublings = (2**power for power in range(cores.bit_length()))
    return sorted({*doublings, cores, cpus})


def _usual_sizes(machine: Machine, processes: int) -> list[int]:
    """Go up by fours, and add the size that fits the last cache for one process but not for two."""
    largest = beyond_cache_bytes(machine, processes)
    sizes = {2**power for power in range(19, 31, 2) if 2**power <= largest // 2}
    if machine.caches and (edge := machine.caches[-1].size_bytes * 3 // 4) >= MIN_BYTES:
        sizes = {each for each in sizes if not edge / 1.5 < each < edge * 1.5} | {edge}
    return sorted(sizes | {largest})
