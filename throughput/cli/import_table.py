"""`throughput import`."""

from pathlib import Path
from typing import Any

import click

from throughput.cli.options import json_option, label_option, reading, reading_options
from throughput.cli.output import show_run

_PATH, _COUNT = click.Path(path_type=Path), click.IntRange(1, 10**6)


@click.command("import")
@click.argument("table", type=_PATH)
@click.option("--out", metavar="RUN", type=_PATH, required=True, help="The new run's folder.")
@click.option("--cores", metavar="N", type=_COUNT, help="That machine's physical cores.")
@click.option("--cpus", metavar="N", type=_COUNT, help="Its logical CPUs, siblings included.")
@label_option
@reading_options
@json_option
def import_table(
    table: Path,
    out: Path,
    cores: int | None,
    cpus: int | None,
    label: str | None,
    as_json: bool,
    **options: Any,
) -> None:
    """Make a run from a table measured elsewhere.

    TABLE needs a column seconds_per_model, and may have workers, threads, gpus, procs_per_gpu and
    models. Repeated rows are repeats.
    """
    from throughput.api import importing

    with reading(options) as given:
        run = importing.import_table(table, out, cores, cpus, label, **given)
    show_run(run, as_json)
