"""Pools the telemetry of a layout's trials."""

from collections import defaultdict
from collections.abc import Sequence

from throughput.analysis.results import Rates
from throughput.records.telemetry import GpuTelemetry, Telemetry
from throughput.records.trial import Trial
from throughput.stats import max_known, mean_known

_COUNTED = (
    "voluntary_switches",
    "involuntary_switches",
    "minor_faults",
    "major_faults",
    "disk_read_bytes",
    "disk_write_bytes",
    "network_received_bytes",
    "network_sent_bytes",
)


def per_second(windows: Sequence[Telemetry], field: str) -> float | None:
    known = [(total, w.seconds) for w in windows if (total := getattr(w, field)) is not None]
    return sum(total for total, _ in known) / sum(span for _, span in known) if known else None


def cpu_seconds_per_model(trial: Trial) -> float | None:
    """Divide two rates, so that the models in flight at the window's end count for their part."""
    if trial.status != "ok" or not trial.telemetry or trial.telemetry.cpu_seconds is None:
        return None
    return trial.telemetry.cpu_seconds / trial.telemetry.seconds * trial.seconds_per_model


def pool(trials: Sequence[Trial]) -> Rates:
    windows = [trial.telemetry for trial in trials if trial.telemetry]
    cards = defaultdict(list)
    for window in windows:
        for card in window.gpus:
            cards[card.uuid].append(card)
    return Rates(
        cpu_seconds_per_model=mean_known(map(cpu_seconds_per_model, trials)),
        waiting_threads=per_second(windows, "wait_seconds"),
        throttled_cpus=per_second(windows, "throttled_seconds"),
        steal_cpus=per_second(windows, "steal_seconds"),
        outside_cpus=per_second(windows, "outside_seconds"),
        clock_hertz=mean_known(window.clock_hertz for window in windows),
        temperature_celsius=max_known(window.temperature_celsius for window in windows),
        gpu_joules_per_model=mean_known(map(_joules_per_model, trials)),
        gpus=tuple(map(_pool_card, cards.values())),
        **{f"{field}_per_second": per_second(windows, field) for field in _COUNTED},
    )


def _joules_per_model(trial: Trial) -> float | None:
    cards = trial.telemetry.gpus if trial.telemetry and trial.status == "ok" else ()
    watts = [card.watts for card in cards if card.watts is not None]
    return sum(watts) * trial.seconds_per_model if watts and len(watts) == len(cards) else None


def _pool_card(readings: Sequence[GpuTelemetry]) -> GpuTelemetry:
    causes = [each.throttled_by for each in readings if each.throttled_by is not None]
    others = max_known(each.processes_before for each in readings)
    return GpuTelemetry(
        uuid=readings[0].uuid,
        busy_share=mean_known(each.busy_share for each in readings),
        memory_busy_share=mean_known(each.memory_busy_share for each in readings),
        memory_bytes=max_known(each.memory_bytes for each in readings),
        temperature_celsius=max_known(each.temperature_celsius for each in readings),
        watts=mean_known(each.watts for each in readings),
        clock_hertz=mean_known(each.clock_hertz for each in readings),
        memory_clock_hertz=mean_known(each.memory_clock_hertz for each in readings),
        throttled_by=tuple(sorted(set().union(*causes))) if causes else None,
        memory_before_bytes=max_known(each.memory_before_bytes for each in readings),
        processes_before=None if others is None else int(others),
    )
