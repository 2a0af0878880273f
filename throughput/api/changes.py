"""What the commands `compare` and `history` do: find changes of speed between runs.

A run is a folder with the timings of an experiment's layouts, such as 8 workers with 2 threads
each. `with_its_groups` makes each timed model one group's, if the experiment has a model for each
group of rows.
"""

import re
from collections.abc import Sequence
from pathlib import Path

from throughput import store
from throughput.analysis import comparison
from throughput.analysis.timings import RunTimings, key_of, timed_run, timed_table
from throughput.api.run import blaming_damaged_run, load_measured
from throughput.errors import InputError
from throughput.observer import Observer
from throughput.records.run import ClusterManifest, ImportedManifest, Manifest
from throughput.units import listing, natural_order

MAX_RUNS = 10_000


def compare(
    a: Path, b: Path, threshold: float, out: Path | None, observer: Observer
) -> comparison.Comparison:
    """Compare two runs, each given as its folder or as an experiment file that is measured first.

    Two experiments are measured in turn, into `out`. `threshold` is the least change that counts.
    It is a share, as in 0.05. The `observer` is told of the progress.
    """
    for path in (a, b):
        if not path.exists():
            raise InputError(f"{path}: there is no such run or experiment")
    for path in (a, b):
        if path.suffix.lower() in (".csv", ".tsv") and path.is_file():
            raise InputError(f"{path}: make a run of this table first, with `throughput import`")
    if out:
        from throughput.reporting.files import require_unused

        require_unused(out, "report", "comparison.csv")

    if not a.is_dir() and not b.is_dir():
        from throughput.api.timed_groups import with_its_groups
        from throughput.benchmark.runs import run_pair
        from throughput.experiment.setup import setup_of

        setups = [with_its_groups(setup_of(experiment)) for experiment in (a, b)]
        a, b = run_pair(setups, threshold, out, observer)
    elif not b.is_dir():
        b = _measure_like(timings_of(a), b, out / "b" if out else None, observer)
    elif not a.is_dir():
        a = _measure_like(timings_of(b), a, out / "a" if out else None, observer)
    return comparison.compare(timings_of(a), timings_of(b), threshold)


def _measure_like(
    stored: RunTimings, experiment: Path, out: Path | None, observer: Observer
) -> Path:
    """Measure an experiment that is to be compared with a stored run, and return its folder.

    It is measured as `grid` would, but with no trials of memory bandwidth, which a comparison does
    not use.
    """
    from throughput.api.timed_groups import with_its_groups
    from throughput.benchmark.runs import run_grid
    from throughput.experiment.setup import RunOptions, setup_of

    setup = setup_of(experiment, measure={"bandwidth": False})
    grid = setup.experiment.grid
    # A cell is one layout at one variant, which is a choice of rows and parameters.
    keys = (key_of(grid.variants[cell.variant], cell.layout) for cell in grid.cells)
    if not any(key in stored.layouts for key in keys):
        raise InputError(f"{experiment} shares no layout with {stored.run}; use the same [[grid]]")

    options = RunOptions(out, dashboard="off", observer=observer)
    return run_grid(with_its_groups(setup), options)


def timed_runs(folders: Sequence[Path]) -> list[RunTimings]:
    """Return the timings of a history's runs, oldest first."""
    if not 2 <= len(folders) <= MAX_RUNS:
        raise InputError(f"a history needs from 2 to {MAX_RUNS:,} runs, oldest first")
    return [timings_of(folder) for folder in _in_numeric_order(folders)]


def _in_numeric_order(folders: Sequence[Path]) -> Sequence[Path]:
    """Undo a shell's sorting of numbered folders, which puts run-10 before run-2.

    Folders keep their order unless they are sorted as text, and differ only in their numbers.
    """
    paths = [str(folder) for folder in folders]
    without_marks = [re.sub(r"\W", "", path) for path in paths]  # Some locales sort these.
    for names in (paths, without_marks):
        patterns = {re.sub(r"[0-9]+", "0", name) for name in names}
        if names == sorted(names) and len(patterns) == 1:
            return sorted(folders, key=natural_order)
    return folders


def timings_of(folder: Path) -> RunTimings:
    """Return a stored run's timings for comparing. A cluster must have only one kind of host."""
    manifest, records = store.read_any_run(folder)
    with blaming_damaged_run(folder):
        if isinstance(manifest, Manifest):
            return timed_run(manifest, records, str(folder))
        if isinstance(manifest, ImportedManifest):
            return timed_table(manifest, records, str(folder))
    if not isinstance(manifest, ClusterManifest):
        raise InputError(f"{folder}: this is a sweep, which times no layouts")

    # A cluster has a run for each kind of host. `host` is the typical one, which stands for all.
    cluster = load_measured(folder)._figures
    if len(cluster.runs) > 1:
        raise InputError(f"{folder} has several kinds of host; use one of {listing(cluster.runs)}")
    manifest, trials = store.read_run(store.host_folder(folder, cluster.host or ""))
    return timed_run(manifest, trials, str(folder))
