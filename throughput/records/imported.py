"""A run that was made from someone else's table."""

from typing import Annotated

from msgspec import Meta, Struct

from throughput.records.layout import Layout, Variant


class ImportedManifest(Struct, frozen=True, tag_field="kind", tag="imported"):
    """`source` is the table's file name. `notes` say what was left out of it."""

    format: int
    created: str
    label: str | None
    source: str
    cores: int | None
    cpus: int | None
    notes: tuple[str, ...] = ()


class Reported(Struct, frozen=True):
    """One row of the table. Only a run's own `layouts.csv` gives the last two."""

    layout: Layout
    variant: Variant
    seconds_per_model: Annotated[float, Meta(gt=0)]
    models: int | None = None
    interval: tuple[float, float] | None = None
    best: bool = False
