"""`throughput grid`."""

from pathlib import Path

import click

from throughput.cli.init import DEFAULT_EXPERIMENT
from throughput.cli.output import DONE, FAILED, json_option, show


@click.command()
@click.argument("experiment", default=DEFAULT_EXPERIMENT)
@click.option(
    "--out",
    metavar="RUN",
    type=click.Path(path_type=Path),
    help="The run's folder.  [default: a new one under reports/]",
)
@click.option("--resume", is_flag=True, help="Finish the run in --out, or the latest one.")
@click.option(
    "--dry-run", is_flag=True, help="Check everything and list the layouts; don't measure."
)
@click.option("--label", help="A note to keep with the run.")
@click.option(
    "--dashboard",
    metavar="HOST:PORT|off",
    help="Where the dashboard listens.  [default: loopback, port 8787 or a free one]",
)
@json_option
def grid(
    experiment: str,
    out: Path | None,
    resume: bool,
    dry_run: bool,
    label: str | None,
    dashboard: str | None,
    as_json: bool,
) -> int:
    """Measure every layout of an experiment, and name the best.

    EXPERIMENT is a TOML file, by default the experiment.toml that `init` writes.
    """
    from throughput.api.measure import subject_of
    from throughput.api.run import Run, load
    from throughput.cli.observer import watching
    from throughput.measurement import grid_run

    subject = subject_of(experiment)
    if dry_run:
        run = Run(*grid_run.dry_run(subject, label), None)
    else:
        with watching(experiment, as_json) as observer:
            run = load(grid_run.run_grid(subject, out, resume, label, dashboard, observer))
    show(run._summary, run._document(), as_json)
    failed = any(row.status in ("failed", "timeout") for row in run._summary.layouts)
    return FAILED if failed else DONE
