"""A simulated machine behind the executor protocol, with a known truth and planted causes."""

import math
import random
from dataclasses import dataclass, field
from itertools import islice
from types import SimpleNamespace

from msgspec.structs import replace

import throughput
from throughput import store
from throughput.analysis.summary import summarise
from throughput.analysis.trial_log import TrialLog
from throughput.benchmark.grid_policy import GridPolicy
from throughput.benchmark.trial_loop import OpenRun, run_trials
from throughput.benchmark.tune_policy import TunePolicy
from throughput.experiment.read import resolve
from throughput.experiment.setup import racing_experiment
from throughput.observer import Observer
from throughput.records.experiment import Limits
from throughput.records.machine import Environment, Machine
from throughput.records.run import FORMAT, Manifest
from throughput.records.trial import (
    COPIES,
    MEMORY_LOAD,
    GpuTelemetry,
    Memory,
    Model,
    Telemetry,
    Trial,
    WarmUp,
    WorkerRecord,
)


@dataclass
class World:
    """`beside` is the slowdown next to a machine full of each kind of neighbour.

    With `spells`, it and `bandwidth_processes` hold only now and then, as on a VM: they are the
    mean seconds with and without.
    """

    machine: Machine
    seconds: float = 1.0
    serial_share: float = 0.0
    sibling_gain: float = 1.0
    locked_share: float = 0.0
    outside_cpus: float = 0.0
    beside: dict = field(default_factory=dict)
    steepness: float = 1.0
    bandwidth_processes: float = math.inf
    spells: tuple = ()
    gpu_seconds: float = 0.5
    gpu_busy: float = 1.0
    # How many times as long a card's work takes when several processes take turns on it.
    gpu_switching: float = 1.0
    gpu_fields: dict = field(default_factory=dict)
    worker_bytes: int = 10**8
    gpu_bytes: int = 10**9
    jitter: float = 0.0
    trial_noise: float = 0.0
    # How many times as much of that noise a layout has if its models have several threads.
    threaded_noise: float = 1.0
    drift: float = 0.0
    seed: int = 0
    # Seconds per model by layout id, which replace those that the other fields give.
    timings: dict = field(default_factory=dict)
    # How many times as long a model takes on some CPUs.
    slow_cpus: dict = field(default_factory=dict)
    tells_progress: bool = False
    fails: tuple = ()
    fails_from: int = 0
    now: float = 0.0

    def __post_init__(self):
        self.random = random.Random(self.seed)
        self.phase = self.random.uniform(0, 2 * math.pi)
        self.contended, self.spell_ends = True, -100.0 if self.spells else math.inf

    def true_seconds_per_model(self, layout):
        return self._steady(layout, COPIES, layout.workers)[0] / layout.models_at_once

    def mean_drift(self):
        """Return the factor by which the machine was slow, on average, over the run so far."""
        return math.exp(sum(self._weather(self.now * index / 100) for index in range(100)) / 100)

    def _weather(self, at):
        """Drift with a period of a few minutes, as on a shared host."""
        return self.drift * math.sin(self.phase + at / 40)

    def _steady(self, layout, neighbours, workers):
        """Return one model's latency and CPU seconds, free of noise."""
        if neighbours == COPIES and workers == layout.workers and layout.id in self.timings:
            latency = self.timings[layout.id] * workers
            return latency, latency * layout.threads
        if layout.gpus:
            return self.gpu_seconds * max(1, self._gpu_load(layout)), self.gpu_seconds
        machine, threads = self.machine, min(layout.threads, len(self.machine.cpus))
        demand = workers * threads
        running = min(demand, len(machine.cpus))
        siblings = max(0, running - machine.cores)
        speed = (running - siblings + siblings * self.sibling_gain) / running
        crowding = ((running - threads) / max(1, len(machine.cpus) - threads)) ** self.steepness
        extra = (self.beside.get(neighbours, 1) - 1) * crowding * self.contended
        cpu = self.seconds / speed * (1 + extra)
        latency = cpu * (self.serial_share + (1 - self.serial_share) / threads)
        latency *= max(1, demand / (machine.usable_cpus - self.outside_cpus))
        return max(latency, workers * self.locked_share * self.seconds), cpu

    def _gpu_load(self, layout):
        switching = self.gpu_switching if layout.procs_per_gpu > 1 else 1
        return self.gpu_busy * layout.procs_per_gpu * layout.streams * switching

    def run(self, request):
        layout, count = request.cell.layout, len(request.slots)
        if layout.id in self.fails and request.repeat >= self.fails_from:
            self.now += 1
            return Trial(request, "failed", "planted", timestamp=self.now, wall_seconds=1)
        while self.now > self.spell_ends:
            self.contended = not self.contended
            self.spell_ends += self.random.expovariate(1 / self.spells[not self.contended])
        per_process = 10**10 * min(1, self.bandwidth_processes / count if self.contended else 1)
        load_latency = (
            request.stream_bytes and request.stream_bytes * request.stream_passes / per_process
        )
        if request.kind == "probe":
            latency = cpu = load_latency
        elif request.kind in ("loaded", "spare"):
            neighbours = MEMORY_LOAD if request.kind == "loaded" else COPIES
            latency, cpu = self._steady(layout, neighbours, count)
        else:
            neighbours = COPIES if request.kind in ("layout", "race") else request.kind
            latency, cpu = self._steady(layout, neighbours, 1 if count == 1 else layout.workers)
        noise = self.trial_noise * (self.threaded_noise if layout.threads > 1 else 1)
        factor = math.exp(self._weather(self.now) + self.random.gauss(0, noise))
        latency, cpu = latency * factor, cpu * factor
        models = max(request.models_per_worker, math.ceil(request.seconds / latency))
        seconds = models * latency
        cut = request.cutoff and latency / count > request.cutoff.seconds_per_model
        wall_seconds = (
            0.3 + (1 if request.usual_latency or request.warms_up_once else 2) * latency + seconds
        )
        self.now += wall_seconds
        latencies = [
            latency * self.slow_cpus.get(slot.cpus[0], 1)
            if request.runs_model(index) or request.kind == "probe"
            else load_latency
            for index, slot in enumerate(request.slots)
            for _ in range(request.streams)
        ]
        return Trial(
            request,
            "cut" if cut else "ok",
            timestamp=self.now - seconds / 2,
            wall_seconds=wall_seconds,
            launch_seconds=0.3,
            threads=min(layout.threads, len(self.machine.cpus)),
            workers=()
            if cut
            else tuple(
                self._worker(request, index, own, models) for index, own in enumerate(latencies)
            ),
            estimated_seconds_per_model=latency / count if cut and self.tells_progress else None,
            telemetry=self._telemetry(request, seconds, cpu / latency),
            memory=Memory(10**8 + count * self.worker_bytes, self.worker_bytes),
        )

    def _worker(self, request, number, latency, count):
        times = [latency * (1 + self.random.gauss(0, self.jitter)) for _ in range(count)]
        first = number * count
        models = [
            Model(first + index, index * latency, t, 0.75, {}) for index, t in enumerate(times)
        ]
        slot = request.slots[number // request.streams]
        warm_up = WarmUp(0, latency, 2, 2 * latency, True)
        return WorkerRecord(slot.cpus, slot.gpu, warm_up, count, sum(times), tuple(models))

    def _telemetry(self, request, seconds, busy_each):
        machine, layout, count = self.machine, request.cell.layout, len(request.slots)
        demand = count * min(layout.threads, len(machine.cpus))
        short = max(0, demand - (machine.usable_cpus - self.outside_cpus))
        throttled = max(0, min(demand, len(machine.cpus)) - machine.usable_cpus)
        cards = [
            GpuTelemetry(
                uuid,
                busy_share=min(1, self._gpu_load(layout)),
                memory_bytes=10**8 + self.gpu_bytes * layout.procs_per_gpu,
                memory_before_bytes=10**8,
                watts=200,
                **self.gpu_fields,
            )
            for uuid in dict.fromkeys(slot.gpu for slot in request.slots if slot.gpu)
        ]
        return Telemetry(
            seconds=seconds,
            worker_cpu_seconds=(busy_each * seconds,) * count,
            wait_seconds=short * seconds,
            throttled_seconds=throttled * seconds if machine.quota_cpus else None,
            steal_seconds=0.0,
            other_seconds=min(short, self.outside_cpus) * seconds,
            outside_seconds=self.outside_cpus * seconds,
            gpus=tuple(cards),
        )


def experiment_for(world, blocks, **measure):
    workload = {"kind": "function", "fit": "job.py:fit"}
    document = {"workload": workload, "grid": blocks, "measure": measure}
    return resolve(document, "simulated", world.machine)


def measure(world, experiment, trials=(), invocation=0, most=None):
    """Run the real policy on the simulated machine, stopping after `most` further trials."""
    log = TrialLog(trials, experiment.measure.baseline)
    log.forget_failures()
    new = []
    policy = GridPolicy(experiment.grid, world.machine, log, invocation)
    first_steps = SimpleNamespace(
        steps=lambda: islice(policy.steps(), most), title=policy.title, seconds_left=lambda: 1
    )
    run_trials(first_steps, [OpenRun(world, log, new.append, invocation)], Observer().progress)
    return [*trials, *new]


def manifest_for(world, experiment, **software):
    environment = Environment(
        **{"os": "", "python": "", "packages": {}, "variables": {}} | software
    )
    return Manifest(
        FORMAT, "2026-01-01T00:00:00+00:00", None, world.machine, environment, experiment
    )


def simulate(world, blocks, **options):
    """Return the summary of a whole grid, and its rows by id."""
    experiment = experiment_for(world, blocks, **options)
    summary = summarise(manifest_for(world, experiment), measure(world, experiment), "simulated")
    return summary, {row.id: row for row in summary.layouts}


def stored(folder, world, blocks, label=None, **options):
    """Simulate a grid into a run's folder, and open it."""
    experiment = experiment_for(world, blocks, **options)
    with store.write_run(folder, "simulated", resume=False) as writer:
        writer.begin(replace(manifest_for(world, experiment), label=label))
        writer.append(*measure(world, experiment))
    return throughput.load(folder)


def tune(world, budget_seconds, folder=None, **limits):
    """Race on the simulated machine, perhaps into a run's folder, and return the summary."""
    experiment = racing_experiment(experiment_for(world, [{}]), world.machine)
    log, deadline = TrialLog(), world.now + budget_seconds
    policy = TunePolicy(
        experiment.grid, world.machine, log, lambda: deadline - world.now, limits=Limits(**limits)
    )
    run_trials(policy, [OpenRun(world, log)], Observer().progress)
    manifest = replace(
        manifest_for(world, experiment), budget_seconds=budget_seconds, limits=Limits(**limits)
    )
    if folder:
        with store.write_run(folder, "simulated", resume=False) as writer:
            writer.begin(manifest)
            writer.append(*log.trials)
    return summarise(manifest, log.trials, "simulated")
