"""The tables of a run. Most are of one variant, and take that variant's measured rows.

A layout divides a machine among models: 8x2 is 8 workers with 2 threads each. A row holds the
figures of one layout of one variant, which is a choice of the data's size and the model's
parameters. A boost is a layout's speed ÷ that of the baseline layout. Efficiency is the boost ÷ the
CPUs used.

A row is a `bound` if a trial was cut short for being slow, and may then have estimates from the
part that finished. A memory load is a process that uses up memory bandwidth. Controls are trials of
one model beside different neighbours: its own copies, CPU-only work, or memory loads.
"""

from collections.abc import Callable, Iterator, Sequence
from heapq import nlargest
from typing import Any, NamedTuple

from msgspec.structs import asdict

from throughput.analysis.answers import by_size, compared_with, data_rows_of
from throughput.analysis.results import Account, BesideLoad, Latency, ProbedBandwidth, Row, Summary
from throughput.reporting.document import Block, Heading, Paragraph, Table, tabulate
from throughput.stats import max_known, mean_known
from throughput.units import (
    bounded,
    duration,
    figure,
    format_if_known,
    listing,
    percent,
    plural,
    ratio_figure,
    ratio_text,
    size,
    span,
)

_MAX_WORKERS = 16
# A model that mostly sleeps uses too little CPU time for a ratio of it to mean anything.
_MIN_USEFUL_SHARE = 0.2
# The fields of a row that layouts.csv leaves out.
_NOT_FLAT = ("telemetry", "controls", "cause", "worker_seconds", "worker_cpus", "has_slow_worker")
_HOST_STATES = {"ok": None, "failed": "stopped", "planned": "unfinished"}

# Each header, with the function that writes a row's cell, or returns None if that is unknown. A
# column with no known cell is left out. A trailing space lets two columns have the same header.
Columns = dict[str, Callable[[Row], str | None]]


def layouts_table(rows: Sequence[Row], best: Row | None, baseline: str) -> Table:
    """Tabulate each CPU layout's boost, rate, latency and memory, with the `best` highlighted."""
    unit, _ = _speed_unit(rows)
    note = (
        f"Boost is how many times as fast as {baseline}, from trials made close together; so it "
        f"may differ from the ratio of two rows' {unit}, the whole machine's rate."
    )
    if any(row.estimated_seconds_per_model for row in rows):
        note += (
            " A row with ~ was cut short for being slow, and is estimated from what it finished."
        )
    if any(row.bound and not row.estimated_seconds_per_model for row in rows):
        note += " A row with > and < was cut short for being slow, so its figures are bounds."
    columns: Columns = {
        "boost": _boost_cell,
        "95% interval ": lambda row: span(row.boost_interval, ratio_figure),
        **_speed_columns(rows),
        "latency": _latency_cell,
        "effic.": _efficiency_cell,
        "load": _load_cell,
        "memory": lambda row: format_if_known(row.peak_memory, size),
    }
    return _table_by_layout(rows, columns, note, marked=best)


def _figure_or_bound(row: Row, text: str | None, sign: str, estimate: str | None) -> str | None:
    """Write the cell of a figure that may come from a trial that was cut short.

    An `estimate` is written after "~". Without one, `text` gets `sign` ("<" or ">") if the row was
    cut short, since the figure is then only a bound.
    """
    if estimate:
        return f"~{estimate}"
    return bounded(text, sign, row.bound)


def _efficiency_cell(row: Row) -> str | None:
    """Write a layout's efficiency. If its boost is estimated, the efficiency is scaled to match."""
    estimate = None
    if row.efficiency and row.boost and row.estimated_boost:
        estimate = row.efficiency * row.estimated_boost / row.boost
    return _figure_or_bound(row, percent(row.efficiency), "<", percent(estimate))


def _table_by_layout(
    rows: Sequence[Row], columns: Columns, note: str = "", **options: Any
) -> Table:
    """Tabulate rows with a first column of their layouts' ids. `options` go to `tabulate`."""
    return tabulate(rows, {"layout": lambda row: row.id, **columns}, note, **options)


def _speed_unit(rows: Sequence[Row]) -> tuple[str, Callable[[float], str]]:
    """Return the header of the time per model, and a function that writes seconds in its unit.

    The unit is milliseconds where seconds would be mostly zeros.
    """
    if min(row.seconds_per_model or 1 for row in rows) < 0.01:
        return "ms/model", lambda seconds: figure(seconds * 1e3)
    return "s/model", figure


