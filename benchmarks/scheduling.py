"""What the search engine loses against a perfect schedule. Usage: scheduling.py [DURATIONS.csv]

The file has a header and one duration a line. Without it, durations are drawn from a lognormal.
"""

import random
import sys
import time
from concurrent.futures import ProcessPoolExecutor
from pathlib import Path

import psutil
from common import MACHINE, ratio_in_pairs

from throughput.analysis.candidates import Candidates
from throughput.records.experiment import FunctionSpec, SweepSection
from throughput.records.layout import Layout
from throughput.search.callers.sweeps.indexed import IndexedModels, indexed_source
from throughput.search.engine.backends.local import LocalBackend
from throughput.search.engine.dispatcher import Dispatcher
from throughput.search.engine.progress import Progress
from throughput.state.settings import Settings
from throughput.workloads.loader import WorkloadLoader


def sweep(fit, models, workers):
    """Return the seconds after start-up, the forecast at a tenth, and the growth in memory."""
    import cloudpickle

    loader = WorkloadLoader(FunctionSpec("fit"), Path(), cloudpickle.dumps(fit))
    source, layout = indexed_source(Candidates(SweepSection(models=models))), Layout(workers)
    progress, marks = Progress(), []

    class Timed(LocalBackend):
        def start(self):
            super().start()
            marks.append(family_bytes())
            progress.started = time.monotonic()

        def close(self):
            marks.extend([time.monotonic() - progress.started, family_bytes()])
            super().close()

    trainer = IndexedModels(loader)
    trainer.settings = Settings()
    Dispatcher(source, lambda _: None, progress).run(Timed(MACHINE, layout, trainer))
    before, seconds, after = marks
    return seconds, progress.first_forecast_seconds, after - before


def family_bytes():
    me = psutil.Process()
    return sum(process.memory_info().rss for process in (me, *me.children(recursive=True)))


def bare_seconds(durations, workers):
    with ProcessPoolExecutor(workers) as pool:
        list(pool.map(time.sleep, [0.1] * workers))
        start = time.monotonic()
        list(pool.map(time.sleep, durations))
        return time.monotonic() - start


if __name__ == "__main__":
    draw = random.Random(0)
    durations = [draw.lognormvariate(0, 0.8) for _ in range(1000)]
    if sys.argv[1:]:
        durations = [float(line) for line in Path(sys.argv[1]).read_text().split()[1:]]
    for workers, perfect in ((2, 15), (2, 30), (2, 60)):
        scaled = [duration * perfect * workers / sum(durations) for duration in durations]
        runs = []

        def ours(scaled=scaled, workers=workers, runs=runs):
            runs.append(sweep(lambda job: time.sleep(scaled[job.index]), len(scaled), workers))
            return runs[-1][0]

        ratio = ratio_in_pairs(ours, lambda s=scaled, w=workers: bare_seconds(s, w), 3)
        over = ", ".join(f"{seconds / perfect - 1:.1%}" for seconds, _, _ in runs)
        error = max(abs(forecast / seconds - 1) for seconds, forecast, _ in runs)
        print(f"In {perfect} s: {over} over perfect; forecast at worst {error:.1%} off")
        print(f"  time ÷ a bare process pool's: {ratio}", flush=True)
    for models in (10_000, 100_000):
        seconds, _, growth = sweep(lambda job: 0, models, 2)
        print(
            f"{models:,} empty models: {seconds / models * 1e3:.3f} ms each, {growth / 1e6:+.0f} MB"
        )
