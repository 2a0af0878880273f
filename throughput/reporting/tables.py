"""The tables of a run. Most are of one variant, and take that variant's measured rows."""

from collections.abc import Callable, Iterator, Sequence
from heapq import nlargest
from typing import Any

from msgspec.structs import asdict

from throughput.analysis.answers import by_size, compared_with, rows_in
from throughput.analysis.results import Account, BesideLoad, Latency, ProbedBandwidth, Row, Summary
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

_MAX_WORKERS = 16
# A model that mostly sleeps uses too little CPU time for a ratio of it to mean anything.
_MIN_USEFUL_SHARE = 0.2
_NOT_FLAT = ("telemetry", "controls", "cause", "worker_seconds", "worker_cpus", "has_slow_worker")
Columns = dict[str, Callable[[Row], str | None]]


def layouts_table(rows: Sequence[Row], best: Row | None, baseline: str) -> Table:
    note = (
        f"Boost is how many times as fast as {baseline}, from trials made close together; so it "
        f"may differ from the ratio of two rows' {_unit(rows)[0]}, the whole machine's rate."
    )
    if any(row.estimated_seconds_per_model for row in rows):
        note += (
            " A row with ~ was cut short for being slow, and is estimated from what it finished."
        )
    if any(row.bound and not row.estimated_seconds_per_model for row in rows):
        note += " A row with > and < was cut short for being slow, so its figures are bounds."
    columns: Columns = {
        "boost": _boost,
        "95% interval ": lambda row: span(row.boost_interval, ratio_figure),
        **_speed_columns(rows),
        "latency": _latency,
        "effic.": _efficiency,
        "load": _load,
        "memory": lambda row: known(row.peak_memory, size),
    }
    return _by_layout(rows, columns, note, marked=best)


def _cut(row: Row, text: str | None, sign: str, estimate: str | None) -> str | None:
    """Write a figure, its estimate, or its bound with a sign."""
    return f"~{estimate}" if estimate else bounded(text, sign, row.bound)


def _efficiency(row: Row) -> str | None:
    estimate = None
    if row.efficiency and row.boost and row.estimated_boost:
        estimate = row.efficiency * row.estimated_boost / row.boost
    return _cut(row, percent(row.efficiency), "<", percent(estimate))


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
        header: lambda row: _cut(
            row,
            known(row.seconds_per_model, write),
            ">",
            known(row.estimated_seconds_per_model, write),
        ),
        "95% interval": lambda row: span(row.seconds_per_model_interval, write),
        "models": lambda row: known(row.models, "{:,}".format),
    }


def _load(row: Row) -> str | None:
    return known(row.oversubscription, "{:.2f}".format)


def _latency(row: Row) -> str | None:
    return duration(row.latency.mean) if row.latency else None


def _boost(row: Row) -> str | None:
    return _cut(row, known(row.boost, ratio_figure), "<", known(row.estimated_boost, ratio_figure))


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
        note="The boost for each number of workers and of threads. A dot was not measured.",
        text_columns=(),
        shades={
            (workers.index(w), threads.index(t) + 1): (row.boost or 0) / top
            for (w, t), row in plain.items()
        },
    )


def gpu_table(rows: Sequence[Row], best: Row | None) -> Table:
    # An id with streams is long, and leaves no room to repeat its parts.
    has_room = all(row.streams == 1 for row in rows)
    columns: Columns = {
        "boost": _boost,
        "GPUs": lambda row: str(row.gpus) if has_room else None,
        "procs /GPU": lambda row: str(row.procs_per_gpu) if has_room else None,
        **_speed_columns(rows),
        "GPU boost": lambda row: known(row.gpu_boost, ratio_figure),
        "95% interval ": lambda row: span(row.gpu_boost_interval, ratio_figure),
        "latency": _latency,
    }
    note = "Boost is over the baseline, and GPU boost is over one process on one GPU."
    if not has_room:
        note += " Streams are the models that each process trains at once, on its threads."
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
    note = "Useful, slowdown, taken and idle are shares of the time of each layout's CPUs."
    return _by_layout(rows, columns, note, text=["limit"])


def oversubscription_table(summary: Summary, rows: Sequence[Row]) -> Table | None:
    """It compares each row with the same layout as the answer does."""
    within = [row for row in rows if row.timed and not row.is_oversubscribed]

    def reference(row: Row) -> Row | None:
        return compared_with(summary, row, within) if within and row.is_oversubscribed else None

    def cost(row: Row) -> str | None:
        if not (other := reference(row)):
            return None
        ratio = times(other.speed / row.speed)
        return _cut(row, ratio, ">", ratio if row.estimated_seconds_per_model else None)

    crowded = [r for r in rows if r.is_oversubscribed or r.demand < r.workers * r.threads]
    columns: Columns = {
        "threads asked": lambda row: f"{row.workers} × {row.threads}",
        "threads got": lambda row: known(row.effective_threads, f"{row.workers} × {{}}".format),
        "load": _load,
        "threads waiting": lambda row: known(row.telemetry.waiting_threads, "{:.1f}".format),
        "s/model, each trial": lambda row: _cut(
            row, span(row.seconds_per_model_range), ">", span(row.estimated_range)
        ),
        "compared with": lambda row: getattr(reference(row), "id", None),
        "time ÷ that": cost,
    }
    return _by_layout(crowded, columns) if crowded else None