def _speed_columns(rows: Sequence[Row]) -> Columns:
    """Return the columns of the time per model, its interval, and the number of models timed."""
    header, write = _speed_unit(rows)

    def time_cell(row: Row) -> str | None:
        measured = format_if_known(row.seconds_per_model, write)
        estimate = format_if_known(row.estimated_seconds_per_model, write)
        return _figure_or_bound(row, measured, ">", estimate)

    return {
        header: time_cell,
        "95% interval": lambda row: span(row.seconds_per_model_interval, write),
        "models": lambda row: format_if_known(row.models, "{:,}".format),
    }


def _load_cell(row: Row) -> str | None:
    """Write a layout's load, which is its busy threads ÷ the CPUs."""
    return format_if_known(row.oversubscription, "{:.2f}".format)


def _latency_cell(row: Row) -> str | None:
    return duration(row.latency.mean) if row.latency else None


def _boost_cell(row: Row) -> str | None:
    """Write a layout's boost or, if it was cut short, the estimate or bound of that."""
    measured = format_if_known(row.boost, ratio_figure)
    estimate = format_if_known(row.estimated_boost, ratio_figure)
    return _figure_or_bound(row, measured, "<", estimate)


def boost_matrix(rows: Sequence[Row]) -> Table | None:
    """Return a heat map of the boost by workers and threads, or None if there is too little.

    Layouts with GPUs or settings are left out.
    """
    by_shape = {
        (row.workers, row.threads): row for row in rows if row.id == f"{row.workers}x{row.threads}"
    }
    if len(by_shape) < 2 or not any(row.boost for row in by_shape.values()):
        return None
    worker_counts = sorted({workers for workers, _ in by_shape})
    thread_counts = sorted({threads for _, threads in by_shape})

    boosts = {shape: _boost_cell(row) for shape, row in by_shape.items()}
    table_rows = []
    for workers in worker_counts:
        cells = [boosts.get((workers, threads)) or "·" for threads in thread_counts]
        table_rows.append([str(workers), *cells])

    top_boost = max(row.boost or 0 for row in by_shape.values())
    shades = {}
    for (workers, threads), row in by_shape.items():
        position = (worker_counts.index(workers), thread_counts.index(threads) + 1)
        shades[position] = (row.boost or 0) / top_boost

    return Table(
        headers=["workers", *(plural(count, "thread") for count in thread_counts)],
        rows=table_rows,
        note="The boost for each number of workers and of threads. A dot was not measured.",
        text_columns=(),
        shades=shades,
    )


def gpu_table(rows: Sequence[Row], best: Row | None) -> Table:
    """Tabulate each GPU layout's boosts, rate and latency, with the `best` highlighted."""
    # An id with streams is long, and leaves no room to repeat its parts.
    has_room = all(row.streams == 1 for row in rows)
    columns: Columns = {
        "boost": _boost_cell,
        "GPUs": lambda row: str(row.gpus) if has_room else None,
        "procs /GPU": lambda row: str(row.procs_per_gpu) if has_room else None,
        **_speed_columns(rows),
        "GPU boost": lambda row: format_if_known(row.gpu_boost, ratio_figure),
        "95% interval ": lambda row: span(row.gpu_boost_interval, ratio_figure),
        "latency": _latency_cell,
    }
    note = "Boost is over the baseline, and GPU boost is over one process on one GPU."
    if not has_room:
        note += " Streams are the models that each process trains at once, on its threads."
    return _table_by_layout(rows, columns, note, marked=best)


def cards_table(rows: Sequence[Row]) -> Table:
    """Tabulate what the cards reported at each GPU layout, such as their use, memory and power."""

    def card_column(
        field: str, write: Callable[[float], str | None], combine: Any = mean_known
    ) -> Callable[[Row], str | None]:
        """Return a column of one field of the cards' telemetry, combined over a row's cards."""

        def cell(row: Row) -> str | None:
            readings = (getattr(card, field) for card in row.telemetry.gpus)
            return format_if_known(combine(readings), write)

        return cell

    columns: Columns = {
        "GPU busy": card_column("busy_share", percent),
        "memory busy": card_column("memory_busy_share", percent),
        "GPU memory": card_column("memory_bytes", size, max_known),
        "°C": card_column("temperature_celsius", "{:.0f}".format, max_known),
        "watts": card_column("watts", figure),
        "MHz": card_column("clock_hertz", lambda hertz: f"{hertz / 1e6:.0f}"),
        "joules /model": lambda row: format_if_known(row.telemetry.gpu_joules_per_model),
        "host memory": lambda row: format_if_known(row.peak_memory, size),
        "limit": lambda row: row.limit,
    }
    return _table_by_layout(
        rows, columns, "Each figure but joules is for one card.", text=["limit"]
    )


