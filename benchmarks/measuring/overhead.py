"""Time trials, telemetry included, against bare multiprocessing on the same models and CPUs.

There are many short pairs, because a shared machine drifts by more than the difference.

\b
short    xgboost models of about 20 ms
long     xgboost models of about 300 ms
layouts  the time that a change of layout takes
"""

import multiprocessing
import os
import time
from pathlib import Path
from statistics import median
from tempfile import TemporaryDirectory

import click
from msgspec.structs import replace

from benchmarks.common.machine import MACHINE, trial_runner
from benchmarks.common.options import BenchmarkCommand, names_argument, pairs_option
from benchmarks.common.pairs import ratio_in_pairs
from benchmarks.common.processes import ROOT
from throughput.data.dataset import Dataset
from throughput.data.encode import encode
from throughput.data.load import load_table
from throughput.records.experiment import DataSpec, XgboostSpec
from throughput.workloads.base import Job
from throughput.workloads.loader import WorkloadLoader

WINDOW_SECONDS = 1
# The flights that each part trains on, and the rounds of those that are compared.
ROWS = {"short": 4000, "long": 100_000, "layouts": 100_000}
ROUNDS = {"short": 6, "long": 40}
LAYOUTS = ["1x1", "2x1", "1x2", "4x1", "8x1"]
LAYOUT_REPEATS = 3


@click.command(cls=BenchmarkCommand, help=__doc__)
@names_argument("parts", ROWS)
@pairs_option(40)
def command(parts, pairs):
    os.environ |= {"OMP_NUM_THREADS": "1", "OPENBLAS_NUM_THREADS": "1"}
    multiprocessing.set_forkserver_preload(["throughput.workloads.boosting"])
    flights = encode(load_table(DataSpec(), ROOT, MACHINE.available_bytes), DataSpec())

    with TemporaryDirectory() as folder:
        loader = WorkloadLoader(XgboostSpec(), Path(folder), data=Path(folder, "data"))
        for part in parts or ROWS:
            flights.shuffled(ROWS[part]).save(loader.data)
            if part == "layouts":
                change_layouts(loader)
            else:
                compare(replace(loader, spec=XgboostSpec(ROUNDS[part])), pairs)


def compare(loader, pairs):
    with trial_runner(loader, ["2x1"]) as run_trial:

        def our_seconds_per_model():
            return run_trial("2x1", WINDOW_SECONDS).seconds_per_model

        latency = 2 * our_seconds_per_model()
        ratio = ratio_in_pairs(our_seconds_per_model, lambda: bare_seconds_per_model(loader), pairs)
    print(f"{latency * 1e3:.0f} ms models, seconds per model ÷ bare processes': {ratio}")


def bare_seconds_per_model(loader):
    context = multiprocessing.get_context("forkserver")
    barrier = context.Barrier(2)
    rates = context.SimpleQueue()
    workers = [
        context.Process(target=bare_worker, args=(loader, cpu, barrier, rates))
        for cpu in MACHINE.cpu_ids[:2]
    ]
    for worker in workers:
        worker.start()
    total_rate = sum(rates.get() for _ in workers)

    for worker in workers:
        worker.kill()
        worker.join()
    return 1 / total_rate


def bare_worker(loader, cpu, barrier, rates):
    """Warm up, train for one window, and put the models a second on the queue `rates`."""
    os.sched_setaffinity(0, [cpu])
    fit = loader.load().prepare(Job(0, 1, "cpu", {}), Dataset.open(loader.data))
    fit(0)
    fit(1)
    barrier.wait()

    models = 0
    start = time.perf_counter()
    while (elapsed := time.perf_counter() - start) < WINDOW_SECONDS:
        fit(models)
        models += 1
    rates.put(models / elapsed)

    while True:  # Until the other has finished too.
        fit(0)


def change_layouts(loader):
    trials_by_layout = {layout: [] for layout in LAYOUTS}
    with trial_runner(loader, LAYOUTS) as run_trial:
        for _ in range(LAYOUT_REPEATS):
            for layout, trials in trials_by_layout.items():
                trials.append(run_trial(layout, 0.1))

    for layout, trials in trials_by_layout.items():
        seconds = median(trial.launch_seconds for trial in trials)
        megabytes = max(trial.memory.peak_bytes for trial in trials) / 1e6
        print(f"changing to {layout}: {seconds:.2f} s, holding {megabytes:.0f} MB")
