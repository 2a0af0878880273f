"""Runs as `compare` and `history` see them, made from plain numbers."""

import csv
import math
import random
from pathlib import Path

from throughput.analysis.history import history_of, tracks_of
from throughput.analysis.timings import timed_table
from throughput.records.layout import Layout, Variant
from throughput.records.run import ImportedManifest, Reported

MANIFEST = ImportedManifest(1, "2026-01-01T00:00:00+00:00", None, "table.csv", None, None)


def records(times):
    return [
        Reported(Layout.parse(id), Variant(), seconds)
        for id, own in times.items()
        for seconds in own
    ]


def timed(name, times):
    """`times` has each layout's repeats."""
    return timed_table(MANIFEST, records(times), str(name))


def noisy_vm_runs(repeats):
    """Cut the 100 real pairs of trials on unchanged code into runs."""
    with (Path(__file__).parents[1] / "fixtures/noisy-vm.csv").open() as file:
        rows = list(csv.DictReader(file))
    return [
        timed(
            index,
            {
                id: [float(row[f"seconds_per_model_{id}"]) for row in rows[index : index + repeats]]
                for id in ("1x1", "2x1")
            },
        )
        for index in range(0, len(rows) - repeats + 1, repeats)
    ]


def planted(seed, steps=(), creep=1.0, count=522, noise=0.02, step=1.05):
    """Return a time for each run of a simulated history."""
    draw = random.Random(seed)
    return [
        step ** sum(index >= first for first in steps)
        * creep ** (index / (count - 1))
        * math.exp(draw.gauss(0, noise))
        for index in range(count)
    ]


def history(seconds):
    runs = [timed(index, {"1x1": [value]}) for index, value in enumerate(seconds)]
    return history_of(runs, tracks_of(runs))


def planted_in_noisy_vm(repeats, step):
    """Yield the history of each layout with a step at each position, and that position."""
    runs = noisy_vm_runs(repeats)
    for key in runs[0].layouts:
        for first in range(1, len(runs)):
            slowed = []
            for index, run in enumerate(runs):
                factor = step if index >= first else 1
                timing = run.layouts[key]
                seconds = [factor * value for value in timing.seconds.values()]
                slowed.append(timed(index, {timing.id: seconds}))
            yield history_of(slowed, tracks_of(slowed)), first


def is_near(steps, first):
    return any(abs(int(step.run) - first) <= 1 for step in steps)