def account_table(rows: Sequence[Row]) -> Table:
    """Tabulate where each layout's CPU time went, and what limits its speed."""

    def share_column(part: str) -> Callable[[Row], str | None]:
        return lambda row: percent(getattr(row.account, part, None))

    parts = ["useful", "slowdown", "throttled", "taken", "idle"]
    if not any(row.account and row.account.throttled for row in rows):
        parts.remove("throttled")
    columns: Columns = {
        "busy CPUs": lambda row: format_if_known(row.busy_cpus, "{:.2f}".format),
        **{part: share_column(part) for part in parts},
        "limit": lambda row: row.limit,
    }
    note = "Useful, slowdown, taken and idle are shares of the time of each layout's CPUs."
    return _table_by_layout(rows, columns, note, text=["limit"])


def oversubscription_table(summary: Summary, rows: Sequence[Row]) -> Table | None:
    """Tabulate the layouts that had more threads than CPUs, or got fewer than they asked for.

    Return None if there are none. An oversubscribed layout is compared with the same layout as in
    the report's answer.
    """
    within_cpus = [row for row in rows if row.timed and not row.is_oversubscribed]

    def reference_of(row: Row) -> Row | None:
        """Return the layout that an oversubscribed one is compared with, if there is any."""
        if within_cpus and row.is_oversubscribed:
            return compared_with(summary, row, within_cpus)
        return None

    def reference_cell(row: Row) -> str | None:
        reference = reference_of(row)
        return reference.id if reference else None

    def slowdown_cell(row: Row) -> str | None:
        """Write a layout's time ÷ that of the layout that it is compared with."""
        reference = reference_of(row)
        if not reference:
            return None
        ratio = ratio_text(reference.speed / row.speed)
        estimate = ratio if row.estimated_seconds_per_model else None
        return _figure_or_bound(row, ratio, ">", estimate)

    # `demand` is the threads that really wanted a CPU.
    crowded = [
        row for row in rows if row.is_oversubscribed or row.demand < row.workers * row.threads
    ]
    columns: Columns = {
        "threads asked": lambda row: f"{row.workers} × {row.threads}",
        "threads got": lambda row: format_if_known(
            row.effective_threads, lambda threads: f"{row.workers} × {threads}"
        ),
        "load": _load_cell,
        "threads waiting": lambda row: format_if_known(
            row.telemetry.waiting_threads, "{:.1f}".format
        ),
        "s/model, each trial": lambda row: _figure_or_bound(
            row, span(row.seconds_per_model_range), ">", span(row.estimated_range)
        ),
        "compared with": reference_cell,
        "time ÷ that": slowdown_cell,
    }
    return _table_by_layout(crowded, columns) if crowded else None


def probed_table(probed: Sequence[ProbedBandwidth]) -> Table:
    """Tabulate the machine's memory bandwidth at each number of processes."""

    def per_process(row: ProbedBandwidth) -> float:
        return row.total_bytes_per_second / row.processes

    uncontended = per_process(probed[0])
    return tabulate(
        probed,
        {
            "processes": lambda row: str(row.processes),
            "GB/s in all": lambda row: figure(row.total_bytes_per_second / 1e9),
            "GB/s a process": lambda row: figure(per_process(row) / 1e9),
            "of perfect": lambda row: percent(per_process(row) / uncontended),
        },
        note="What this machine's memory gives to processes that do nothing but stream it.",
    )


class _Neighbour(NamedTuple):
    """What ran on the other cores, with a model's slowdown and the bandwidth left beside that."""

    name: str
    slowdown: float | None = None
    bandwidth_left: float | None = None


