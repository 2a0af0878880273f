"""Give real processes a known reason to stop scaling, and count how often `grid` names it."""

from collections import Counter
from contextlib import nullcontext
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import NamedTuple

import click

import throughput
from benchmarks.common.machine import MACHINE, busy_loops
from benchmarks.common.options import BenchmarkCommand, count_option, names_argument

PLANTED_FILE = Path(__file__).with_name("planted.py")
POOR_EFFICIENCY = 0.75
# One copy of this many MiB fits in what other tenants leave of the last cache, and two don't.
CACHED_MEBIBYTES = MACHINE.caches[-1].size_bytes // 2**21 - 1

EVERY_CORE = {"workers": "cores"}
TWICE_THE_CPUS = {"workers": "2*cpus"}
TWO_THREADS = {"threads": 2}
TWO_ON_EVERY_CPU = {"workers": 2, "threads": "cpus"}


class Case(NamedTuple):
    """A workload, and each block of its grid with the limit that the block should get."""

    workload: dict
    expected: list[tuple[dict, str]]
    is_beside_busy_loops: bool = False


def planted(function, **params):
    """Return the workload of a function in `planted.py`. One with `params` is given arrays."""
    workload = {"kind": "function", "fit": f"{PLANTED_FILE}:{function}", "params": params}
    if params:
        workload["setup"] = f"{PLANTED_FILE}:arrays"
    return workload


CASES = {
    "compute": Case(
        planted("compute"),
        [
            (EVERY_CORE, "none"),
            (TWICE_THE_CPUS, "oversubscription"),
            (TWO_THREADS, "threading-overhead"),
        ],
    ),
    "sleep": Case(planted("sleep"), [(EVERY_CORE, "none")]),
    "lock": Case(planted("locked"), [(EVERY_CORE, "waiting")]),
    "stream": Case(planted("stream", mebibytes=480), [(EVERY_CORE, "memory-bandwidth")]),
    "cache": Case(planted("stream", mebibytes=CACHED_MEBIBYTES), [(EVERY_CORE, "shared-cache")]),
    "xgboost": Case({"kind": "xgboost", "rounds": 5}, [(TWO_ON_EVERY_CPU, "oversubscription")]),
    "busy": Case(planted("compute"), [(EVERY_CORE, "interference")], is_beside_busy_loops=True),
}


@click.command(cls=BenchmarkCommand, help=__doc__)
@names_argument("cases", CASES)
@count_option("--runs", 10, "How many grids of each case are run.")
def command(cases, runs):
    for name in cases or CASES:
        case = CASES[name]
        with busy_loops() if case.is_beside_busy_loops else nullcontext():
            grids = [run_grid(case) for _ in range(runs)]
        report_bandwidth_answers(name, grids)
        report_limits(name, case, grids)


def run_grid(case):
    experiment = {
        "workload": case.workload,
        "grid": [block for block, _ in case.expected],
        "measure": {"repeats": 3, "seconds": 0.5},
    }
    with TemporaryDirectory() as folder:
        return throughput.grid(experiment, out=folder, dashboard="off")


def report_bandwidth_answers(name, grids):
    verdicts = Counter()
    verdicts_where_poor = Counter()
    for grid in grids:
        verdict = grid._summary.answers.memory_bandwidth.verdict
        verdicts[verdict] += 1
        if grid.table.efficiency.iloc[1] < POOR_EFFICIENCY:  # Row 0 is the baseline's.
            verdicts_where_poor[verdict] += 1
    print(f"{name}, the answer on bandwidth: {dict(verdicts)}")
    print(f"  where its first layout was under {POOR_EFFICIENCY}: {dict(verdicts_where_poor)}")


def report_limits(name, case, grids):
    for position, (_, limit) in enumerate(case.expected, start=1):  # Row 0 is the baseline's.
        rows = [grid.table.iloc[position] for grid in grids]
        named = Counter(row.limit for row in rows)
        efficiencies = [row.efficiency for row in rows]
        print(
            f"{name} at {rows[0].id}, planted {limit}: {dict(named)}, "
            f"efficiency {min(efficiencies):.2f}–{max(efficiencies):.2f}"
        )
        if limit == "memory-bandwidth":
            named = Counter(row.limit for row in rows if row.efficiency < POOR_EFFICIENCY)
            print(f"  under {POOR_EFFICIENCY}: {dict(named)}")
