"""How busy one scheduler and this client keep a user's workers, whose models only sleep.

Busy is the models' own time ÷ (threads × the time from the first model's start to the last's end).
The peer is `Client.map` of the same sleeps. Larger clusters then find the limit.
"""

import sys
import time
from pathlib import Path
from tempfile import TemporaryDirectory

import psutil
from common import HERE, ratio_in_pairs

sys.path.append(str(HERE.parent / "tests"))
from support.clusters import running_cluster

import throughput

WORKERS, WAVES = 4, 20
JOB = """
import time
def fit(job):
    start = time.time()
    time.sleep(job.params["seconds"])
    return start
"""


def busy_share(starts, seconds, threads):
    return len(starts) * seconds / threads / (max(starts) + seconds - min(starts))


def sweep(cluster, seconds, threads, waves=WAVES):
    """Return the busy share, that of the whole call, and the CPU seconds that a model cost."""
    models, processes = threads * waves, [psutil.Process(), cluster.processes["scheduler"]]
    with TemporaryDirectory() as folder:
        (job := Path(folder, "job.py")).write_text(JOB)
        workload = {"kind": "function", "fit": f"{job}:fit", "params": {"seconds": seconds}}
        experiment = {"workload": workload, "sweep": {"models": models}}
        before, start = [sum(process.cpu_times()[:2]) for process in processes], time.monotonic()
        result = throughput.sweep(experiment, out=Path(folder, "run"), scheduler=cluster.file)
        whole = waves * seconds / (time.monotonic() - start)
    costs = [(sum(p.cpu_times()[:2]) - b) / models for p, b in zip(processes, before, strict=True)]
    return (
        busy_share([row.score for row in result._summary.candidates], seconds, threads),
        whole,
        costs,
    )


def mapped(cluster, seconds, threads):
    def nap(_):
        start = time.time()
        time.sleep(seconds)
        return start

    starts = cluster.client.gather(cluster.client.map(nap, range(threads * WAVES), pure=False))
    return busy_share(starts, seconds, threads)


def cluster_of(folder, threads):
    workers = {str(number): {"threads": threads // WORKERS} for number in range(WORKERS)}
    return running_cluster(Path(folder), **workers)


def describe(threads, busy, whole, costs):
    print(
        f"{threads:,} threads: {busy:.1%} busy, {whole:.1%} with start-up; a model costs the "
        f"client {costs[0] * 1e3:.1f} ms and the scheduler {costs[1] * 1e3:.1f} ms",
        flush=True,
    )


if __name__ == "__main__":
    with TemporaryDirectory() as folder, cluster_of(folder, 64) as cluster:

        def ours():
            describe(64, *(figures := sweep(cluster, 1, 64)))
            return figures[0]

        print("Busy ÷ Client.map's:", ratio_in_pairs(ours, lambda: mapped(cluster, 1, 64), 3))
    for threads in (256, 512, 1024):
        with TemporaryDirectory() as folder, cluster_of(folder, threads) as cluster:
            describe(threads, *sweep(cluster, 1, threads, waves=10))
