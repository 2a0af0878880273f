"""The commands that work from runs: `report`, `plan`, `import`, `compare` and `history`.

A run is the folder of results that one command stored. It times layouts, such as 8x2 for 8 workers
with 2 threads each, or it is a sweep, which trains the real models. The `shareable_` functions hide
possible secrets from the files, which people send on.
"""

from pathlib import Path
from typing import Any

import click

from throughput.cli.options import (
    PATH,
    json_option,
    label_option,
    limit_options,
    reading,
    reading_options,
)
from throughput.cli.output import DONE, FAILED, SLOWER, UNPROVEN, show, show_run, show_sweep, tell
from throughput.errors import InputError, located


@click.command()
@click.argument("run")
@json_option
def report(run: str, as_json: bool) -> None:
    """Print a stored run again, and rewrite its report.html, report.md and layouts.csv.

    \b
    Example:
      throughput report reports/first --json
    """
    from throughput.api.run import Run, load

    stored = load(run)
    if isinstance(stored, Run):
        show_run(stored, as_json)
    else:
        show_sweep(stored, as_json)


@click.command()
@click.argument("runs", metavar="RUN...", nargs=-1, required=True)
@click.option("--models", metavar="N", type=int, required=True, help="How many there are to train.")
@click.option("--deadline", metavar="2h", help="Use the fewest machines that finish in this time.")
@click.option("--machines", metavar="N", type=int, help="Use this many machines.  [default: 1]")
@click.option(
    "--price",
    metavar="RUN=PER_HOUR",
    multiple=True,
    help="The price of one such machine for an hour. Repeatable; a number alone is for all.",
)
@click.option("--layout", metavar="ID", help="Use this layout, measured or between two that were.")
@click.option("--variant", metavar="rows=10000", help="Which variant; or rows between two sizes.")
@limit_options
@click.option(
    "--what-if",
    metavar="cores=64,price=3.06",
    multiple=True,
    help="Give the best case of a machine that was not measured. It also takes name, vcpus, "
    "gpus and memory. Repeatable.",
)
@click.option(
    "--prices", metavar="TABLE", type=PATH, help="A CSV file with a --what-if in each row."
)
@click.option("--retrain", is_flag=True, help="Of a sweep with by, plan only the final fits.")
@click.option("--out", metavar="DIR", type=PATH, help="Write the capacity report.")
@json_option
def plan(runs: tuple[str, ...], price: tuple[str, ...], as_json: bool, **options: Any) -> None:
    """Plan the layout, time, machines and cost for a number of models.

    Each RUN, which may be a finished sweep, stands for a kind of machine. Several are ranked,
    best first.

    \b
    Example:
      throughput plan reports/first --models 5000 --deadline 2h --price 3.06
    """
    from throughput.api import capacity

    price_by_run = {}
    for text in price:
        run, _, amount = text.rpartition("=")  # A number alone has the run "", which means all.
        try:
            price_by_run[run] = float(amount)
        except ValueError:
            raise InputError(f'--price: "{text}" is not like 1.20 or {runs[0]}=1.20') from None

    planned = capacity.plan(runs, price=price_by_run, **options)
    show(planned._result, planned._document(), as_json)
    if options["out"]:
        tell(f"Report: {options['out'] / 'capacity.html'}")


@click.command("import")
@click.argument("table", type=PATH)
@click.option("--out", metavar="RUN", type=PATH, required=True, help="The new run's folder.")
@click.option(
    "--cores", metavar="N", type=click.IntRange(1, 10**6), help="That machine's physical cores."
)
@click.option(
    "--cpus",
    metavar="N",
    type=click.IntRange(1, 10**6),
    help="Its logical CPUs, siblings included.",
)
@label_option
@reading_options
@json_option
def import_table(
    table: Path,
    out: Path,
    cores: int | None,
    cpus: int | None,
    label: str | None,
    as_json: bool,
    **options: Any,
) -> None:
    """Make a run from a table measured elsewhere.

    TABLE needs a column seconds_per_model, and may have workers, threads, gpus, procs_per_gpu,
    streams and models. Repeated rows are repeats.

    \b
    Example:
      throughput import timings.csv --cores 36 --cpus 72 --out reports/study
    """
    from throughput.api import run as runs

    # `reading` picks out the options that were given, and words its errors in terms of them.
    with reading(options) as data_options:
        run = runs.import_table(table, out, cores, cpus, label, **data_options)
    show_run(run, as_json)


