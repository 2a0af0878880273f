"""The commands that measure or train: from `init`, `grid` and `tune` to `sweep` and `run`.

An experiment is a TOML file that names the data, the model and the layouts to try. A layout divides
a machine among models: 8x2 is 8 workers with 2 threads each. A run is the folder that one command
fills. `located` puts an option's name before any input error from its block.
"""

import atexit
import gc
import sys
from contextlib import ExitStack
from pathlib import Path
from typing import Any

import click

from throughput.cli.options import (
    DEFAULT_EXPERIMENT,
    PATH,
    json_option,
    label_option,
    limit_options,
    reading,
    reading_options,
    resume_option,
    run_options,
    scheduler_option,
)
from throughput.cli.output import DONE, FAILED, show, show_run, show_sweep, status_of, tell
from throughput.errors import located


@click.command()
@click.argument("data", required=False, type=PATH)
@click.option(
    "--target", metavar="COLUMN", help="The column to predict: its name, or its number from 1."
)
@click.option(
    "--out",
    metavar="FILE",
    type=PATH,
    default=DEFAULT_EXPERIMENT,
    show_default=True,
    help="Where to write the experiment.",
)
@click.option("--task", metavar="binary|multiclass|regression", help="Inferred if left out.")
@click.option("--drop", metavar="COLUMN", multiple=True, help="Leave a column out. Repeatable.")
@click.option(
    "--text", metavar="COLUMN", multiple=True, help="Keep a column as categories. Repeatable."
)
@reading_options
def init(data: Path | None, out: Path, **options: Any) -> None:
    """Write an experiment for your data, or for the bundled flights.

    DATA is a CSV, TSV, Parquet or libsvm file, or a workbook. The options become the experiment's
    [data] keys.

    \b
    Example:
      throughput init train.csv --target label --drop id
    """
    from throughput.experiment.starter import write_starter
    from throughput.reporting.context import columns_section
    from throughput.reporting.document import Paragraph

    with reading(options) as data_options:
        summary = write_starter(data, data_options, out)
    document = [*columns_section(summary), Paragraph(f"Wrote {out}. Measure it with:")]
    # There is no result to give as JSON, so only the document is printed.
    show(None, document, as_json=False)

    from throughput.system import SYSTEM

    click.echo(f"throughput grid {SYSTEM.quoted(str(out))}")


@click.command()
@resume_option
@click.option(
    "--dry-run", is_flag=True, help="Check everything and list the layouts; don't measure."
)
@click.option(
    "--layout",
    "layouts",
    metavar="ID",
    multiple=True,
    help="Measure this, not [[grid]]. Repeatable.",
)
@click.option("--repeats", metavar="N", type=int, help="In place of repeats in [measure].")
@click.option(
    "--precision", metavar="10%", help="Likewise. With 0, close layouts get every repeat."
)
@click.option("--bandwidth", is_flag=True, help="Make the trials of memory bandwidth in any case.")
@label_option
@run_options
def grid(
    experiment: str,
    dry_run: bool,
    layouts: tuple[str, ...],
    repeats: int | None,
    precision: str | None,
    bandwidth: bool,
    label: str | None,
    **options: Any,
) -> int:
    """Measure every layout of an experiment, and name the best.

    EXPERIMENT is a TOML file, by default the experiment.toml that `init` writes.

    \b
    Examples:
      throughput grid experiment.toml --out reports/first
      throughput grid --layout 8x1 --layout 4x2 --repeats 10
    """
    from throughput.experiment.read import parse_layout
    from throughput.experiment.setup import setup_of

    command = ["grid", experiment]  # What to type again, to resume the run.
    measure: dict[str, Any] = {}
    for name, value in (("repeats", repeats), ("precision", precision)):
        if value is not None:
            measure[name] = value
            command += [f"--{name}", str(value)]
    if bandwidth:
        measure["bandwidth"] = True
        command.append("--bandwidth")

    setup = setup_of(experiment, measure=measure or None, label=label)
    if layouts:
        for layout in layouts:
            command += ["--layout", layout]
        with located("--layout"):
            parsed_layouts = [parse_layout(layout) for layout in layouts]
        setup = setup.at_layouts(parsed_layouts)
    return _measure(setup, dry_run, command, **options)


