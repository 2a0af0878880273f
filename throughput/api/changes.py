"""What `compare` and `history` do."""

import re
from collections.abc import Sequence
from pathlib import Path

from throughput import store
from throughput.analysis import comparison
from throughput.analysis.timings import Timed, timed_run, timed_table
from throughput.api.run import load_measured, possible_values
from throughput.errors import InputError
from throughput.observer import Observer
from throughput.records.run import ClusterManifest, ImportedManifest, Manifest
from throughput.units import listing, natural_order

MAX_RUNS = 10_000


def parse_threshold(text: str) -> float:
    if not (found := re.fullmatch(r"\s*(\d{1,4}(?:\.\d+)?|\.\d+)\s*%\s*", text)):
        raise InputError(f'--fail-if-slower: "{text}" is not a percentage; write one like 5%')
    return float(found[1]) / 100


def compare(
    a: Path, b: Path, threshold: float, out: Path | None, observer: Observer
) -> comparison.Comparison:
    """Compare two runs, or two experiments once they have been measured."""
    if missing := next((path for path in (a, b) if not path.exists()), None):
        raise InputError(f"{missing}: there is no such run or experiment")
    if a.is_dir() != b.is_dir():
        raise InputError("give two runs or two experiment files, not one of each")
    tables = [path for path in (a, b) if path.suffix.lower() in (".csv", ".tsv") and path.is_file()]
    if tables:
        raise InputError(f"{tables[0]}: make a run of this table first, with `throughput import`")
    if not a.is_dir():
        from throughput.benchmark.runs import run_pair
        from throughput.experiment.setup import setup_of

        a, b = run_pair([setup_of(a), setup_of(b)], threshold, out, observer)
    elif out:
        raise InputError("--out is for the runs that two experiment files make; leave it out")
    return comparison.compare(timed(a), timed(b), threshold)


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
