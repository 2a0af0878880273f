"""`throughput plan`."""

from pathlib import Path
from typing import Any

import click

from throughput.cli.options import json_option
from throughput.cli.output import show, tell
from throughput.errors import InputError


@click.command()
@click.argument("runs", metavar="RUN...", nargs=-1, required=True)
@click.option("--models", metavar="N", type=int, required=True, help="How many there are to train.")
@click.option("--deadline", metavar="2h", help="Use the fewest machines that finish in this time.")
@click.option("--machines", metavar="N", type=int, help="Use this many machines.  [default: 1]")
@click.option(
    "--price",
    metavar="RUN=PER_HOUR",
    multiple=True,
    help="The price of one such machine. Repeatable; with one run, the number alone will do.",
)
@click.option("--layout", metavar="ID", help="Use this layout, measured or between two that were.")
@click.option("--variant", metavar="rows=10000", help="Which variant, if the runs have several.")
@click.option(
    "--out", metavar="DIR", type=click.Path(path_type=Path), help="Write the capacity report."
)
@json_option
def plan(runs: tuple[str, ...], price: tuple[str, ...], as_json: bool, **options: Any) -> None:
    """Plan the layout, time, machines and cost for a number of models.

    Each RUN stands for a kind of machine. Several are ranked, best first.
    """
    from throughput.api import capacity

    prices = {}
    for text in price:
        name, _, amount = text.rpartition("=")
        try:
            prices[name or (runs[0] if len(runs) == 1 else "")] = float(amount)
        except ValueError:
            raise InputError(f'--price: "{text}" is not like {runs[0]}=1.20') from None
    planned = capacity.plan(runs, price=prices, **options)
    show(planned._result, planned._document(), as_json)
    if options["out"]:
        tell(f"Report: {options['out'] / 'capacity.html'}")