def neighbours_table(rows: Sequence[Row], loaded: BesideLoad | None) -> Table | None:
    """Tabulate how much one model slows beside each kind of neighbour, or return None if unknown.

    `loaded` is the result of timing the model beside a memory load, if that was done.
    """
    neighbours = []
    for row in rows:
        slowdown = slowdown_beside_copies(row)
        if slowdown:
            neighbours.append(_Neighbour(f"its copies, at {row.id}", slowdown))

    if loaded:
        # `room` is the share of its usual bandwidth that one load gets beside `room_models` models.
        # With one model and one load, the same trial gave both figures.
        is_one_trial = loaded.room_models == loaded.loads == 1
        name = f"a memory load on {plural(loaded.loads, 'core')}"
        neighbours.append(_Neighbour(name, loaded.slowdown, loaded.room if is_one_trial else None))
        if loaded.room and not is_one_trial:
            name = f"its copies on {plural(loaded.room_models, 'core')}"
            neighbours.append(_Neighbour(name, bandwidth_left=loaded.room))

    columns: dict[str, Callable[[_Neighbour], str | None]] = {
        "beside": lambda neighbour: neighbour.name,
        "model's time ÷ alone": lambda neighbour: ratio_text(neighbour.slowdown),
        "bandwidth left": lambda neighbour: percent(neighbour.bandwidth_left),
    }
    return tabulate(neighbours, columns) if neighbours else None


def controls_table(rows: Sequence[Row]) -> Table | None:
    """Tabulate a model's slowdown in the control trials, or return None if no layout had any."""

    def slowdown_column(field: str) -> Callable[[Row], str | None]:
        return lambda row: ratio_text(getattr(row.controls, field))

    columns: Columns = {
        "beside its copies": slowdown_column("beside_copies"),
        "beside CPU load": slowdown_column("beside_cpu_load"),
        "beside memory load": slowdown_column("beside_memory_load"),
    }
    note = "Where a loss had no other cause, one model was timed beside three kinds of neighbour."
    controlled = [row for row in rows if row.controls]
    return _table_by_layout(controlled, columns, note) if controlled else None


def slowdown_beside_copies(row: Row) -> float | None:
    """Return a model's CPU time at a layout ÷ its CPU time at the baseline.

    It is None unless the layout has several one-thread workers with CPUs of their own, and the
    model keeps its CPU busy enough for the ratio to mean something.
    """
    is_plain = row.id == f"{row.workers}x1" and not row.is_oversubscribed
    if not is_plain or row.workers == 1:
        return None
    account = row.account
    if not account or account.useful < _MIN_USEFUL_SHARE:
        return None
    # `useful` is the CPU time that the models need at the baseline, and `slowdown` is the excess.
    return 1 + account.slowdown / account.useful


def workers_table(row: Row) -> Table:
    """Tabulate each worker's time at one layout or, if there are very many, the slowest ones'."""
    seconds = row.worker_seconds
    slowest = nlargest(_MAX_WORKERS, range(len(seconds)), key=lambda number: seconds[number])
    columns: dict[str, Callable[[int], str | None]] = {
        "worker": lambda number: str(number + 1),
        "CPUs": lambda number: row.worker_cpus[number],
        "s for a model": lambda number: figure(seconds[number]),
        "÷ fastest": lambda number: ratio_text(seconds[number] / min(seconds)),
    }
    note = "One worker was behind in trial after trial. Look for a slower or a busier core."
    return tabulate(sorted(slowest), columns, note, marked=seconds.index(max(seconds)))


def sizes_table(summary: Summary) -> Table:
    """Tabulate the best layout at each size of the data, and what limits the speed there."""
    # A variant holds a dict, so its repr stands in for it as a key.
    answers = {repr(answer.variant): answer for answer in summary.variant_answers}
    slowdowns = {repr(loaded.variant): loaded.slowdown for loaded in summary.beside_memory_load}
    words = {"limits": "a limit", "does-not-limit": "no limit", "not-measured": "not tested"}

    def verdict_column(question: str) -> Callable[[Row], str | None]:
        def cell(row: Row) -> str:
            verdict: str = getattr(answers[repr(row.variant)], question).verdict
            return words.get(verdict, verdict)

        return cell

    columns: Columns = {
        "rows": lambda row: f"{data_rows_of(summary, row):,}",
        "best layout": lambda row: row.id,
        "boost": _boost_cell,
        "s/model": lambda row: format_if_known(row.seconds_per_model),
        "oversubscription": verdict_column("oversubscription"),
        "memory bandwidth": verdict_column("memory_bandwidth"),
        "model's time ÷ alone": lambda row: ratio_text(slowdowns.get(repr(row.variant))),
    }
    best_at_each_size = [summary.best_of(rows[0].variant) for rows in by_size(summary)]
    note = "The last column is beside a memory load on every other core."
    return tabulate([best for best in best_at_each_size if best], columns, note)


