"""Time whole processes: `throughput.optimize` against `study.optimize` with a thread for each CPU.

Both sides run the same trials, which take about a minute on 2 cores. The figure is our speed ÷
Optuna's.
"""

from functools import partial

import click

from benchmarks.common.options import BenchmarkCommand, names_argument, pairs_option
from benchmarks.common.pairs import in_pairs, ratios_of, with_range
from benchmarks.common.processes import child_command, run_timed
from benchmarks.common.skipping import require_package
from benchmarks.studies.optimize_child import OBJECTIVES


@click.command(cls=BenchmarkCommand, help=__doc__)
@names_argument("objectives", OBJECTIVES)
@pairs_option(3)
def command(objectives, pairs):
    require_package("optuna")
    for name in objectives or OBJECTIVES:
        seconds = in_pairs(partial(study_seconds, name), ["optuna", "ours"], pairs)
        speeds = ratios_of(seconds["optuna"], seconds["ours"])
        print(f"{name}: {with_range(speeds)}; Optuna took {seconds['optuna'][-1]:.0f} s")


def study_seconds(name, side):
    return run_timed(child_command("studies/optimize_child.py", name, side)).seconds
