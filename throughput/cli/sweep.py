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
    from throughput.analysis.sweep import SweepSummary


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
    from throughput.api.measure import subject_of
    from throughput.api.run import load
    from throughput.api.sweep import run_sweep
    from throughput.api.sweep_plan import known_preload
    from throughput.api.workers import best_for_here, usable_layout
    from throughput.cli.observer import watching

    subject = subject_of(experiment, blocks={})
    if known_preload(subject.experiment.workload):
        # On its way out, Python would spend most of a second collecting the libraries' objects.
        # A user's own must be collected, since one may hold a file that is yet to be flushed.
        atexit.register(gc.freeze)
    if source:
        with located("--from"):
            run = load(source)
            layout = (run.best if scheduler else best_for_here(run, subject.machine)).id
    chosen = usable_layout(layout, None if scheduler else subject.machine) if layout else None
    with watching(["sweep", experiment], as_json, layout=layout, scheduler=scheduler) as observer:
        result = run_sweep(subject, chosen, out, resume, dashboard, observer, scheduler)
    show_sweep(result, as_json)
    return FAILED if any(row.status == "failed" for row in result.candidates) else DONE


def show_sweep(result: "SweepSummary", as_json: bool) -> None:
    from throughput.reporting.files import write_table
    from throughput.reporting.sweep_report import candidate_rows, sweep_report

    show(result, sweep_report(result), as_json)
    write_table(Path(result.run), "candidates.csv", list(candidate_rows(result)))
