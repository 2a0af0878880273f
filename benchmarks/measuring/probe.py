"""Compare the bandwidth probe with a C triad loop, on arrays far beyond the cache."""

import shutil
import subprocess
from functools import partial
from pathlib import Path
from tempfile import TemporaryDirectory

import click

from benchmarks.common.machine import MACHINE, trial_runner
from benchmarks.common.options import pairs_option
from benchmarks.common.pairs import ratio_in_pairs
from benchmarks.common.processes import THROUGHPUT, run_timed
from benchmarks.common.skipping import skip_benchmark
from throughput.analysis.bandwidth import bytes_per_second
from throughput.benchmark.requests import PROBE_SECONDS, beyond_cache_bytes

TRIAD_SOURCE = Path(__file__).with_name("triad.c")
TRIAD_SECONDS = 1


@click.command(help=__doc__)
@pairs_option(10)
def command(pairs):
    for tool in ("cc", "taskset"):
        if not shutil.which(tool):
            skip_benchmark(f"{tool} is not installed")
    array_bytes = beyond_cache_bytes(MACHINE, 2)

    with TemporaryDirectory() as folder, trial_runner(None, ["1x1"]) as run_trial:
        program = Path(folder, "triad")
        run_timed(["cc", "-O3", "-march=native", TRIAD_SOURCE, "-o", program])
        for processes in (1, 2):
            probe = partial(probe_bandwidth, run_trial, processes, array_bytes)
            triad = partial(triad_bandwidth, program, processes, array_bytes)
            ratio = ratio_in_pairs(probe, triad, pairs)
            mebibytes = array_bytes / 2**20
            print(f"{processes} × {mebibytes:.0f} MiB, the probe's bandwidth ÷ C's: {ratio}")

    print(f"`throughput probe` took {run_timed([*THROUGHPUT, 'probe']).seconds:.1f} s")


def probe_bandwidth(run_trial, processes, array_bytes):
    trial = run_trial(f"{processes}x1", PROBE_SECONDS, "probe", stream_bytes=array_bytes)
    return bytes_per_second(trial)


def triad_bandwidth(program, processes, array_bytes):
    """Return the bytes a second that some copies of the C loop move together, each on one CPU."""
    triad = [program, str(array_bytes), str(TRIAD_SECONDS)]
    running = [
        subprocess.Popen(["taskset", "-c", str(cpu), *triad], stdout=subprocess.PIPE)
        for cpu in MACHINE.cpu_ids[:processes]
    ]
    return sum(float(process.communicate()[0]) for process in running)
