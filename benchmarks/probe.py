"""The bandwidth probe against a C triad loop, on arrays far beyond the cache."""

import subprocess
import time
from pathlib import Path
from tempfile import TemporaryDirectory

from common import HERE, MACHINE, THROUGHPUT, ratio_in_pairs, trials

from throughput.analysis.bandwidth import bytes_per_second
from throughput.benchmark.requests import PROBE_SECONDS, beyond_cache_bytes

SIZE = beyond_cache_bytes(MACHINE, 2)


def triad(program, processes):
    commands = [["taskset", "-c", str(cpu), program, str(SIZE), "1"] for cpu in MACHINE.cpu_ids]
    running = [
        subprocess.Popen(process, stdout=subprocess.PIPE) for process in commands[:processes]
    ]
    return sum(float(process.communicate()[0]) for process in running)


with TemporaryDirectory() as folder, trials(None, ["1x1"]) as run:
    program = Path(folder, "triad")
    subprocess.run(["cc", "-O3", "-march=native", HERE / "triad.c", "-o", program], check=True)
    for count in (1, 2):
        ratio = ratio_in_pairs(
            lambda n=count: bytes_per_second(
                run(f"{n}x1", PROBE_SECONDS, "probe", stream_bytes=SIZE)
            ),
            lambda n=count: triad(program, n),
            pairs=10,
        )
        print(f"{count} × {SIZE / 2**20:.0f} MiB, the probe's bandwidth ÷ C's: {ratio}")

start = time.perf_counter()
subprocess.run([*THROUGHPUT, "probe"], check=True, capture_output=True)
print(f"`throughput probe` took {time.perf_counter() - start:.1f} s")
