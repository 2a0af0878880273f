"""`throughput tune`."""

from pathlib import Path

import click

from throughput.cli.options import (
    dashboard_option,
    experiment_argument,
    json_option,
    label_option,
    out_option,
    scheduler_option,
)
from throughput.cli.output import show_run, status_of


@click.command()
@experiment_argument
@click.option("--budget", metavar="2m", default="2m", help="How long it may take.  [default: 2m]")
@out_option
@label_option
@dashboard_option
@scheduler_option
@json_option
def tune(
    experiment: str,
    budget: str,
    out: Path | None,
    label: str | None,
    dashboard: str | None,
    scheduler: str | None,
    as_json: bool,
) -> int:
    """Find the best layout within a time budget, with no grid to write.

    Plausible layouts race, and the finalists are measured afresh. The experiment's [[grid]] is
    not used.
    """
    from throughput.api.measure import budget_seconds, measure_grid
    from throughput.cli.progress import watching
    from throughput.experiment.setup import setup_of

    setup = setup_of(experiment, blocks={}, label=label).within_budget(budget_seconds(budget))
    with watching(None, as_json) as observer:
        run = measure_grid(setup, out, False, dashboard, observer, scheduler)
    show_run(run, as_json)
    return status_of(run)