@click.command()
@click.option("--budget", metavar="2m", default="2m", help="How long it may take.  [default: 2m]")
@limit_options
@label_option
@run_options
def tune(experiment: str, budget: str, label: str | None, **options: Any) -> int:
    """Find the best layout within a time budget, with no grid to write.

    Plausible layouts race, and the finalists are measured afresh. The experiment's [[grid]] is
    not used.

    \b
    Example:
      throughput tune experiment.toml --budget 1m --max-memory 32GB
    """
    from throughput.experiment.read import parse_limits
    from throughput.experiment.setup import setup_of

    limits = parse_limits(options.pop("max_memory"), options.pop("max_latency"))
    # The empty `blocks` replace the file's [[grid]], since `tune` chooses its own layouts.
    setup = setup_of(experiment, blocks={}, label=label).within_budget(budget, limits)
    return _measure(setup, dry_run=False, resumable=[], **options)


def _measure(setup: Any, dry_run: bool, resumable: list[str], as_json: bool, **options: Any) -> int:
    """Run a grid or a tuning with a progress bar, print its report, and return the exit status.

    `setup` is the `ExperimentSetup` to measure, and `options` are the command's other options, such
    as `out`. `resumable` is the command that would resume it, and is empty if none can.
    """
    from throughput.api.experiments import measured
    from throughput.cli.progress import showing_progress

    # The bar must be gone before the report is printed, but the live page stays until after that.
    with ExitStack() as stack:
        with showing_progress(as_json, resumable, **options) as options_with_bar:
            run = stack.enter_context(measured(setup, options_with_bar, dry_run))
        show_run(run, as_json)
    return status_of(run)


@click.command()
@click.option("--sizes", metavar="1MiB,64MiB", default="", help="Each process's working sets.")
@click.option(
    "--processes", metavar="1,2", default="", help="Process counts; cores and cpus work too."
)
@scheduler_option
@json_option
def probe(sizes: str, processes: str, scheduler: str | None, as_json: bool) -> int:
    """Describe this machine, and measure its memory bandwidth.

    By default the sizes run from inside the caches to far beyond them, and the counts from one
    process to one for each CPU. On a cluster it does so for every host, and also measures
    transfers between workers.

    \b
    Example:
      throughput probe --sizes 1MiB,256MiB --processes 1,2
    """
    from throughput.benchmark.runs import probe_cluster, probe_here
    from throughput.cli.progress import showing_progress
    from throughput.reporting.probe_report import probe_report
    from throughput.units import parse_bytes

    with located("--sizes"):
        sizes_in_bytes = [parse_bytes(text) for text in sizes.split(",") if text.strip()]
    counts = [text for text in processes.split(",") if text.strip()]
    with showing_progress(as_json) as progress:
        if scheduler:
            result = probe_cluster(scheduler, sizes_in_bytes, counts, progress.observer)
        else:
            result = probe_here(sizes_in_bytes, counts, progress.observer)
    show(result, probe_report(result), as_json)
    return FAILED if result.lost_hosts else DONE


@click.command()
@click.option("--layout", metavar="ID", help="The layout to train at, such as 8x2.")
@click.option("--from", "source", metavar="RUN", help="Train at this run's best layout.")
@click.option(
    "--params-from",
    metavar="RUN",
    type=PATH,
    help="With by, give each group the parameters that it chose in this sweep.",
)
@click.option(
    "--retrain",
    is_flag=True,
    help="With --params-from, make only each group's final fit, with no folds and no scores.",
)
@resume_option
@click.option(
    "--accept-code-change",
    is_flag=True,
    help="With --resume, keep the finished models although the workload's code has changed.",
)
@run_options
def sweep(
    experiment: str,
    layout: str | None,
    source: str | None,
    params_from: Path | None,
    retrain: bool,
    accept_code_change: bool,
    as_json: bool,
    **options: Any,
) -> int:
    """Train the real models of an experiment's [sweep] section.

    That is a cross-validated search for xgboost and scikit-learn, or a number of different models
    for a function or a command. With by, it is a model for each group of rows. With no layout it
    picks one.

    \b
    Examples:
      throughput sweep experiment.toml --out reports/search
      throughput sweep experiment.toml --from reports/first --resume
    """
    if layout and source:
        raise click.UsageError("Give --layout or --from, not both.")
    from throughput.api.experiments import swept
    from throughput.api.run import load_measured
    from throughput.api.workers import best_for_here, usable_layout
    from throughput.cli.progress import showing_progress
    from throughput.experiment.setup import setup_of
    from throughput.search.callers.sweeps.plan import require_same_work_as

    section: dict[str, Any] = {"retrain": True} if retrain else {}
    if params_from:
        section["params_from"] = str(params_from.resolve())
    # The empty `blocks` replace the file's [[grid]], since a sweep runs at one layout.
    setup = setup_of(experiment, blocks={}, sweep=section or None)
    if setup.loader.library_module:
        # The model is a library's, so skip the second or so that Python would spend collecting
        # objects at exit. A user's own must be collected, since one may hold an unflushed file.
        atexit.register(gc.freeze)

    # On a cluster, the layout need not fit this machine.
    machine = None if options["scheduler"] else setup.machine
    if source:
        with located("--from"):
            run = load_measured(source)
            require_same_work_as(run._figures, setup)
            best = best_for_here(run, machine) if machine else run.best
            layout = best.id
    chosen_layout = usable_layout(layout, machine) if layout else None

    command = ["sweep", experiment]  # What to type again, to resume the sweep.
    if layout:
        command += ["--layout", layout]
    if params_from:
        command += ["--params-from", str(params_from)]
    if retrain:
        command.append("--retrain")

    # The bar must be gone before the report is printed, but the live page stays until after that.
    with ExitStack() as stack:
        with showing_progress(as_json, command, **options) as options_with_bar:
            sweeping = swept(setup, chosen_layout, options_with_bar, accept_code_change)
            result = stack.enter_context(sweeping)
        show_sweep(result, as_json)
    return FAILED if "failed" in result._statuses else DONE