@click.command()
@click.argument("a", type=PATH)
@click.argument("b", type=PATH)
@click.option(
    "--fail-if-slower",
    metavar="5%",
    help="Exit with status 3 if B is surely slower by more than this at any layout, and "
    "with 4 if that is not ruled out.",
)
@click.option(
    "--out",
    metavar="DIR",
    type=PATH,
    help="Where report.html goes, and the experiments' runs as a and b.",
)
@json_option
def compare(a: Path, b: Path, fail_if_slower: str | None, out: Path | None, as_json: bool) -> int:
    """Say what changed in speed from A to B, and in the environment.

    Each is a run or an experiment file, which is measured first. Two files are measured in turn,
    which shows far smaller changes than two separate runs can.

    \b
    Example:
      throughput compare old.toml new.toml --fail-if-slower 5%
    """
    from throughput.analysis.comparison import USUAL_THRESHOLD, unproven
    from throughput.api import changes
    from throughput.cli.progress import showing_progress
    from throughput.reporting.comparison_report import comparison_report, comparison_rows
    from throughput.units import listing, parse_percent

    is_gate = fail_if_slower is not None
    with located("--fail-if-slower"):
        threshold = parse_percent(fail_if_slower or "") if is_gate else USUAL_THRESHOLD
    with showing_progress(as_json) as progress:
        result = changes.compare(a, b, threshold, out, progress.observer)

    show(result, comparison_report(result), as_json)
    if out:
        from throughput.reporting.files import write_files
        from throughput.reporting.redaction import shareable_comparison

        document = comparison_report(shareable_comparison(result), full=True)
        table = ("comparison.csv", comparison_rows(result))
        page = write_files(out, "report", "Comparison", document, table)
        tell(f"Report: {page}")

    if is_gate and any(row.verdict == "slower" for row in result.layouts):
        return SLOWER
    # An unmatched layout lacks a time on one side or both, and `a` and `b` are their statuses.
    # A gate must not pass for want of anything to look at.
    has_failures = any({row.a, row.b} & {"failed", "timeout"} for row in result.unmatched)
    # A folder is a stored run, and a file is an experiment that has just been measured.
    was_measured_now = not (a.is_dir() and b.is_dir())
    if (is_gate or was_measured_now) and (has_failures or not result.layouts):
        return FAILED
    doubtful = unproven(result) if is_gate else []
    if doubtful:
        tell(f"A slowdown of over {fail_if_slower} is not ruled out at {listing(doubtful)}.")
        return UNPROVEN
    return DONE


@click.command()
@click.argument("folders", metavar="RUN...", nargs=-1, required=True, type=PATH)
@click.option(
    "--out",
    metavar="DIR",
    type=PATH,
    help="Where the charts and history.csv go.  [default: a new folder under reports/]",
)
@json_option
def history(folders: tuple[Path, ...], out: Path | None, as_json: bool) -> None:
    """Find the steps and the drift in many runs.

    The runs are taken in the order given, so list the oldest first. Numbered folders that a shell
    has sorted as text are taken in the order of their numbers.

    \b
    Example:
      throughput history runs/1 runs/2 runs/3 --out history
    """
    from throughput import store
    from throughput.analysis.history import history_of, tracks_of
    from throughput.api.changes import timed_runs
    from throughput.reporting.files import require_unused, write_files
    from throughput.reporting.history_report import history_charts, history_report, history_rows
    from throughput.reporting.redaction import shareable_history

    if out:
        require_unused(out, "history", "history.csv")
    runs = timed_runs(folders)
    # A track is one layout's times through the runs. Its steps are sudden changes, and its drift is
    # the gradual change.
    tracks = tracks_of(runs)
    if not tracks:
        raise InputError("no layout was timed in two of these runs, so there is nothing to follow")
    result = history_of(runs, tracks)
    show(result, history_report(result), as_json)

    document = history_report(shareable_history(result), history_charts(runs, tracks))
    table = ("history.csv", history_rows(runs, tracks))
    if not out:
        out = store.REPORTS / "history"
        if out.exists():
            out = store.new_folder("history")
    page = write_files(out, "history", "History", document, table)
    tell(f"Report: {page}")
