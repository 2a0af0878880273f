"""Simulated machines with a known best layout, and how near `tune` comes to it."""

from dataclasses import replace
from typing import NamedTuple

from support.machines import machine
from support.simulation import World, experiment_for, measure, tune

from throughput.records.layout import Layout
from throughput.records.trial import COPIES

CPUS = (8, 32, 72, 192)
BESTS = ("all workers", "fewer workers", "a mix", "a GPU")


class Outcome(NamedTuple):
    """Shares of the best rate, and of the time of an exhaustive grid."""

    tuned: float
    worker_per_cpu: float
    time: float


def world_for(best, cpus):
    cores = cpus // 2
    world = World(
        machine(cores, siblings=2, sockets=2, gpus=2 * (best == "a GPU")),
        seconds=0.4,
        serial_share=0.2,
        sibling_gain=0.3,
        jitter=0.1,
        trial_noise=0.1,
    )
    if best == "fewer workers":
        return replace(world, beside={COPIES: 6}, steepness=3)
    if best == "a mix":
        return replace(world, worker_bytes=int(0.85 * 256e9 / max(2, cpus // 6)), serial_share=0.05)
    return replace(world, gpu_seconds=0.3 / cores, gpu_busy=0.4) if best == "a GPU" else world


def races(best, cpus, seeds):
    """Give `tune` a tenth of the time of a grid of every layout that fits the CPUs."""
    world = world_for(best, cpus)
    blocks = [{"threads": t, "workers": list(range(1, cpus // t + 1))} for t in range(1, cpus + 1)]
    blocks += [{"gpus": [1, 2], "procs_per_gpu": [1, 2, 4, 8]}] * (best == "a GPU")
    fit = 0.9 * world.machine.available_bytes // world.worker_bytes
    layouts = [c.layout for c in experiment_for(world, blocks).cells if c.layout.workers <= fit]
    fastest = min(map(world.true_seconds_per_model, layouts))
    if cpus <= 32:
        measure(world, experiment_for(world, blocks))
    # A larger grid is not run here. It takes longer than three bare windows of each layout.
    exhaustive = world.now or 3 * 1.5 * len(layouts)
    naive = fastest / world.true_seconds_per_model(Layout(cpus)) if cpus <= fit else 0
    for seed in seeds:
        fresh = replace(world, seed=seed, now=0.0)
        chosen = Layout.parse(tune(fresh, min(120, 0.095 * exhaustive)).best[0].id)
        yield Outcome(fastest / world.true_seconds_per_model(chosen), naive, fresh.now / exhaustive)
