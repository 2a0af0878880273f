"""`tune` on SIMULATED machines with 10% noise, and its budget on this real one."""

import subprocess
import sys
import time
from statistics import median
from tempfile import TemporaryDirectory

from common import HERE, THROUGHPUT

sys.path.append(str(HERE.parent / "tests"))
from support.races import BESTS, CPUS, races

print("Simulated. Medians of 30 seeds: share of the best rate (worst seed), with one worker for")
print("each CPU beside it (0% if that doesn't fit), and share of an exhaustive grid's time.")
for best in BESTS:
    for cpus in CPUS:
        tuned, naive, spent = zip(*races(best, cpus, range(30)), strict=True)
        figures = f"{median(tuned):4.0%} ({min(tuned):4.0%})  {naive[0]:4.0%}  {median(spent):5.1%}"
        print(f"{best:>14} {cpus:4} CPUs  {figures}")

for _ in range(int(sys.argv[1]) if sys.argv[1:] else 3):
    with TemporaryDirectory() as folder:
        start = time.perf_counter()
        command = [*THROUGHPUT, "tune", HERE.parent / "experiments/xgb.toml", "--budget", "30s"]
        subprocess.run(command, cwd=folder, check=True, capture_output=True)
        print(f"Real: --budget 30s took {time.perf_counter() - start:.1f} s")
