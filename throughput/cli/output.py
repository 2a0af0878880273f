"""What the commands share: their exit statuses, and how they print."""

from collections.abc import Iterable
from functools import partial
from typing import TYPE_CHECKING

import click

if TYPE_CHECKING:
    from throughput.api.run import Run, Sweep
    from throughput.reporting.document import Block

DONE, FAILED, BAD_INPUT, SLOWER, UNPROVEN, INTERRUPTED = 0, 1, 2, 3, 4, 130


def show(result: object, document: "Iterable[Block]", as_json: bool) -> None:
    """Print a command's result on stdout."""
    if as_json:
        import msgspec

        click.echo(msgspec.json.format(msgspec.json.encode(result), indent=2))
    else:
        from throughput.reporting.terminal import render

        click.echo(render(document, bold=partial(click.style, bold=True)), nl=False)


def show_run(run: "Run", as_json: bool) -> None:
    """Print a run, and only then write its files, so that a full disk can't hide the answer."""
    show(run._summary, run._document(), as_json)
    if page := run._write_reports():
        tell(f"Report: {page}")


def status_of(run: "Run") -> int:
    states = run._statuses | {host.status for host in run._figures.hosts}
    is_beyond_limits = str(run._figures.limits) and not run._figures.best
    return FAILED if {"failed", "timeout"} & states or is_beyond_limits else DONE


def tell(*lines: str) -> None:
    """Print on stderr."""
    from throughput.reporting.terminal import printable

    click.echo(printable("\n".join(lines)), err=True)


def show_sweep(result: "Sweep", as_json: bool) -> None:
    show(result._summary, result._document(), as_json)
    tell(f"Report: {result._write_reports()}")
