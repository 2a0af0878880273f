"""Measure what the search engine loses against a perfect schedule, with models that only sleep.

\b
sleeping  1,000 models, scaled to a perfect time of 15, 30 and 60 s, against a bare process pool
empty     the time and the memory of 10,000 and 100,000 models that do nothing
"""

import random
import time
from concurrent.futures import ProcessPoolExecutor
from pathlib import Path
from typing import NamedTuple

import click
import cloudpickle
import psutil

from benchmarks.common.machine import MACHINE
from benchmarks.common.options import BenchmarkCommand, CommaSeparated, names_argument, pairs_option
from benchmarks.common.pairs import ratio_in_pairs
from throughput.analysis.candidates import Candidates
from throughput.records.experiment import FunctionSpec, SweepSection
from throughput.records.layout import Layout
from throughput.search.callers.sweeps.indexed import IndexedModels, indexed_source
from throughput.search.engine.backends.local import LocalBackend
from throughput.search.engine.dispatcher import Dispatcher
from throughput.search.engine.progress import Progress
from throughput.state.settings import Settings
from throughput.workloads.loader import WorkloadLoader

PARTS = ("sleeping", "empty")
WORKERS = 2


class Sweep(NamedTuple):
    """A sweep's seconds after start-up, their forecast at a tenth, and its growth in memory."""

    seconds: float
    forecast_seconds: float
    growth_bytes: int


@click.command(cls=BenchmarkCommand, help=__doc__)
@names_argument("parts", PARTS)
@pairs_option(3)
@click.option(
    "--durations",
    "durations_file",
    type=click.Path(exists=True, dir_okay=False, path_type=Path),
    help="A file with a header and one duration a line. Without it they are from a lognormal.",
)
@click.option(
    "--seconds",
    "perfect_times",
    type=CommaSeparated(click.IntRange(1)),
    default="15,30,60",
    show_default=True,
    help="The perfect times that the durations are scaled to.",
)
def command(parts, pairs, durations_file, perfect_times):
    parts = parts or PARTS
    if "sleeping" in parts:
        durations = read_or_draw_durations(durations_file)
        for perfect_seconds in perfect_times:
            compare(durations, perfect_seconds, pairs)

    if "empty" in parts:
        for models in (10_000, 100_000):
            sweep = run_sweep(lambda job: 0, models)
            print(
                f"{models:,} empty models: {sweep.seconds / models * 1e3:.3f} ms each, "
                f"{sweep.growth_bytes / 1e6:+.0f} MB"
            )


def read_or_draw_durations(file):
    if file:
        _header, *lines = file.read_text().split()
        return [float(line) for line in lines]
    generator = random.Random(0)
    return [generator.lognormvariate(0, 0.8) for _ in range(1000)]


def compare(durations, perfect_seconds, pairs):
    total = sum(durations)
    scaled = [duration * perfect_seconds * WORKERS / total for duration in durations]
    sweeps = []

    def our_seconds():
        sweeps.append(run_sweep(lambda job: time.sleep(scaled[job.index]), len(scaled)))
        return sweeps[-1].seconds

    ratio = ratio_in_pairs(our_seconds, lambda: bare_seconds(scaled), pairs)
    over = ", ".join(f"{sweep.seconds / perfect_seconds - 1:.1%}" for sweep in sweeps)
    error = max(abs(sweep.forecast_seconds / sweep.seconds - 1) for sweep in sweeps)
    print(f"In {perfect_seconds} s: {over} over perfect; forecast at worst {error:.1%} off")
    print(f"  time ÷ a bare process pool's: {ratio}")


def run_sweep(fit, models):
    loader = WorkloadLoader(FunctionSpec("fit"), Path(), cloudpickle.dumps(fit))
    source = indexed_source(Candidates(SweepSection(models=models)))
    progress = Progress()

    class TimedBackend(LocalBackend):
        """Measures from the end of its start-up to the start of its closing."""

        def start(self):
            super().start()
            self.bytes_at_start = family_bytes()
            progress.started = time.monotonic()

        def close(self):
            self.seconds_at_close = time.monotonic() - progress.started
            self.bytes_at_close = family_bytes()
            super().close()

    trainer = IndexedModels(loader)
    trainer.settings = Settings()
    backend = TimedBackend(MACHINE, Layout(WORKERS), trainer)
    Dispatcher(source, lambda _: None, progress).run(backend)

    growth_bytes = backend.bytes_at_close - backend.bytes_at_start
    return Sweep(backend.seconds_at_close, progress.first_forecast_seconds, growth_bytes)


def family_bytes():
    """Return the resident bytes of this process and all of its children."""
    caller = psutil.Process()
    return sum(process.memory_info().rss for process in (caller, *caller.children(recursive=True)))


def bare_seconds(durations):
    with ProcessPoolExecutor(WORKERS) as pool:
        list(pool.map(time.sleep, [0.1] * WORKERS))  # This starts the workers.
        start = time.monotonic()
        list(pool.map(time.sleep, durations))
        return time.monotonic() - start
