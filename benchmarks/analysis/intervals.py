"""Count how often 95% intervals hold the truth under the stopping rule, on simulated machines.

\b
one      one layout and the baseline, on 2 cores
three    three layouts and the baseline, on 2 cores
seven    seven layouts and the baseline, on 36 cores
threads  the same, where threads are three times as noisy
"""

from dataclasses import replace
from statistics import fmean
from typing import NamedTuple

import click
from support.machines import machine
from support.simulation import World, simulate

from benchmarks.common.options import BenchmarkCommand, count_option, names_argument


class Grid(NamedTuple):
    """`threaded_noise` is how many times as noisy the layouts with several threads are."""

    cores: int
    cpus_per_core: int
    blocks: list[dict]
    threaded_noise: int = 1


LARGE_BLOCKS = [{"workers": [9, 18, 36, 72]}, {"threads": [9, 36]}, {"workers": 18, "threads": 2}]
GRIDS = {
    "one": Grid(2, 1, [{"workers": 2}]),
    "three": Grid(2, 1, [{"workers": [2, 4]}, {"threads": 2}]),
    "seven": Grid(36, 2, LARGE_BLOCKS),
    "threads": Grid(36, 2, LARGE_BLOCKS, threaded_noise=3),
}
NOISES_AND_DRIFTS = ((0.01, 0), (0.03, 0), (0.05, 0.15), (0.1, 0.15))
# This many runs are repeated with `precision = 0`, to compare their times.
TIMED_RUNS = 10


@click.command(cls=BenchmarkCommand, help=__doc__)
@names_argument("grids", GRIDS)
@count_option("--intervals", 1000, "The least count of boosts' intervals at each level of noise.")
def command(grids, intervals):
    for name in grids or GRIDS:
        for noise, drift in NOISES_AND_DRIFTS:
            report_coverage(name, noise, drift, intervals)


def report_coverage(name, noise, drift, intervals):
    grid = GRIDS[name]
    hardware = machine(grid.cores, siblings=grid.cpus_per_core)
    boosts_held = []
    seconds_held = []
    time_ratios = []
    while len(boosts_held) < intervals:
        world = World(
            hardware,
            serial_share=0.3,
            sibling_gain=0.25,
            threaded_noise=grid.threaded_noise,
            trial_noise=noise,
            jitter=noise,
            drift=drift,
            seed=len(seconds_held),
        )
        unused_world = replace(world)

        for row in simulate(world, grid.blocks, bandwidth=False)[0].layouts:
            true_seconds = world.true_seconds_per_model(row.layout)
            if row.bound:
                continue
            low, high = row.seconds_per_model_interval
            seconds_held.append(low <= true_seconds * world.mean_drift() <= high)
            if row.id != "1x1":
                low, high = row.boost_interval
                boosts_held.append(low <= 1 / true_seconds <= high)

        if len(time_ratios) < TIMED_RUNS:
            simulate(unused_world, grid.blocks, bandwidth=False, precision=0)
            time_ratios.append(world.now / unused_world.now)

    print(
        f"{name}, {noise:.0%} noise, {drift:.0%} drift: "
        f"boosts {fmean(boosts_held):.1%}, seconds {fmean(seconds_held):.1%}, "
        f"in {fmean(time_ratios):.2f} of the time of precision = 0"
    )
