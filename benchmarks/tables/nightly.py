"""Compare a plan from a sample of stores with the real run of them all.

The stores are made up, and their sizes differ about as real ones' do. Times are whole commands'.
"""

import json
from contextlib import chdir
from pathlib import Path
from tempfile import TemporaryDirectory

import click
import numpy as np
import pandas as pd

from benchmarks.common.options import count_option
from benchmarks.common.processes import THROUGHPUT, run_timed, run_watched

SAMPLE_SECONDS = 1
EXPERIMENT = """
[data]
path = "{name}.csv"
target = "sales"
[workload]
kind = "xgboost"
rounds = 20
[sweep]
by = "store"
folds = 3
params = {{ eta = [0.1, 0.3] }}
"""


@click.command(help=__doc__)
@count_option("--stores", 4000, "The stores of the whole job.")
@count_option("--sample", 200, "The stores that the plan is made from.")
def command(stores, sample):
    if sample > stores:
        raise click.UsageError("--sample can't be more than --stores.")

    with TemporaryDirectory() as folder, chdir(folder):
        write_stores(stores, sample)
        run_sweep("sample.toml", "--out", "sample")
        compare("search", stores, [], ["--out", "search"])
        compare("retrain", stores, ["--retrain"], ["--params-from", "search", "--retrain"])


def write_stores(stores, sample_size):
    """Write the data and the experiments "all" and "sample"."""
    generator = np.random.default_rng(0)
    days = generator.lognormal(5, 0.8, stores).astype(int) + 20
    table = pd.DataFrame(generator.random((days.sum(), 3)).round(3), columns=["a", "b", "c"])
    table["sales"] = (table["a"] * table["b"] + generator.normal(0, 0.1, len(table))).round(3)
    table["store"] = np.repeat(np.arange(stores), days)
    sample = table[table["store"].isin(generator.choice(stores, sample_size, replace=False))]

    for name, rows in (("all", table), ("sample", sample)):
        rows.to_csv(f"{name}.csv", index=False)
        Path(f"{name}.toml").write_text(EXPERIMENT.format(name=name))


def run_sweep(*arguments):
    return run_watched([*THROUGHPUT, "sweep", *arguments, "--dashboard", "off"], SAMPLE_SECONDS)


def compare(title, stores, plan_options, sweep_options):
    planning = [*THROUGHPUT, "plan", "sample", "--models", str(stores), "--json", *plan_options]
    (plan,) = json.loads(run_timed(planning).output)["plans"]
    seconds, peak_bytes = run_sweep("all.toml", *sweep_options)

    low, high = plan["seconds_interval"]
    print(
        f"{title}: planned {plan['seconds']:.1f} s ({low:.1f}–{high:.1f}) and "
        f"{plan['memory'] / 1e6:.0f} MB; took {seconds:.1f} s and {peak_bytes / 1e6:.0f} MB"
    )
