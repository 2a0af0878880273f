"""The tables of a run. Most are of one variant, and take that variant's measured rows."""

from collections.abc import Callable, Iterator, Sequence
from typing import Any

from msgspec.structs import asdict

from throughput.analysis.results import Account, Latency, Row, Summary
from throughput.reporting.document import Block, Heading, Paragraph, Table, tabulate
from throughput.stats import max_known, mean_known
from throughput.units import (
    bounded,
    duration,
    figure,
    known,
    listing,
    percent,
    plural,
    ratio_figure,
    size,
    span,
    times,
)

Columns = dict[str, Callable[[Row], str | None]]


def layouts_table(rows: Sequence[Row], best: Row | None) -> Table:
    note = "s/model is the whole machine's rate; latency is one model's own time."
    if any(row.oversubscription for row in rows):
        note += " Load is threads ÷ usable CPUs: above 1 is oversubscription."
    if any(row.bound for row in rows):
        note += " A row with > and < was cut short for being slow, so its figures are bounds."
    columns: Columns = {
        **_speed_columns(rows),
        "boost": _boost,
        "95% interval ": lambda row: span(row.boost_interval, ratio_figure),
        "latency": _latency,
        "effic.": lambda row: bounded(percent(row.efficiency), "<", row.bound),
        "load": _load,
        "memory": lambda row: known(row.peak_memory, size),
    }
    return _by_layout(rows, columns, note.replace("s/model", _unit(rows)[0]), marked=best)


def _by_layout(rows: Sequence[Row], columns: Columns, note: str = "", **options: Any) -> Table:
    return tabulate(rows, {"layout": lambda row: row.id, **columns}, note, **options)


def _unit(rows: Sequence[Row]) -> tuple[str, Callable[[float], str]]:
    """Use milliseconds where seconds would be mostly zeros."""
    if min(row.seconds_per_model or 1 for row in rows) < 0.01:
        return "ms/model", lambda seconds: figure(seconds * 1e3)
    return "s/model", figure


def _speed_columns(rows: Sequence[Row]) -> Columns:
    header, write = _unit(rows)
    return {
        "models": lambda row: known(row.models, "{:,}".format),
        header: lambda row: bounded(known(row.seconds_per_model, write), ">", row.bound),
        "95% interval": lambda row: span(row.seconds_per_model_interval, write),
    }


def _load(row: Row) -> str | None:
    return known(row.oversubscription, "{:.2f}".format)


def _latency(row: Row) -> str | None:
    return duration(row.latency.mean) if row.latency else None


def _boost(row: Row) -> str | None:
    return bounded(known(row.boost, ratio_figure), "<", row.bound)


def boost_matrix(rows: Sequence[Row]) -> Table | None:
    plain = {
        (row.workers, row.threads): row for row in rows if row.id == f"{row.workers}x{row.threads}"
    }
    if len(plain) < 2 or not any(row.boost for row in plain.values()):
        return None
    workers, threads = (sorted(set(counts)) for counts in zip(*plain, strict=True))
    boosts = {key: _boost(row) for key, row in plain.items()}
    top = max(row.boost or 0 for row in plain.values())
    return Table(
        headers=["workers", *(plural(count, "thread") for count in threads)],
        rows=[[str(w), *(boosts.get((w, t)) or "·" for t in threads)] for w in workers],
        text_columns=(),
        shades={
            (workers.index(w), threads.index(t) + 1): (row.boost or 0) / top
            for (w, t), row in plain.items()
        },
    )


def gpu_table(rows: Sequence[Row], best: Row | None) -> Table:
    columns: Columns = {
        "GPUs": lambda row: str(row.gpus),
        "procs /GPU": lambda row: str(row.procs_per_gpu),
        **_speed_columns(rows),
        "GPU boost": lambda row: known(row.gpu_boost, ratio_figure),
        "95% interval ": lambda row: span(row.gpu_boost_interval, ratio_figure),
        "boost": _boost,
        "latency": _latency,
    }
    note = "GPU boost is over one process on one GPU, and boost is over the baseline."
    return _by_layout(rows, columns, note, marked=best)


