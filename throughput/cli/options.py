"""The arguments and options that several commands share."""

from pathlib import Path

import click

DEFAULT_EXPERIMENT = "experiment.toml"

experiment_argument = click.argument("experiment", default=DEFAULT_EXPERIMENT)
json_option = click.option("--json", "as_json", is_flag=True, help="Print one JSON object.")
out_option = click.option(
    "--out",
    metavar="RUN",
    type=click.Path(path_type=Path),
    help="The run's folder.  [default: a new one under reports/]",
)
resume_option = click.option(
    "--resume", is_flag=True, help="Finish the run in --out, or the latest one."
)
label_option = click.option("--label", help="A note to keep with the run.")
dashboard_option = click.option(
    "--dashboard",
    metavar="HOST:PORT|off",
    help="Where the dashboard listens.  [default: loopback, port 8787 or a free one]",
)
scheduler_option = click.option(
    "--scheduler",
    metavar="ADDRESS_OR_FILE",
    help="Use the workers of your own Dask cluster, and not this machine.",
)
