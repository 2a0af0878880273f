"""`throughput report`."""

import click

from throughput.cli.options import json_option
from throughput.cli.output import show_run


@click.command()
@click.argument("run")
@json_option
def report(run: str, as_json: bool) -> None:
    """Print a stored run again, and rewrite its report.html, report.md and layouts.csv."""
    from throughput.api.run import Run, load
    from throughput.cli.sweep import show_sweep

    if isinstance(opened := load(run), Run):
        show_run(opened, as_json)
    else:
        show_sweep(opened, as_json)
