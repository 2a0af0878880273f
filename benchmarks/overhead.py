"""The harness, telemetry included, against bare multiprocessing on the same models and CPUs."""

import multiprocessing
import os
import time
from pathlib import Path
from statistics import median
from tempfile import TemporaryDirectory

from common import HERE, MACHINE, ratio_in_pairs, trials
from msgspec.structs import replace

from throughput.data.dataset import Dataset
from throughput.data.encode import encode
from throughput.data.load import load_table
from throughput.records.experiment import DataSpec, XgboostSpec
from throughput.workloads.base import Job
from throughput.workloads.loader import WorkloadLoader

# Many short pairs, because a shared machine drifts by more than the difference being measured.
SECONDS, PAIRS = 1, 40
# Rows and rounds that make a model of about 20 ms and one of about 300 ms.
SIZES = [(4000, 6), (100_000, 40)]


def bare_worker(loader, cpu, barrier, rates):
    os.sched_setaffinity(0, [cpu])
    fit = loader.load().prepare(Job(0, 1, "cpu", {}), Dataset.open(loader.data))
    fit(0), fit(1)
    barrier.wait()
    start, models = time.perf_counter(), 0
    while (elapsed := time.perf_counter() - start) < SECONDS:
        fit(models)
        models += 1
    rates.put(models / elapsed)
    while True:  # Until the other has finished too.
        fit(0)


def bare_seconds_per_model(loader):
    context = multiprocessing.get_context("forkserver")
    barrier, rates = context.Barrier(2), context.SimpleQueue()
    workers = [
        context.Process(target=bare_worker, args=(loader, cpu, barrier, rates))
        for cpu in MACHINE.cpu_ids[:2]
    ]
    for worker in workers:
        worker.start()
    total = sum(rates.get() for _ in workers)
    for worker in workers:
        worker.kill()
        worker.join()
    return 1 / total


def compare(loader):
    with trials(loader, ["2x1"]) as run:
        latency = 2 * run("2x1", SECONDS).seconds_per_model
        ratio = ratio_in_pairs(
            lambda: run("2x1", SECONDS).seconds_per_model,
            lambda: bare_seconds_per_model(loader),
            PAIRS,
        )
    print(f"{latency * 1e3:.0f} ms models, seconds per model ÷ bare processes': {ratio}")


def change_layouts(loader):
    ids = ["1x1", "2x1", "1x2", "4x1", "8x1"]
    with trials(loader, ids) as run:
        done = [(id, run(id, 0.1)) for _ in range(3) for id in ids]
    for id in ids:
        own = [trial for layout, trial in done if layout == id]
        seconds = median(trial.launch_seconds for trial in own)
        megabytes = max(trial.memory.peak_bytes for trial in own) / 1e6
        print(f"changing to {id}: {seconds:.2f} s, holding {megabytes:.0f} MB")


if __name__ == "__main__":
    os.environ |= {"OMP_NUM_THREADS": "1", "OPENBLAS_NUM_THREADS": "1"}
    multiprocessing.set_forkserver_preload(["throughput.workloads.boosting"])
    flights = encode(load_table(DataSpec(), HERE, MACHINE.available_bytes), DataSpec())
    with TemporaryDirectory() as folder:
        loader = WorkloadLoader(XgboostSpec(), HERE, data=Path(folder, "data"))
        for rows, rounds in SIZES:
            flights.shuffled(rows).save(loader.data)
            compare(replace(loader, spec=XgboostSpec(rounds)))
        change_layouts(loader)
