"""`throughput predict`."""

import sys
from pathlib import Path
from typing import Any

import click

from throughput.cli.options import json_option, reading, reading_options
from throughput.cli.output import show, tell

_PATH = click.Path(path_type=Path)


@click.command()
@click.argument("run", type=_PATH)
@click.argument("data", type=_PATH)
@click.option("--out", metavar="FILE", type=_PATH, help="A new CSV file.  [default: stdout]")
@reading_options
@json_option
def predict(run: Path, data: Path, out: Path | None, as_json: bool, **options: Any) -> None:
    """Predict raw rows with the model that a sweep saved.

    DATA is a CSV, TSV, Parquet or libsvm file, with the model's columns in any order. The result
    has a row for each of its rows: the prediction, and the probability of each class.
    """
    from throughput.api.predicting import predict_file
    from throughput.experiment.schema import data_spec
    from throughput.reporting.sweep_report import unseen_levels
    from throughput.units import plural

    with reading(options) as given:
        result = predict_file(run, data, data_spec(given), out, None if as_json else sys.stdout)
    if as_json:
        show(result, (), as_json)
    if result.unseen:
        tell(f"Warning: {unseen_levels(result.unseen)}")
    if out:
        tell(f"Wrote {plural(result.rows, 'prediction')} to {out}.")
