"""Time a grid search of xgboost on a GPU against scikit-learn's class, and compare their scores.

Each of the SIZES is ROWSxFEATURES, by default 100000x8 and 500000x50. Each search is a process of
its own. Its `fit` is timed, with CUDA's start and the refit. The goals are 3× on 100,000 rows and
6× on 500,000. It fails if the scores differ by more than 1e-7.
"""

import sys

import click
import numpy as np

from benchmarks.common.options import pairs_option
from benchmarks.common.pairs import in_pairs, ratios_of, with_interval
from benchmarks.common.processes import child_command, run_timed
from benchmarks.common.skipping import skip_benchmark
from throughput.machine.resources import this_machine

USUAL_SIZES = ["100000x8", "500000x50"]
OURS = "throughput"
PEER = "sklearn.model_selection"
SCORE_TOLERANCE = 1e-7


@click.command(help=__doc__)
@click.argument("sizes", nargs=-1)
@pairs_option(3)
def command(sizes, pairs):
    gpus = this_machine().gpus
    if not gpus.cards:
        skip_benchmark(gpus.problem)

    gaps = [compare(size, pairs) for size in sizes or USUAL_SIZES]
    sys.exit(0 if all(gap <= SCORE_TOLERANCE for gap in gaps) else 1)


def compare(size, pairs):
    """Print our speed ÷ the peer's, and return the largest difference between their scores."""

    def run_search(module):
        return run_timed(child_command("machines/gpu_search_child.py", module, size)).result

    runs = in_pairs(run_search, [PEER, OURS], pairs)
    seconds = {module: [run["seconds"] for run in runs[module]] for module in runs}
    speeds = ratios_of(seconds[PEER], seconds[OURS])

    ours = runs[OURS][-1]
    peer = runs[PEER][-1]
    gap = np.abs(np.subtract(ours["scores"], peer["scores"])).max()
    print(
        f"{size}: {with_interval(speeds)} times as fast at {ours['layout']} "
        f"({ours['seconds']:.1f} s against {peer['seconds']:.1f}). "
        f"The scores differ by at most {gap:.1e}."
    )
    return gap
