"""`throughput history`."""

from pathlib import Path

import click

from throughput.cli.options import json_option
from throughput.cli.output import show, tell
from throughput.errors import InputError

_PATH = click.Path(path_type=Path)


@click.command()
@click.argument("folders", metavar="RUN...", nargs=-1, required=True, type=_PATH)
@click.option(
    "--out",
    metavar="DIR",
    type=_PATH,
    default="reports/history",
    show_default=True,
    help="Where the charts and history.csv go.",
)
@json_option
def history(folders: tuple[Path, ...], out: Path, as_json: bool) -> None:
    """Find the steps and the drift in many runs.

    The runs are taken in the order given, so list the oldest first.
    """
    from throughput.analysis.history import history_of, tracks_of
    from throughput.api.changes import timed_runs
    from throughput.reporting.files import write_files
    from throughput.reporting.history_report import history_charts, history_report, history_rows

    runs = timed_runs(folders)
    if not (tracks := tracks_of(runs)):
        raise InputError("no layout was timed in two of these runs, so there is nothing to follow")
    result = history_of(runs, tracks)
    show(result, history_report(result), as_json)
    document = history_report(result, history_charts(runs, tracks))
    table = ("history.csv", history_rows(runs, tracks))
    tell(f"Report: {write_files(out, 'history', 'History', document, table)}")
