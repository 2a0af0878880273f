"""Measure how busy one scheduler and this client keep a user's workers, whose models only sleep.

Busy is the models' own time ÷ (threads × the time from the first model's start to the last's end).
At 64 threads, the peer is `Client.map` of the same sleeps. Larger clusters then find the limit.
"""

import time
from contextlib import contextmanager
from pathlib import Path
from tempfile import TemporaryDirectory

import click
import psutil
from support.clusters import running_cluster

import throughput
from benchmarks.common.options import BenchmarkCommand, names_argument, pairs_option
from benchmarks.common.pairs import ratio_in_pairs

WORKERS = 4
MODEL_SECONDS = 1
PAIRED_THREADS = 64
# For each count of threads in the cluster, how many models each thread runs.
WAVES = {PAIRED_THREADS: 20, 256: 10, 512: 10, 1024: 10}
JOB = """
import time
def fit(job):
    start = time.time()
    time.sleep(job.params["seconds"])
    return start
"""


@click.command(cls=BenchmarkCommand, help=__doc__)
@names_argument("thread_counts", WAVES)
@pairs_option(3)
def command(thread_counts, pairs):
    for threads in thread_counts or WAVES:
        with cluster_of(threads) as cluster:
            if threads == PAIRED_THREADS:
                compare_with_map(cluster, threads, pairs)
            else:
                busy_in_sweep(cluster, threads)


@contextmanager
def cluster_of(threads):
    workers = {str(number): {"threads": threads // WORKERS} for number in range(WORKERS)}
    with TemporaryDirectory() as folder, running_cluster(Path(folder), **workers) as cluster:
        yield cluster


def compare_with_map(cluster, threads, pairs):
    ratio = ratio_in_pairs(
        lambda: busy_in_sweep(cluster, threads), lambda: busy_in_map(cluster, threads), pairs
    )
    print(f"Busy ÷ Client.map's: {ratio}")


def busy_in_sweep(cluster, threads):
    """Run a sweep, print its figures, and return the share of the time that it kept busy."""
    models = threads * WAVES[threads]
    client = psutil.Process()
    scheduler = cluster.processes["scheduler"]
    with TemporaryDirectory() as folder:
        job = Path(folder, "job.py")
        job.write_text(JOB)
        workload = {"kind": "function", "fit": f"{job}:fit", "params": {"seconds": MODEL_SECONDS}}
        experiment = {"workload": workload, "sweep": {"models": models}}

        client_before = cpu_seconds(client)
        scheduler_before = cpu_seconds(scheduler)
        start = time.monotonic()
        result = throughput.sweep(experiment, out=Path(folder, "run"), scheduler=cluster.file)
        busy_with_start_up = WAVES[threads] * MODEL_SECONDS / (time.monotonic() - start)

    client_cost = (cpu_seconds(client) - client_before) / models
    scheduler_cost = (cpu_seconds(scheduler) - scheduler_before) / models
    starts = [row.score for row in result._summary.candidates]  # A model's score is its start.
    busy = busy_share(starts, threads)
    print(
        f"{threads:,} threads: {busy:.1%} busy, {busy_with_start_up:.1%} with start-up; a model "
        f"costs the client {client_cost * 1e3:.1f} ms and the scheduler "
        f"{scheduler_cost * 1e3:.1f} ms"
    )
    return busy


def busy_in_map(cluster, threads):
    def nap(_):
        start = time.time()
        time.sleep(MODEL_SECONDS)
        return start

    futures = cluster.client.map(nap, range(threads * WAVES[threads]), pure=False)
    return busy_share(cluster.client.gather(futures), threads)


def busy_share(starts, threads):
    elapsed = max(starts) + MODEL_SECONDS - min(starts)
    return len(starts) * MODEL_SECONDS / threads / elapsed


def cpu_seconds(process):
    times = process.cpu_times()
    return times.user + times.system