def cards_table(rows: Sequence[Row]) -> Table:
    def of_cards(
        field: str, write: Callable[[float], str | None], combine: Any = mean_known
    ) -> Callable[[Row], str | None]:
        return lambda row: known(combine(getattr(c, field) for c in row.telemetry.gpus), write)

    columns: Columns = {
        "GPU busy": of_cards("busy_share", percent),
        "memory busy": of_cards("memory_busy_share", percent),
        "GPU memory": of_cards("memory_bytes", size, max_known),
        "°C": of_cards("temperature_celsius", "{:.0f}".format, max_known),
        "watts": of_cards("watts", figure),
        "MHz": of_cards("clock_hertz", lambda hertz: f"{hertz / 1e6:.0f}"),
        "joules /model": lambda row: known(row.telemetry.gpu_joules_per_model),
        "host memory": lambda row: known(row.peak_memory, size),
        "limit": lambda row: row.limit,
    }
    return _by_layout(rows, columns, "Each figure but joules is for one card.", text=["limit"])


def account_table(rows: Sequence[Row]) -> Table:
    def share(part: str) -> Callable[[Row], str | None]:
        return lambda row: percent(getattr(row.account, part, None))

    parts = ["useful", "slowdown", "throttled", "taken", "idle"]
    if not any(row.account and row.account.throttled for row in rows):
        parts.remove("throttled")
    columns: Columns = {
        "busy CPUs": lambda row: known(row.busy_cpus, "{:.2f}".format),
        **{part: share(part) for part in parts},
        "limit": lambda row: row.limit,
    }
    note = (
        "Shares of each layout's CPUs. Useful is the baseline's CPU time for the same models, "
        "slowdown is what they took beyond that, and taken went to other processes."
    )
    return _by_layout(rows, columns, note, text=["limit"])


def oversubscription_table(rows: Sequence[Row], best: Row | None) -> Table | None:
    def cost(row: Row) -> str | None:
        if not best or not best.seconds_per_model or not row.seconds_per_model:
            return None
        if row is best:
            return "best"
        paired = best.boost / row.boost if best.boost and row.boost else None
        return bounded(
            times(paired or row.seconds_per_model / best.seconds_per_model), ">", row.bound
        )

    crowded = [r for r in rows if (r.oversubscription or 0) > 1 or r.demand < r.workers * r.threads]
    columns: Columns = {
        "threads asked": lambda row: f"{row.workers} × {row.threads}",
        "threads got": lambda row: known(row.effective_threads, f"{row.workers} × {{}}".format),
        "load": _load,
        "threads waiting": lambda row: known(row.telemetry.waiting_threads, "{:.1f}".format),
        "s/model, each trial": lambda row: bounded(
            span(row.seconds_per_model_range), ">", row.bound
        ),
        f"time vs {best.layout.shape if best else 'best'}": cost,
    }
    return _by_layout(crowded, columns) if crowded else None


def bandwidth_table(rows: Sequence[Row]) -> Table | None:
    """Show each worker count that has CPUs of its own, with the controls where they were run."""

    def control(field: str) -> Callable[[Row], str | None]:
        return lambda row: times(getattr(row.controls, field, None))

    def gigabytes(row: Row, share: int) -> str | None:
        total = row.controls.total_bytes_per_second if row.controls else None
        if row.demand == 1:  # Every probe measures one process too.
            total = mean_known(r.controls.one_process_bytes_per_second for r in rows if r.controls)
        return known(total, lambda value: figure(value / share / 1e9))

    def slowdown(row: Row) -> str | None:
        account = row.account
        return times(1 + account.slowdown / account.useful) if account and account.useful else None

    shown = [
        row
        for row in rows
        if row.controls or (row.id == f"{row.workers}x1" and (row.oversubscription or 0) <= 1)
    ]
    if len(shown) < 2 or not any(slowdown(row) or row.controls for row in shown):
        return None
    columns: Columns = {
        "GB/s in all": lambda row: gigabytes(row, 1),
        "GB/s a worker": lambda row: gigabytes(row, row.workers),
        "model slowdown": slowdown,
        "beside its copies": control("beside_copies"),
        "beside CPU load": control("beside_cpu_load"),
        "beside memory load": control("beside_memory_load"),
    }
    note = "Slowdown is one model's CPU time over the baseline's. "
    if any(row.controls for row in shown):
        note += "The controls give it beside each kind of neighbour, over its time alone."
    else:
        note += "No controls were run: `grid` runs them only to explain a clear loss."
    return _by_layout(shown, columns, note)


