"""Makes a run from a table that was measured elsewhere."""

from pathlib import Path
from typing import Any

from throughput import store
from throughput.api.run import Run, load_measured
from throughput.errors import InputError
from throughput.experiment.published import read_published
from throughput.experiment.schema import data_spec
from throughput.records.run import FORMAT, ImportedManifest, now
from throughput.reporting.terminal import printable


def import_table(
    table: Path, out: Path, cores: int | None, cpus: int | None, label: str | None, **reading: Any
) -> Run:
    """`reading` are keys of `[data]` that say how to read the file."""
    if cores and cpus and cores > cpus:
        raise InputError(f"--cores {cores} is more than --cpus {cpus}; CPUs include siblings")
    records, shown_cpus, notes = read_published(table, data_spec(reading))
    cpus = cpus or shown_cpus
    name, label = printable(table.name), label and printable(label)
    with store.write_run(out, table.stem, resume=False) as writer:
        writer.append(*records)  # First, so that a run with a manifest is always whole.
        writer.begin(ImportedManifest(FORMAT, now(), label, name, cores, cpus, tuple(notes)))
    return load_measured(out)
