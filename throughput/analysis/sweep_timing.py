"""The speed of a finished sweep, in the form of a run that timed one layout, for a plan to use.

A sweep trains the user's real models: a search, calls of the user's code, or a model for each group
of rows. A sweep by groups may also train one fallback model of all rows. A plan forecasts the time
and machines for some number of models. An `Invocation` records one command's work on a sweep.
"""

import math
from collections.abc import Sequence
from statistics import fmean, stdev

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
from throughput.stats import MIN_REPEATS_FOR_INTERVAL, Interval, around, t_critical_value


class SweepTiming(Summary, frozen=True, kw_only=True):
    """A finished sweep's speed, as the summary of a run with one layout.

    `unit` says what one of its `models` is. No number of machines beats `longest_seconds`, which
    is the time of its slowest model.
    """

    section: SweepSection
    unit: str
    models: int
    longest_seconds: float


def sweep_timing_of(
    manifest: SweepManifest, records: Sequence[SweepRecord], run: str, retrain: bool = False
) -> SweepTiming:
    """Return a sweep's speed for a plan to use, or raise `InputError` if it can't be known.

    A model's time is its share of the time for which the workers were up, idle or not. With
    `retrain`, a model is only a group's final fit, without its search for parameters, and has that
    fit's part of this time.
    """
    about = manifest.about
    section = about.experiment.sweep
    invocation = _only_invocation(records)
    assert section and invocation.worker_seconds
    fits = [record for record in records if isinstance(record, Fitted | GroupFitted)]
    failures = sum(bool(fit.error) for fit in fits)
    if failures:
        raise InputError(f"{failures:,} of its models failed, so its time says too little")

    layout = Layout.parse(invocation.layout)
    training_seconds = invocation.worker_seconds / layout.models_at_once
    data_seconds = about.groups.data_seconds if about.groups else 0
    startup_seconds = max(0, invocation.seconds - training_seconds - data_seconds)

    seconds = [fit.seconds for fit in fits]
    if retrain:
        final_seconds = _final_fit_seconds(fits)
        training_seconds *= sum(final_seconds) / sum(seconds)
        seconds = final_seconds
    # The model of all rows grows with the groups, so each bears a part of it.
    seconds = [time for time, fit in zip(seconds, fits, strict=True) if not _is_of_all_rows(fit)]

    # A plan counts whole waves, each being one model on every worker. So this gives the sweep's
    # own time for the sweep's own models.
    waves = math.ceil(len(seconds) / layout.models_at_once)
    latency = training_seconds / waves
    seconds_per_model = latency / layout.models_at_once

    peak_memory = invocation.peak_memory
    if peak_memory and about.groups:  # A plan adds what its own number of groups takes.
        # `data_bytes` is only an upper estimate, so at least half of the peak is kept.
        peak_memory = max(peak_memory // 2, peak_memory - about.groups.data_bytes)

    row = Row.of(
        layout,
        Variant(),
        repeats=1,
        models=len(seconds),
        seconds_per_model=seconds_per_model,
        seconds_per_model_interval=_interval_of_mean(seconds_per_model, seconds),
        latency=Latency(latency),
        peak_memory=peak_memory,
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
        startup_seconds=startup_seconds,
        machine=about.machine,
        environment=about.environment,
        experiment_file=about.experiment_file,
        groups=about.groups,
        section=section,
        unit=_unit(section, isinstance(about.experiment.workload, EstimatorSpec), retrain),
        models=len(seconds),
        # A large group's search was divided among the workers, and so took less than its sum.
        longest_seconds=min(training_seconds, max(seconds)),
    )


def _only_invocation(records: Sequence[SweepRecord]) -> Invocation:
    """Return the record of the one command that trained a whole sweep, or raise `InputError`."""
    invocations = [record for record in records if isinstance(record, Invocation)]
    if not invocations:
        raise InputError("this sweep is unfinished, so its speed is not known")
    if len(invocations) > 1 or not invocations[0].worker_seconds:
        raise InputError(
            "a plan needs a sweep that one command trained on one machine, and this one was "
            "resumed, ran on a cluster or is from an older release; sweep again with another --out"
        )
    return invocations[0]


def _final_fit_seconds(fits: Sequence[Fitted | GroupFitted]) -> list[float]:
    """Return the time of each group's final fit, or raise `InputError` if any was not recorded."""
    if not isinstance(fits[0], GroupFitted):
        raise InputError("--retrain: this is for a sweep with by")
    seconds = [fit.fit_seconds for fit in fits if isinstance(fit, GroupFitted) and fit.fit_seconds]
    if len(seconds) < len(fits):
        raise InputError("--retrain: version 0.2 did not time the final fits; sweep again")
    return seconds


def _is_of_all_rows(fit: Fitted | GroupFitted) -> bool:
    return isinstance(fit, GroupFitted) and fit.group == ALL_ROWS


def _interval_of_mean(value: float, seconds: Sequence[float]) -> Interval | None:
    """Return an interval around `value` that is as wide, relatively, as that of the mean `seconds`.

    It allows for a sweep's models being only a sample of those that are planned.
    """
    if len(seconds) < MIN_REPEATS_FOR_INTERVAL or not any(seconds):
        return None
    relative_error = stdev(seconds) / fmean(seconds) / math.sqrt(len(seconds))
    return around(value, t_critical_value(len(seconds) - 1) * relative_error)


def _unit(section: SweepSection, is_search: bool, retrain: bool) -> str:
    """Say in words what one model of a sweep is, for a plan that counts them.

    `retrain` is the plan's option to count only each group's final fit.
    """
    if not section.key_columns:
        return "one candidate on one fold" if is_search else "one call of the workload"
    if retrain or section.retrain:
        return "one group's final fit, as `sweep --params-from RUN --retrain` makes it"
    return "one group" + (", with its whole search" if is_search else "")
