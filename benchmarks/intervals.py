"""How often 95% intervals hold the truth under the stopping rule. The machines are simulated.

Usage: intervals.py [INTERVALS [GRID...]], where a GRID is from 0 to 3.
"""

import sys
from dataclasses import replace
from statistics import fmean

from common import HERE

sys.path.append(str(HERE.parent / "tests"))
from support.machines import machine
from support.simulation import World, simulate

LARGE = [{"workers": [9, 18, 36, 72]}, {"threads": [9, 36]}, {"workers": 18, "threads": 2}]
# Cores, blocks, and how many times as noisy the layouts with several threads are.
GRIDS = [
    (2, [{"workers": 2}], 1),
    (2, [{"workers": [2, 4]}, {"threads": 2}], 1),
    (36, LARGE, 1),
    (36, LARGE, 3),
]

for cores, blocks, threaded_noise in [GRIDS[int(number)] for number in sys.argv[2:]] or GRIDS:
    hardware = machine(cores, siblings=1 + (cores > 2))
    for noise, drift in ((0.01, 0), (0.03, 0), (0.05, 0.15), (0.1, 0.15)):
        boosts, seconds, times = [], [], []
        # Each grid gives about this many intervals.
        while len(boosts) < (int(sys.argv[1]) if sys.argv[1:] else 1000):
            seed = len(seconds)
            options = {"trial_noise": noise, "jitter": noise, "drift": drift, "seed": seed}
            world = World(
                hardware,
                serial_share=0.3,
                sibling_gain=0.25,
                threaded_noise=threaded_noise,
                **options,
            )
            fixed = replace(world)
            for row in simulate(world, blocks, bandwidth=False)[0].layouts:
                truth = world.true_seconds_per_model(row.layout)
                if row.bound:
                    continue
                low, high = row.seconds_per_model_interval
                seconds.append(low <= truth * world.mean_drift() <= high)
                if row.id != "1x1":
                    boosts.append(row.boost_interval[0] <= 1 / truth <= row.boost_interval[1])
            if len(times) < 10:
                simulate(fixed, blocks, bandwidth=False, precision=0)
                times.append(world.now / fixed.now)
        print(
            f"{cores} cores, {len(blocks)} blocks, {noise:.0%} noise, {drift:.0%} drift: "
            f"boosts {fmean(boosts):.1%}, seconds {fmean(seconds):.1%}, "
            f"in {fmean(times):.2f} of the time of precision = 0",
            flush=True,
        )
