"""What the commands share: their exit statuses, and how they print.

A document is a report as a series of blocks. `Run` (timings of layouts) and `Sweep` (trained
models) are the Python API's results, whose underscored members are for this package's own use.
"""

from collections.abc import Iterable
from functools import partial
from typing import TYPE_CHECKING

import click

if TYPE_CHECKING:
    from throughput.api.run import Run, Sweep
    from throughput.reporting.document import Block

DONE = 0
FAILED = 1
BAD_INPUT = 2
# For `compare --fail-if-slower`: B is surely slower, or that is not ruled out.
SLOWER = 3
UNPROVEN = 4
INTERRUPTED = 130


def show(result: object, document: "Iterable[Block]", as_json: bool) -> None:
    """Print on stdout either a command's `result` as JSON, or its `document` as text."""
    if as_json:
        import msgspec

        click.echo(msgspec.json.format(msgspec.json.encode(result), indent=2))
    else:
        from throughput.reporting.terminal import render

        click.echo(render(document, bold=partial(click.style, bold=True)), nl=False)


def show_run(run: "Run", as_json: bool) -> None:
    """Print a run, and only then write its files, so that a full disk can't hide the answer."""
    show(run._summary, run._document(), as_json)
    page = run._write_reports()
    if page:
        tell(f"Report: {page}")


def status_of(run: "Run") -> int:
    """Return a run's exit status: FAILED if a layout or host failed, or none met the limits.

    The limits are the user's `--max-memory` and `--max-latency`, whose text is empty if unset. A
    run has no `best` layout if none is within them.
    """
    statuses = run._statuses | {host.status for host in run._figures.hosts}
    has_failures = bool({"failed", "timeout"} & statuses)
    has_limits = bool(str(run._figures.limits))
    is_beyond_limits = has_limits and not run._figures.best
    return FAILED if has_failures or is_beyond_limits else DONE


def tell(*lines: str) -> None:
    """Print lines on stderr, with any control characters spelled out."""
    from throughput.reporting.terminal import printable

    click.echo(printable("\n".join(lines)), err=True)


def show_sweep(result: "Sweep", as_json: bool) -> None:
    """Print a sweep's result, then write its report files and say where they are."""
    show(result._summary, result._document(), as_json)
    tell(f"Report: {result._write_reports()}")
