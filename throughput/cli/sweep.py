"""`throughput sweep`."""

import atexit
import gc
from pathlib import Path
from typing import TYPE_CHECKING

import click

from throughput.cli.options import (
    dashboard_option,
    experiment_argument,
    json_option,
    out_option,
    resume_option,
    scheduler_option,
)
from throughput.cli.output import DONE, FAILED, show
from throughput.errors import located

if TYPE_CHECKING:
    from throughput.api.stored_sweep import Sweep


@click.command()
@experiment_argument
@click.option("--layout", metavar="ID", help="The layout to train at, such as 8x2.")
@click.option("--from", "source", metavar="RUN", help="Train at this run's best layout.")
@out_option
@resume_option
@dashboard_option
@scheduler_option
@json_option
def sweep(
    experiment: str,
    layout: str | None,
    source: str | None,
    out: Path | None,
    resume: bool,
    dashboard: str | None,
    scheduler: str | None,
    as_json: bool,
) -> int:
    """Train the real models of an experiment's [sweep] section.

    That is a cross-validated search for xgboost and scikit-learn, or a number of different models
    for a function or a command. With no layout it picks one.
    """
    if layout and source:
        raise click.UsageError("Give --layout or --from, not both.")
    from throughput.api.run import load_measured
    from throughput.api.sweep import sweep_and_load
    from throughput.api.workers import best_for_here, usable_layout
    from throughput.cli.progress import watching
    from throughput.experiment.setup import setup_of
    from throughput.search.sweep_plan import require_same_work_as

    setup = setup_of(experiment, blocks={})
    if setup.loader.library_module:
        # On its way out, Python would spend most of a second collecting the libraries' objects.
        # A user's own must be collected, since one may hold a file that is yet to be flushed.
        atexit.register(gc.freeze)
    if source:
        with located("--from"):
            run = load_measured(source)
            require_same_work_as(run._figures, setup)
            layout = (run.best if scheduler else best_for_here(run, setup.machine)).id
    chosen = usable_layout(layout, None if scheduler else setup.machine) if layout else None
    with watching(["sweep", experiment], as_json, layout=layout, scheduler=scheduler) as observer:
        result = sweep_and_load(setup, chosen, out, resume, dashboard, observer, scheduler)
    show_sweep(result, as_json)
    return FAILED if any(row.status == "failed" for row in result._summary.candidates) else DONE


def show_sweep(result: "Sweep", as_json: bool) -> None:
    from throughput.reporting.sweep_report import sweep_report

    show(result._summary, sweep_report(result._summary), as_json)
    result._write_table()