def probed_table(probed: Sequence[ProbedBandwidth]) -> Table:
    one = probed[0].total_bytes_per_second / probed[0].processes
    return tabulate(
        probed,
        {
            "processes": lambda row: str(row.processes),
            "GB/s in all": lambda row: figure(row.total_bytes_per_second / 1e9),
            "GB/s a process": lambda row: figure(row.total_bytes_per_second / row.processes / 1e9),
            "of perfect": lambda row: percent(row.total_bytes_per_second / row.processes / one),
        },
        note="What this machine's memory gives to processes that do nothing but stream it.",
    )


def neighbours_table(rows: Sequence[Row], loaded: BesideLoad | None) -> Table | None:
    """Show how much one model slows beside each kind of neighbour that it was timed with."""
    lines: list[tuple[str, float | None, float | None]] = []
    for row in rows:
        if slowdown := slowdown_beside_copies(row):
            lines.append((f"its copies, at {row.id}", slowdown, None))
    if loaded:
        is_one_trial = loaded.room_models == loaded.loads == 1
        name = f"a memory load on {plural(loaded.loads, 'core')}"
        lines.append((name, loaded.slowdown, loaded.room if is_one_trial else None))
        if loaded.room and not is_one_trial:
            lines.append((f"its copies on {plural(loaded.room_models, 'core')}", None, loaded.room))
    columns: dict[str, Callable[[Any], str | None]] = {
        "beside": lambda line: line[0],
        "model's time ÷ alone": lambda line: times(line[1]),
        "bandwidth left": lambda line: percent(line[2]),
    }
    return tabulate(lines, columns) if lines else None


def controls_table(rows: Sequence[Row]) -> Table | None:
    def control(field: str) -> Callable[[Row], str | None]:
        return lambda row: times(getattr(row.controls, field))

    columns: Columns = {
        "beside its copies": control("beside_copies"),
        "beside CPU load": control("beside_cpu_load"),
        "beside memory load": control("beside_memory_load"),
    }
    note = "Where a loss had no other cause, one model was timed beside three kinds of neighbour."
    controlled = [row for row in rows if row.controls]
    return _by_layout(controlled, columns, note) if controlled else None


def slowdown_beside_copies(row: Row) -> float | None:
    """Return a model's CPU time ÷ the baseline's, for one-thread workers with CPUs of their own."""
    account, is_plain = row.account, row.id == f"{row.workers}x1" and not row.is_oversubscribed
    if not is_plain or row.workers == 1 or not account or account.useful < _MIN_USEFUL_SHARE:
        return None
    return 1 + account.slowdown / account.useful


def workers_table(row: Row) -> Table:
    """Of very many workers, show the slowest."""
    seconds = row.worker_seconds
    shown = sorted(nlargest(_MAX_WORKERS, range(len(seconds)), seconds.__getitem__))
    columns: dict[str, Callable[[int], str | None]] = {
        "worker": lambda number: str(number + 1),
        "CPUs": lambda number: row.worker_cpus[number],
        "s for a model": lambda number: figure(seconds[number]),
        "÷ fastest": lambda number: times(seconds[number] / min(seconds)),
    }
    note = "One worker was behind in trial after trial. Look for a slower or a busier core."
    return tabulate(shown, columns, note, marked=seconds.index(max(seconds)))


def sizes_table(summary: Summary) -> Table:
    answers = {repr(own.variant): own for own in summary.variant_answers}
    loaded = {repr(own.variant): own.slowdown for own in summary.beside_memory_load}
    words = {"limits": "a limit", "does-not-limit": "no limit", "not-measured": "not tested"}

    def verdict(question: str) -> Callable[[Row], str | None]:
        def show(row: Row) -> str:
            found: str = getattr(answers[repr(row.variant)], question).verdict
            return words.get(found, found)

        return show

    columns: Columns = {
        "rows": lambda row: f"{rows_in(summary, row):,}",
        "best layout": lambda row: row.id,
        "boost": _boost,
        "s/model": lambda row: known(row.seconds_per_model),
        "oversubscription": verdict("oversubscription"),
        "memory bandwidth": verdict("memory_bandwidth"),
        "model's time ÷ alone": lambda row: times(loaded.get(repr(row.variant))),
    }
    bests = [best for rows in by_size(summary) if (best := summary.best_of(rows[0].variant))]
    return tabulate(bests, columns, "The last column is beside a memory load on every other core.")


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
        elif name not in _NOT_FLAT:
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
            f"{listing(summary.runs, 20)}. `plan` ranks them, when it is given {summary.run}."
        )
