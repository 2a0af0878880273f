"""How often a planted cause is named, on real processes. Usage: causes.py [RUNS] [CASE...]"""

import sys
from collections import Counter
from contextlib import nullcontext
from tempfile import TemporaryDirectory

from common import HERE, MACHINE, busy_loops

import throughput


def planted(name, **params):
    setup = {"setup": f"{HERE}/planted.py:arrays"} if params else {}
    return {"kind": "function", "fit": f"{HERE}/planted.py:{name}", "params": params} | setup


FULL, DOUBLE, THREADS = {"workers": "cores"}, {"workers": "2*cpus"}, {"threads": 2}
# One copy of this many MiB fits in what other tenants leave of the last cache, and two don't.
CACHED = MACHINE.caches[-1].size_bytes // 2**21 - 1
XGBOOST = {"kind": "xgboost", "rounds": 5}
# For each case: the workload, what runs beside it, and the blocks with the limit each should get.
CASES = {
    "compute": (
        planted("compute"),
        nullcontext,
        [(FULL, "none"), (DOUBLE, "oversubscription"), (THREADS, "threading-overhead")],
    ),
    "sleep": (planted("sleep"), nullcontext, [(FULL, "none")]),
    "lock": (planted("locked"), nullcontext, [(FULL, "waiting")]),
    "stream": (planted("stream", mebibytes=480), nullcontext, [(FULL, "memory-bandwidth")]),
    "cache": (planted("stream", mebibytes=CACHED), nullcontext, [(FULL, "shared-cache")]),
    "xgboost": (XGBOOST, nullcontext, [({"workers": 2, "threads": "cpus"}, "oversubscription")]),
    "busy": (planted("compute"), busy_loops, [(FULL, "interference")]),
}


def measure(workload, blocks):
    document = {"workload": workload, "grid": blocks, "measure": {"repeats": 3, "seconds": 0.5}}
    with TemporaryDirectory() as folder:
        return throughput.grid(document, out=folder, dashboard="off")


runs = int(sys.argv[1]) if sys.argv[1:] else 10
for name in sys.argv[2:] or CASES:
    workload, beside, expected = CASES[name]
    with beside():
        made = [measure(workload, [block for block, _ in expected]) for _ in range(runs)]
    tables = [run.table.iloc[1:] for run in made]
    verdicts = [run._summary.answers.memory_bandwidth.verdict for run in made]
    print(f"{name}, the answer on bandwidth: {dict(Counter(verdicts))}")
    poor = [v for v, table in zip(verdicts, tables, strict=True) if table.efficiency.iloc[0] < 0.75]
    print(f"  where its first layout was under 0.75: {dict(Counter(poor))}")
    for index, (_, limit) in enumerate(expected):
        rows = [table.iloc[index] for table in tables]
        efficiencies = sorted(row.efficiency for row in rows)
        print(
            f"{name} at {rows[0].id}, planted {limit}: {dict(Counter(row.limit for row in rows))}, "
            f"efficiency {efficiencies[0]:.2f}–{efficiencies[-1]:.2f}",
            flush=True,
        )
        if limit == "memory-bandwidth":
            print(f"  under 0.75: {dict(Counter(r.limit for r in rows if r.efficiency < 0.75))}")
