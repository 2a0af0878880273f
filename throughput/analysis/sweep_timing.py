"""The speed of a finished sweep, in the form of a run that timed one layout, for a plan to use."""

import math
from collections.abc import Sequence

from throughput.analysis.results import Best, Latency, Row, Summary
from throughput.errors import InputError
from throughput.records.experiment import EstimatorSpec, SweepSection
from throughput.records.layout import Layout, Variant
from throughput.records.run import (
    ALL_ROWS,
    Fitted,
    GroupFitted,
    Invocation,
    SweepManifest,
    SweepRecord,
)


class SweepTiming(Summary, frozen=True, kw_only=True):
    """`unit` says what one of its `models` is. No number of machines beats `longest_seconds`."""

    section: SweepSection
    unit: str
    models: int
    longest_seconds: float


def timing_of(manifest: SweepManifest, records: Sequence[SweepRecord], run: str) -> SweepTiming:
    """A model's time is its share of the time for which the workers were up, idle or not."""
    about, ends = manifest.about, [own for own in records if isinstance(own, Invocation)]
    if not ends or not about.experiment.sweep:
        raise InputError("this sweep is unfinished, so its speed is not known")
    if len(ends) > 1 or not (worker_seconds := ends[0].worker_seconds):
        raise InputError(
            "a plan needs a sweep that one command trained on one machine, and this one was "
            "resumed, ran on a cluster or is from an older release; sweep again with another --out"
        )
    fits = [own for own in records if isinstance(own, Fitted | GroupFitted)]
    if failed := sum(bool(fit.error) for fit in fits):
        raise InputError(f"{failed:,} of its models failed, so its time says too little")
    section, layout = about.experiment.sweep, Layout.parse(ends[0].layout)
    is_search = isinstance(about.experiment.workload, EstimatorSpec)
    if section.key_columns:
        unit = "one group" + (", with its whole search" if is_search else "")
        fits = [fit for fit in fits if isinstance(fit, GroupFitted) and fit.group != ALL_ROWS]
    else:
        unit = "one candidate on one fold" if is_search else "one call of the workload"
    training_seconds = worker_seconds / layout.models_at_once
    # A plan counts whole waves, so this gives the sweep's own time for the sweep's own models.
    latency = training_seconds / math.ceil(len(fits) / layout.models_at_once)
    row = Row.of(
        layout,
        Variant(),
        repeats=1,
        models=len(fits),
        seconds_per_model=latency / layout.models_at_once,
        latency=Latency(latency),
    )
    return SweepTiming(
        format=manifest.format,
        run=run,
        name=about.experiment.name,
        label=about.label,
        created=about.created,
        complete=True,
        baseline=layout.id,
        cores=about.machine.cores,
        cpus=len(about.machine.cpus),
        best=(Best(layout.id, Variant(), ()),),
        layouts=(row,),
        findings=(),
        warnings=(),
        workload=about.experiment.workload,
        workload_fingerprint=about.workload_fingerprint,
        data=about.data,
        startup_seconds=max(0, ends[0].seconds - training_seconds),
        machine=about.machine,
        environment=about.environment,
        experiment_file=about.experiment_file,
        section=section,
        unit=unit,
        models=len(fits),
        # A large group's search was divided among the workers, and so took less than its sum.
        longest_seconds=min(training_seconds, max(fit.seconds for fit in fits)),
    )
