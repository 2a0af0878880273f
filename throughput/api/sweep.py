"""`throughput.sweep`."""

import os
from collections.abc import Mapping
from pathlib import Path
from typing import Any

from throughput.api.stored_sweep import Sweep
from throughput.api.workers import usable_layout
from throughput.experiment.setup import ExperimentSetup, setup_of
from throughput.machine.environment import environment_kept
from throughput.observer import Logging, Observer
from throughput.records.layout import Layout
from throughput.reporting.live_page import progress_page
from throughput.search.sweep import run_sweep


def sweep(
    experiment: Any,
    X: Any = None,
    y: Any = None,
    *,
    sweep: Mapping[str, Any] | None = None,
    layout: Layout | str | None = None,
    out: str | os.PathLike[str] | None = None,
    resume: bool = False,
    dashboard: str | None = None,
    scheduler: Any = None,
) -> Sweep:
    """Train the real models of an experiment's `[sweep]` section, and store them.

    Args:
        experiment, X, y, out, resume, dashboard, scheduler: As for `throughput.grid`.
        sweep: Keys of `[sweep]`, over the experiment's.
        layout: The layout to train at, such as a run's `best`. By default it picks one.

    Raises:
        InputError: The experiment, the data or the folder is not usable.
    """
    setup = setup_of(experiment, X, y, blocks={}, sweep=sweep)
    machine = setup.machine if scheduler is None else None
    chosen = None if layout is None else usable_layout(layout, machine)
    folder = None if out is None else Path(out)
    with environment_kept():
        result = sweep_and_load(setup, chosen, folder, resume, dashboard, Logging(), scheduler)
    result._write_table()
    return result


def sweep_and_load(
    setup: ExperimentSetup,
    layout: Layout | None,
    out: Path | None,
    resume: bool,
    dashboard: str | None,
    observer: Observer,
    scheduler: Any = None,
) -> Sweep:
    return Sweep(
        *run_sweep(setup, layout, out, resume, dashboard, observer, scheduler, progress_page)
    )