def latency_table(rows: Sequence[Row]) -> Table:
    """Tabulate the spread of one model's time at each layout, with its phases and its score."""

    def statistic_column(name: str) -> Callable[[Row], str | None]:
        return lambda row: format_if_known(getattr(row.latency, name, None))

    def phase_column(name: str) -> Callable[[Row], str | None]:
        return lambda row: format_if_known(row.phases.get(name))

    columns: Columns = {
        **{name: statistic_column(name) for name in ("mean", "stdev", "min", "median", "max")},
        **{f"{name} phase": phase_column(name) for row in rows for name in row.phases},
        "score": lambda row: format_if_known(row.score, "{:.4g}".format),
    }
    note = "One model's own seconds."
    if any(row.phases for row in rows):
        note += " The phases are means, and the score is that of the first model."
    return _table_by_layout(rows, columns, note)


def telemetry_table(rows: Sequence[Row]) -> Table:
    """Tabulate the system's counters at each layout, such as waits, faults and traffic."""

    def reading(write: Callable[[float], str], *fields: str) -> Callable[[Row], str | None]:
        """Return a column of the sum of some telemetry fields, which is unknown if any one is."""

        def cell(row: Row) -> str | None:
            values = [getattr(row.telemetry, field) for field in fields]
            return None if None in values else write(sum(values))

        return cell

    cpus = "{:z.2f}".format
    count = "{:,.0f}".format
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
    return _table_by_layout(rows, columns, "Disk and network traffic are the whole machine's.")


def flat_rows(summary: Summary) -> list[dict[str, Any]]:
    """Return the rows of layouts.csv: each layout's figures, and whether it is the best."""
    best_keys = {(best.id, str(best.variant)) for best in summary.best}
    return [
        _flat_row(row) | {"best": (row.id, str(row.variant)) in best_keys}
        for row in summary.layouts
    ]


def _flat_row(row: Row) -> dict[str, Any]:
    """Return a row's fields for a CSV file, with a column for each part of a nested field."""
    flat: dict[str, Any] = {}
    for name, value in asdict(row).items():
        if name.endswith("_interval"):
            stem = name.removesuffix("_interval")
            flat[f"{stem}_low"], flat[f"{stem}_high"] = value or (None, None)
        elif name.endswith("_range"):
            stem = name.removesuffix("_range")
            flat[f"{stem}_min"], flat[f"{stem}_max"] = value or (None, None)
        elif name in ("latency", "account"):
            struct = Latency if name == "latency" else Account
            for field in struct.__struct_fields__:
                flat[f"{name}_{field}"] = getattr(value, field, None)
        elif name == "phases":
            flat |= {f"phase_{phase}": seconds for phase, seconds in value.items()}
        elif name not in _NOT_FLAT:
            flat[name] = str(value) if name == "variant" else value
    return flat


def hosts_section(summary: Summary) -> Iterator[Block]:
    """Yield the table of a cluster's hosts, or nothing for a run on one machine.

    A host is one machine. Hosts with the same hardware are of one kind, which has a run of its own.
    """
    if not summary.hosts:
        return
    has_several_kinds = len(summary.runs) > 1
    yield Heading("Hosts")
    yield tabulate(
        summary.hosts,
        {
            "host": lambda row: row.host,
            "kind": lambda row: str(row.kind) if has_several_kinds and row.kind else None,
            "best layout": lambda row: ", ".join(dict.fromkeys(row.best)) or None,
            "s/model": lambda row: format_if_known(row.seconds_per_model),
            "time ÷ its kind's": lambda row: ratio_text(row.slowness),
            " ": lambda row: _HOST_STATES[row.status] or "",
        },
        note=f"The other tables are of {summary.host}, which stands for its kind.",
        text=[" "],
        marked=next(row for row in summary.hosts if row.host == summary.host),
    )
    if has_several_kinds:
        yield Paragraph(
            f"There are {len(summary.runs)} kinds of host, whose runs are "
            f"{listing(summary.runs, 20)}. `plan` ranks them, when it is given {summary.run}."
        )