@click.command()
@click.argument("run", type=PATH)
@click.argument("data", type=PATH)
@click.option("--out", metavar="FILE", type=PATH, help="A new CSV file.  [default: stdout]")
@reading_options
@json_option
def predict(run: Path, data: Path, out: Path | None, as_json: bool, **options: Any) -> None:
    """Predict raw rows with the model that a sweep saved.

    DATA is a CSV, TSV, Parquet or libsvm file, or a workbook, with the model's columns in any
    order. The result has a row for each of its rows: the prediction, and each class's probability.

    \b
    Example:
      throughput predict reports/search new.csv --out predictions.csv
    """
    from throughput.api.predicting import predict_file
    from throughput.experiment.schema import data_spec
    from throughput.reporting.group_report import describe_fallback_rows
    from throughput.reporting.sweep_report import describe_unseen_levels
    from throughput.units import plural

    stream = None if as_json else sys.stdout
    with reading(options) as data_options:
        result = predict_file(run, data, data_spec(data_options), out, stream)

    if as_json:
        show(result, (), as_json)
    if result.unseen:
        tell(f"Warning: {describe_unseen_levels(result.unseen)}")
    if result.empty_rows:
        tell(
            f"Warning: the file has {plural(result.empty_rows, 'row')} with every cell empty. Each "
            "has a prediction from missing values, so that the result lines up with the file."
        )
    # In a sweep by groups, one model of all rows predicts those whose group has no model.
    if result.fallback_rows:
        tell(describe_fallback_rows(result.fallback_rows))
    if out:
        tell(f"Wrote {plural(result.rows, 'prediction')} to {out}.")


@click.command(context_settings={"allow_interspersed_args": False})
@click.option("--layout", metavar="ID", help="The layout to run at, such as 8x2.")
@click.option("--from", "source", metavar="RUN", help="Run at this run's best layout.")
@click.option(
    "--models",
    metavar="N",
    type=click.IntRange(1, 10**9),
    help="How many times to run it.  [default: once for each worker]",
)
@click.argument("argv", metavar="-- PROGRAM [ARGUMENT]...", nargs=-1, required=True)
def run(layout: str | None, source: str | None, models: int | None, argv: tuple[str, ...]) -> int:
    """Run your own program, unchanged, in a layout.

    Each copy gets its worker's CPUs, thread variables and GPU. Its arguments may hold {index},
    {threads} and {device}. With {workers} it starts its own pool, and gets the whole layout.

    \b
    Example:
      throughput run --layout 8x2 --models 500 -- python train.py {index}
    """
    if bool(layout) == bool(source):
        raise click.UsageError("Give either --layout or --from.")
    from throughput.api.workers import best_for_here, usable_layout
    from throughput.local.copies import run_copies
    from throughput.machine.resources import this_machine
    from throughput.units import duration, figure, plural

    machine = this_machine()
    if source:
        from throughput.api.run import load_measured

        with located("--from"):
            layout = best_for_here(load_measured(source), machine).id
    chosen_layout = usable_layout(layout or "", machine)

    runs, failures, seconds = run_copies(argv, machine, chosen_layout, models, tell)
    outcome = f"{failures:,} failed" if failures else f"{figure(seconds / runs)} s each"
    tell(f"{plural(runs, 'run')} at {chosen_layout} took {duration(seconds)}: {outcome}.")
    return FAILED if failures else DONE
