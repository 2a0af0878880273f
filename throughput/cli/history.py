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
    help="Where the charts and history.csv go.  [default: a new folder under reports/]",
)
@json_option
def history(folders: tuple[Path, ...], out: Path | None, as_json: bool) -> None:
    """Find the steps and the drift in many runs.

    The runs are taken in the order given, so list the oldest first. Numbered folders that a shell
    has sorted as text are taken in the order of their numbers.
    """
    from throughput import store
    from throughput.analysis.history import history_of, tracks_of
    from throughput.api.changes import timed_runs
    from throughput.reporting.files import require_unused, write_files
    from throughput.reporting.history_report import history_charts, history_report, history_rows
    from throughput.reporting.redaction import shareable_history

    if out:
        require_unused(out, "history", "history.csv")
    runs = timed_runs(folders)
    if not (tracks := tracks_of(runs)):
        raise InputError("no layout was timed in two of these runs, so there is nothing to follow")
    result = history_of(runs, tracks)
    show(result, history_report(result), as_json)
    document = history_report(shareable_history(result), history_charts(runs, tracks))
    table = ("history.csv", history_rows(runs, tracks))
    first = store.REPORTS / "history"
    out = out or (store.new_folder("history") if first.exists() else first)
    tell(f"Report: {write_files(out, 'history', 'History', document, table)}")
