"""Time how soon a search of library code is training, each figure in new processes.

The figures are the medians of: the time from the call of `fit` until every worker has begun its
first task; what a process's first search takes beyond its second; and the CPU time before the
first fit of 100,000 candidates, against scikit-learn's.
"""

from statistics import median

import click

from benchmarks.common.options import count_option
from benchmarks.common.processes import child_command, run_timed
from benchmarks.searches.start_child import FIGURES


@click.command(help=__doc__)
@count_option("--processes", 5, "How many processes measure each figure.")
def command(processes):
    seconds_by_figure = {figure: [] for figure in FIGURES}
    for _ in range(processes):
        for figure, seconds in seconds_by_figure.items():
            seconds.append(run_timed(child_command("searches/start_child.py", figure)).result)

    for figure, seconds in seconds_by_figure.items():
        print(f"{figure}: {median(seconds):.3f} s ({min(seconds):.3f}–{max(seconds):.3f})")
