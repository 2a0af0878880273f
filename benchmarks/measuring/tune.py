"""Find which layout `tune` names, and how long it takes.

\b
simulated  on simulated machines with 10% noise
budget     the time that --budget 30s takes for the main experiment, on this machine
serial     the layout that --budget 30s names for serial Python work, on this machine
busy       the same, beside busy processes
"""

import json
from collections import Counter
from pathlib import Path
from statistics import median
from tempfile import TemporaryDirectory

import click
from support.races import BESTS, CPUS, races

from benchmarks.common.machine import busy_loops
from benchmarks.common.options import BenchmarkCommand, names_argument
from benchmarks.common.processes import ROOT, THROUGHPUT, run_timed

USUAL_RUNS = {"simulated": 30, "budget": 3, "serial": 20, "busy": 20}
PLANTED_FILE = Path(__file__).with_name("planted.py")
SERIAL_EXPERIMENT = f'[workload]\nkind = "function"\nfit = "{PLANTED_FILE.as_posix()}:serial"\n'


@click.command(cls=BenchmarkCommand, help=__doc__)
@names_argument("parts", USUAL_RUNS)
@click.option(
    "--runs",
    type=click.IntRange(1),
    help="By default, 30 seeds of simulated, 3 runs of budget, and 20 of the others.",
)
def command(parts, runs):
    functions = {"simulated": simulated, "budget": budget, "serial": serial, "busy": busy}
    for part in parts or USUAL_RUNS:
        functions[part](runs or USUAL_RUNS[part])


def simulated(seeds):
    print(
        f"Simulated. Medians of {seeds} seeds: share of the best rate (worst seed), with one\n"
        "worker for each CPU beside it (0% if that doesn't fit), and share of an exhaustive\n"
        "grid's time."
    )
    for best in BESTS:
        for cpus in CPUS:
            tuned, naive, spent = zip(*races(best, cpus, range(seeds)), strict=True)
            print(
                f"{best:>14} {cpus:4} CPUs  {median(tuned):4.0%} ({min(tuned):4.0%})  "
                f"{naive[0]:4.0%}  {median(spent):5.1%}"
            )


def budget(runs):
    tune = [*THROUGHPUT, "tune", ROOT / "experiments/xgb.toml", "--budget", "30s"]
    for _ in range(runs):
        with TemporaryDirectory() as folder:
            print(f"Real: --budget 30s took {run_timed(tune, cwd=folder).seconds:.1f} s")


def serial(runs, title="Serial work"):
    layouts = Counter(tune_serial_work() for _ in range(runs))
    print(f"{title}: {dict(layouts)}")


def busy(runs):
    with busy_loops():
        serial(runs, "Serial work beside busy processes")


def tune_serial_work():
    """Return the layout that one run names."""
    tune = [*THROUGHPUT, "tune", "--budget", "30s", "--json", "--dashboard", "off"]
    with TemporaryDirectory() as folder:
        Path(folder, "experiment.toml").write_text(SERIAL_EXPERIMENT)
        run = run_timed(tune, cwd=folder)

    summary = json.loads(run.output)
    layout = summary["best"][0]["id"]
    boosts = {row["id"]: round(row["boost"], 2) for row in summary["layouts"] if row["boost"]}
    print(f"{layout} in {run.seconds:.0f} s, of {boosts}")
    return layout
