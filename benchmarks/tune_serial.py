"""Which layout `tune --budget 30s` names for serial work. Usage: tune_serial.py [RUNS] [busy]"""

import json
import subprocess
import sys
import time
from collections import Counter
from contextlib import nullcontext
from pathlib import Path
from tempfile import TemporaryDirectory

from common import HERE, THROUGHPUT, busy_loops

EXPERIMENT = f'[workload]\nkind = "function"\nfit = "{HERE.as_posix()}/planted.py:serial"\n'


def tuned():
    with TemporaryDirectory() as folder:
        Path(folder, "experiment.toml").write_text(EXPERIMENT)
        command = [*THROUGHPUT, "tune", "--budget", "30s", "--json", "--dashboard", "off"]
        start = time.perf_counter()
        done = subprocess.run(command, cwd=folder, check=True, capture_output=True)
        seconds = time.perf_counter() - start
    summary = json.loads(done.stdout)
    boosts = {row["id"]: round(row["boost"], 2) for row in summary["layouts"] if row["boost"]}
    print(f"{summary['best'][0]['id']} in {seconds:.0f} s, of {boosts}", flush=True)
    return summary["best"][0]["id"]


with busy_loops() if "busy" in sys.argv else nullcontext():
    print(dict(Counter(tuned() for _ in range(int(sys.argv[1]) if sys.argv[1:] else 20))))
