"""`throughput grid`."""

from pathlib import Path

import click

from throughput.cli.options import (
    dashboard_option,
    experiment_argument,
    json_option,
    label_option,
    out_option,
    resume_option,
    scheduler_option,
)
from throughput.cli.output import show_run, status_of


@click.command()
@experiment_argument
@out_option
@resume_option
@click.option(
    "--dry-run", is_flag=True, help="Check everything and list the layouts; don't measure."
)
@label_option
@dashboard_option
@scheduler_option
@json_option
def grid(
    experiment: str,
    out: Path | None,
    resume: bool,
    dry_run: bool,
    label: str | None,
    dashboard: str | None,
    scheduler: str | None,
    as_json: bool,
) -> int:
    """Measure every layout of an experiment, and name the best.

    EXPERIMENT is a TOML file, by default the experiment.toml that `init` writes.
    """
    from throughput.api.measure import measure_grid
    from throughput.api.run import Run
    from throughput.benchmark import local_runs
    from throughput.cli.progress import watching
    from throughput.experiment.setup import setup_of

    setup = setup_of(experiment, label=label)
    if dry_run and scheduler:
        raise click.UsageError("--dry-run checks this machine only; leave out --scheduler.")
    if dry_run:
        run = Run(local_runs.dry_run(setup))
    else:
        with watching(["grid", experiment], as_json, scheduler=scheduler) as observer:
            run = measure_grid(setup, out, resume, dashboard, observer, scheduler)
    show_run(run, as_json)
    return status_of(run)
