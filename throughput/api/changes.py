"""What `compare` and `history` do."""

import re
from collections.abc import Sequence
from pathlib import Path

from throughput import store
from throughput.analysis import comparison
from throughput.analysis.timings import Timed, key_of, timed_run, timed_table
from throughput.api.run import load_measured, possible_values
from throughput.errors import InputError
from throughput.observer import Observer
from throughput.records.run import ClusterManifest, ImportedManifest, Manifest
from throughput.units import listing, natural_order

MAX_RUNS = 10_000


def compare(
    a: Path, b: Path, threshold: float, out: Path | None, observer: Observer
) -> comparison.Comparison:
    """Compare two runs. An experiment is measured first: two of them in turn."""
    if missing := next((path for path in (a, b) if not path.exists()), None):
        raise InputError(f"{missing}: there is no such run or experiment")
    tables = [path for path in (a, b) if path.suffix.lower() in (".csv", ".tsv") and path.is_file()]
    if tables:
        raise InputError(f"{tables[0]}: make a run of this table first, with `throughput import`")
    if out:
        from throughput.reporting.files import require_unused

        require_unused(out, "report", "comparison.csv")
    if not a.is_dir() and not b.is_dir():
        from throughput.api.timed_groups import with_its_groups
        from throughput.benchmark.runs import run_pair
        from throughput.experiment.setup import setup_of

        a, b = run_pair(
            [with_its_groups(setup_of(own)) for own in (a, b)], threshold, out, observer
        )
    elif not b.is_dir():
        b = _measure_like(timed(a), b, out and out / "b", observer)
    elif not a.is_dir():
        a = _measure_like(timed(b), a, out and out / "a", observer)
    return comparison.compare(timed(a), timed(b), threshold)


def _measure_like(stored: Timed, experiment: Path, out: Path | None, observer: Observer) -> Path:
    """Measure an experiment as `grid` would, but with no trials of memory bandwidth."""
    from throughput.api.timed_groups import with_its_groups
    from throughput.benchmark.runs import run_grid
    from throughput.experiment.setup import RunOptions, setup_of

    setup = setup_of(experiment, measure={"bandwidth": False})
    grid = setup.experiment.grid
    if not any(key_of(grid.variants[c.variant], c.layout) in stored.layouts for c in grid.cells):
        raise InputError(f"{experiment} shares no layout with {stored.run}; use the same [[grid]]")
    options = RunOptions(out, dashboard="off", observer=observer)
    return run_grid(with_its_groups(setup), options)


def timed_runs(folders: Sequence[Path]) -> list[Timed]:
    if not 2 <= len(folders) <= MAX_RUNS:
        raise InputError(f"a history needs from 2 to {MAX_RUNS:,} runs, oldest first")
    return list(map(timed, _in_order(folders)))


def _in_order(folders: Sequence[Path]) -> Sequence[Path]:
    """Undo a shell's sorting of numbered folders, which puts run-10 before run-2."""
    for name in (str, lambda folder: re.sub(r"\W", "", str(folder))):  # A locale may skip marks.
        names = list(map(name, folders))
        if names == sorted(names) and len({re.sub(r"[0-9]+", "0", text) for text in names}) == 1:
            return sorted(folders, key=natural_order)
    return folders


def timed(folder: Path) -> Timed:
    manifest, records = store.read_any_run(folder)
    with possible_values(folder):
        if isinstance(manifest, Manifest):
            return timed_run(manifest, records, str(folder))
        if isinstance(manifest, ImportedManifest):
            return timed_table(manifest, records, str(folder))
    if not isinstance(manifest, ClusterManifest):
        raise InputError(f"{folder}: this is a sweep, which times no layouts")
    whole = load_measured(folder)._figures
    if len(whole.runs) > 1:
        raise InputError(f"{folder} has several kinds of host; use one of {listing(whole.runs)}")
    manifest, trials = store.read_run(store.host_folder(folder, whole.host or ""))
    return timed_run(manifest, trials, str(folder))