def latency_table(rows: Sequence[Row]) -> Table:
    def statistic(name: str) -> Callable[[Row], str | None]:
        return lambda row: known(getattr(row.latency, name, None))

    def phase(name: str) -> Callable[[Row], str | None]:
        return lambda row: known(row.phases.get(name))

    columns: Columns = {
        **{name: statistic(name) for name in ("mean", "stdev", "min", "median", "max")},
        **{f"{name} phase": phase(name) for row in rows for name in row.phases},
        "score": lambda row: known(row.score, "{:.4g}".format),
    }
    note = "One model's own seconds."
    if any(row.phases for row in rows):
        note += " The phases are means, and the score is that of the first model."
    return _by_layout(rows, columns, note)


def telemetry_table(rows: Sequence[Row]) -> Table:
    def reading(write: Callable[[float], str], *fields: str) -> Callable[[Row], str | None]:
        def show(row: Row) -> str | None:
            values = [getattr(row.telemetry, field) for field in fields]
            return None if None in values else write(sum(values))

        return show

    cpus, count = "{:z.2f}".format, "{:,.0f}".format
    columns: Columns = {
        "CPU s/model": reading(figure, "cpu_seconds_per_model"),
        "threads waiting": reading(cpus, "waiting_threads"),
        "CPUs throttled": reading(cpus, "throttled_cpus"),
        "CPUs stolen": reading(cpus, "steal_cpus"),
        "outside CPUs": reading(cpus, "outside_cpus"),
        "yields /s": reading(count, "voluntary_switches_per_second"),
        "preemptions /s": reading(count, "involuntary_switches_per_second"),
        "faults /s": reading(count, "minor_faults_per_second", "major_faults_per_second"),
        "disk /s": reading(size, "disk_read_bytes_per_second", "disk_write_bytes_per_second"),
        "network /s": reading(
            size, "network_received_bytes_per_second", "network_sent_bytes_per_second"
        ),
        "GHz": reading(lambda hertz: figure(hertz / 1e9), "clock_hertz"),
        "°C": reading(count, "temperature_celsius"),
    }
    return _by_layout(rows, columns, "Disk and network traffic are the whole machine's.")


def flat_rows(summary: Summary) -> list[dict[str, Any]]:
    best = {(chosen.id, str(chosen.variant)) for chosen in summary.best}
    return [_flat(row) | {"best": (row.id, str(row.variant)) in best} for row in summary.layouts]


def _flat(row: Row) -> dict[str, Any]:
    flat: dict[str, Any] = {}
    for name, value in asdict(row).items():
        if name.endswith(("_interval", "_range")):
            stem, ends = name.rsplit("_", 1)
            suffixes = ("low", "high") if ends == "interval" else ("min", "max")
            flat |= {f"{stem}_{end}": value and value[index] for index, end in enumerate(suffixes)}
        elif name in ("latency", "account"):
            fields = (Latency if name == "latency" else Account).__struct_fields__
            flat |= {f"{name}_{field}": getattr(value, field, None) for field in fields}
        elif name == "phases":
            flat |= {f"phase_{phase}": seconds for phase, seconds in value.items()}
        elif name not in ("telemetry", "controls", "cause"):
            flat[name] = str(value) if name == "variant" else value
    return flat


_STATES = {"ok": None, "failed": "stopped", "planned": "unfinished"}


def hosts_section(summary: Summary) -> Iterator[Block]:
    if not summary.hosts:
        return
    several = len(summary.runs) > 1
    yield Heading("Hosts")
    yield tabulate(
        summary.hosts,
        {
            "host": lambda row: row.host,
            "kind": lambda row: str(row.kind) if several and row.kind else None,
            "best layout": lambda row: ", ".join(dict.fromkeys(row.best)) or None,
            "s/model": lambda row: known(row.seconds_per_model),
            "time ÷ its kind's": lambda row: times(row.slowness),
            " ": lambda row: _STATES[row.status] or "",
        },
        note=f"The other tables are of {summary.host}, which stands for its kind.",
        text=[" "],
        marked=next(row for row in summary.hosts if row.host == summary.host),
    )
    if several:
        yield Paragraph(
            f"There are {len(summary.runs)} kinds of host, whose runs are "
            f"{listing(summary.runs, 20)}. `plan {summary.run}` ranks them."
        )
