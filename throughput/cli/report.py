"""`throughput report`."""

import click

from throughput.cli.output import json_option, show


@click.command()
@click.argument("run")
@json_option
def report(run: str, as_json: bool) -> None:
    """Print a stored run again."""
    from throughput.api.run import load

    loaded = load(run)
    show(loaded._summary, loaded._document(), as_json)
