"""`throughput init`."""

import shlex
from pathlib import Path
from typing import Any

import click

from throughput.cli.options import DEFAULT_EXPERIMENT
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
@click.option(
    "--missing", metavar="TEXT", multiple=True, help='Read this as "no value". Repeatable.'
)
@click.option("--format", metavar="csv|tsv|parquet|libsvm", help="Recognised if left out.")
@click.option("--header/--no-header", default=None, help="Whether the first row names the columns.")
@click.option("--separator", metavar="CHAR", help="What stands between two cells.")
@click.option("--decimal", metavar="CHAR", help="The decimal mark.")
@click.option("--thousands", metavar="CHAR", help="The mark between groups of digits.")
@click.option("--skip-rows", type=int, help="How many lines stand above the header.")
@click.option("--encoding", help="For a file that is not UTF-8, UTF-16 or cp1252.")
@click.option("--date-format", metavar="%d/%m/%Y", help="How dates are written.")
def init(data: Path | None, out: Path, **options: Any) -> None:
    """Write an experiment for your data, or for the bundled flights.

    DATA is a CSV, TSV, Parquet or libsvm file. The options become the experiment's [data] keys.
    """
    from throughput.api.starter import write_starter
    from throughput.reporting.context import columns_section
    from throughput.reporting.document import Paragraph

    given = {key: value for key, value in options.items() if value not in (None, ())}
    summary = write_starter(data, given, out)
    show(None, [*columns_section(summary), Paragraph(f"Wrote {out}. Measure it with:")], False)
    click.echo(f"throughput grid {shlex.quote(str(out))}")
