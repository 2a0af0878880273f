"""`throughput init`."""

import shlex
from pathlib import Path
from typing import Any

import click

from throughput.cli.options import DEFAULT_EXPERIMENT, reading, reading_options
from throughput.cli.output import show


@click.command()
@click.argument("data", required=False, type=click.Path(path_type=Path))
@click.option(
    "--target", metavar="COLUMN", help="The column to predict: its name, or its number from 1."
)
@click.option(
    "--out",
    metavar="FILE",
    type=click.Path(path_type=Path),
    default=DEFAULT_EXPERIMENT,
    show_default=True,
    help="Where to write the experiment.",
)
@click.option("--task", metavar="binary|multiclass|regression", help="Inferred if left out.")
@click.option("--drop", metavar="COLUMN", multiple=True, help="Leave a column out. Repeatable.")
@click.option(
    "--text", metavar="COLUMN", multiple=True, help="Keep a column as categories. Repeatable."
)
@reading_options
def init(data: Path | None, out: Path, **options: Any) -> None:
    """Write an experiment for your data, or for the bundled flights.

    DATA is a CSV, TSV, Parquet or libsvm file. The options become the experiment's [data] keys.
    """
    from throughput.api.starter import write_starter
    from throughput.reporting.context import columns_section
    from throughput.reporting.document import Paragraph

    with reading(options) as given:
        summary = write_starter(data, given, out)
    show(None, [*columns_section(summary), Paragraph(f"Wrote {out}. Measure it with:")], False)
    click.echo(f"throughput grid {shlex.quote(str(out))}")
