"""Check forecasts and fitted laws on published tables, which are CSV files that are not bundled.

A table of load and throughput gets the Universal Scalability Law. szilard/GBM-perf's timings, with
the columns rows_millions, tool, threads and seconds, get a forecast of each inner point from the
others on one socket.

By default the tables are gbm-perf-c7i.csv, and specsdm91.csv and raytracer.csv of the R package
usl.
"""

from pathlib import Path

import click
import pandas as pd

from benchmarks.common.skipping import without_missing
from throughput.analysis.curves import fit_law, interpolate

USUAL_TABLES = ("gbm-perf-c7i.csv", "specsdm91.csv", "raytracer.csv")
CORES_IN_A_SOCKET = 48


@click.command(help=__doc__)
@click.argument("tables", nargs=-1)
@click.option(
    "--folder",
    type=click.Path(path_type=Path),
    default=".",
    envvar="TABLES",
    show_envvar=True,
    help="Where the tables are.",
)
def command(tables, folder):
    files = {name: folder / name for name in tables or USUAL_TABLES}
    for name in without_missing(files, files=files):
        table = pd.read_csv(files[name])
        if "throughput" in table:
            loads = list(table.iloc[:, 0])
            alpha, beta, gamma, _ = fit_law(loads, list(table.throughput))
            print(f"{name}: α {alpha:.7f}, β {beta:.7f}, γ {gamma:.5f}")
        else:
            errors = pd.Series(forecast_errors(table))
            print(f"{name}: median error {errors.median():.1%} over {len(errors)} points")


def forecast_errors(table):
    """Leave out each curve's inner points in turn, and return each forecast's relative error."""
    errors = []
    one_socket = table[table.threads <= CORES_IN_A_SOCKET]
    for _, runs in one_socket.groupby(["rows_millions", "tool"]):
        curve = runs.groupby("threads").seconds.agg(lambda times: times.prod() ** (1 / len(times)))
        for threads in curve.index[1:-1]:
            rest = curve.drop(threads)
            errors.append(abs(interpolate(rest.index, rest, threads) / curve[threads] - 1))
    return errors
