"""The parts of a full report that a terminal has no room for."""

from collections.abc import Callable, Sequence

from throughput.analysis.results import Row, Summary
from throughput.reporting.cells import known
from throughput.reporting.document import Bullets, Table, tabulate
from throughput.reporting.tables import Columns
from throughput.units import duration, figure, plural, size


def latency_table(rows: Sequence[Row]) -> Table:
    def statistic(name: str) -> Callable[[Row], str | None]:
        return lambda row: known(getattr(row.latency, name, None))

    def phase(name: str) -> Callable[[Row], str | None]:
        return lambda row: known(row.phases.get(name))

    columns: Columns = {
        "layout": lambda row: row.id,
        **{name: statistic(name) for name in ("mean", "stdev", "min", "median", "max")},
        **{f"{name} phase": phase(name) for row in rows for name in row.phases},
        "score": lambda row: known(row.score, "{:.4g}".format),
    }
    note = "One model's own seconds."
    if any(row.phases for row in rows):
        note += " The phases are means, and the score is that of the first model."
    return tabulate(rows, columns, note)


def telemetry_table(rows: Sequence[Row]) -> Table:
    def reading(write: Callable[[float], str], *fields: str) -> Callable[[Row], str | None]:
        def show(row: Row) -> str | None:
            values = [getattr(row.telemetry, field) for field in fields]
            return None if None in values else write(sum(values))

        return show

    cpus, count = "{:z.2f}".format, "{:,.0f}".format
    columns: Columns = {
        "layout": lambda row: row.id,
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
    return tabulate(rows, columns, "Disk and network traffic are the whole machine's.")


def method(summary: Summary) -> Bullets:
    definitions = (
        f"Boost is the seconds per model of {summary.baseline} over a layout's. Efficiency is the "
        "boost over the CPUs that the layout uses, or the GPU boost over its GPUs."
    )
    if not (measure := summary.measure):
        return Bullets(
            [
                f"The times were measured elsewhere, and imported on {summary.created[:10]}. Rows "
                "for the same layout are repeats; three or more get a 95% interval.",
                definitions,
                "Latency is not in the table. It is taken as workers × seconds per model.",
            ]
        )
    order = (
        f"Layouts raced within {duration(summary.budget_seconds)}, and the finalists were measured "
        "afresh. Only those trials are quoted."
        if summary.budget_seconds
        else f"Layouts are shuffled within each of {plural(measure.repeats, 'repeat')}; one that "
        "clearly loses gets three."
    )
    return Bullets(
        [
            f"Measured on {summary.created[:10]}, on Dask workers placed on their own CPUs where "
            "they fit. After a warm-up they start together and train back to back, for at least "
            f"{duration(measure.seconds)} and {plural(measure.models_per_worker, 'model')} each.",
            f"{order} Each trial is paired with the baseline trials on either side.",
            definitions,
            "Intervals are Student's t at 95% on the logs of the repeats. They hold for this run: "
            "on a shared machine, another day can differ by more.",
        ]
    )
