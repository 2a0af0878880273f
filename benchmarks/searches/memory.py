"""Measure a search's peak memory on 500 MB of data, against scikit-learn's class with n_jobs=-1.

The peak is of the sum over all processes of their proportional set sizes, which counts a shared
page once. The data is synthetic, and the refit is included.
"""

from functools import partial

import click

from benchmarks.common.options import BenchmarkCommand, names_argument, pairs_option
from benchmarks.common.pairs import ratio_in_pairs
from benchmarks.common.processes import child_command, run_watched
from benchmarks.searches.memory_child import CASES

SAMPLE_SECONDS = 0.02


@click.command(cls=BenchmarkCommand, help=__doc__)
@names_argument("cases", CASES)
@pairs_option(3)
def command(cases, pairs):
    for case in cases or CASES:
        ours = partial(peak_bytes, case, "throughput")
        peer = partial(peak_bytes, case, "sklearn.model_selection")
        print(f"{case}: ÷ scikit-learn's: {ratio_in_pairs(ours, peer, pairs)}")


def peak_bytes(case, module):
    run = run_watched(child_command("searches/memory_child.py", case, module), SAMPLE_SECONDS)
    print(f"  {module}: {run.peak_bytes / 1e9:.2f} GB")
    return run.peak_bytes
