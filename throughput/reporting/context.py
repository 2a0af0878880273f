"""The parts of a report that say what was measured, and on what."""

from collections import Counter
from collections.abc import Collection, Iterator
from typing import Any

from throughput.analysis.results import Summary
from throughput.analysis.sweep import SweepSummary
from throughput.records.experiment import CommandSpec, Range, SklearnSpec, WorkloadSpec, XgboostSpec
from throughput.records.machine import Environment, Machine
from throughput.records.run import DataSummary, Manifest
from throughput.reporting.document import Block, Bullets, Facts, Paragraph, tabulate
from throughput.reporting.labels import shortened
from throughput.reporting.redaction import shareable_workload
from throughput.system import SYSTEM
from throughput.units import binary_size, duration, listing, plural, ranges, size

MAX_COLUMNS_SHOWN = 200
_MAX_VALUES_SHOWN = 12


def describe_workload(spec: WorkloadSpec, swept: Collection[str] = ()) -> str:
    """Settings that are `swept` are left out, since their fixed values were not used."""
    if isinstance(spec, XgboostSpec):
        what = "xgboost" if "rounds" in swept else f"xgboost, {plural(spec.rounds, 'round')}"
    elif isinstance(spec, CommandSpec):
        what = " ".join(map(str, spec.argv))
    else:
        what = spec.estimator if isinstance(spec, SklearnSpec) else spec.fit
    fixed = (f"{name}={value}" for name, value in spec.params.items() if name not in swept)
    return ", ".join([what, *fixed])


def describe_data(data: DataSummary) -> str:
    parts = [f"{plural(data.rows, 'row')} × {plural(data.features, 'feature')}", data.task]
    if data.task == "multiclass":
        parts.append(f"{data.classes} classes")
    return ", ".join(filter(None, [*parts, data.target and f'predicting "{data.target}"']))


def describe_machine(machine: Machine) -> str:
    parts = [machine.model, plural(machine.cores, "core"), plural(len(machine.cpus), "CPU")]
    if machine.quota_cpus:
        parts.append(f"a quota of {plural(machine.quota_cpus, 'CPU')}")
    parts.append(size(machine.memory_bytes))
    names = Counter(card.name or "GPU" for card in machine.gpus.cards)
    return ", ".join(parts + [f"{count} × {name}" for name, count in names.items()])


def describe_hardware(summary: Summary) -> str:
    """Of an imported table's machine, only the counts are known, if those."""
    if summary.machine:
        return describe_machine(summary.machine)
    counts = (summary.cores, "core"), (summary.cpus, "CPU")
    return ", ".join(plural(count, noun) for count, noun in counts if count)


def opening_facts(summary: Summary) -> Facts:
    facts = {
        "Model": summary.workload and describe_workload(summary.workload),
        "Data": summary.data and describe_data(summary.data),
        "Groups": summary.groups
        and f"{summary.groups.count:,}; a model is one group's, with all that a sweep does for it",
        "Source": summary.source and f"imported from {summary.source}",
        "Machine": describe_hardware(summary),
        "Host": summary.host,
        "Run": summary.run,
    }
    return Facts(facts)


def sweep_facts(sweep: SweepSummary, about: Manifest, time_taken: str | None) -> Facts:
    section = about.experiment.sweep
    assert section
    score = None
    if sweep.folds > 1:
        metric = sweep.metric or "the estimator's own score"
        score = f"{metric}, as the mean of {sweep.folds} folds; higher is better"
    swept = (f"{name}: {_describe_values(values)}" for name, values in section.params.items())
    facts = {
        "Model": describe_workload(shareable_workload(about.experiment.workload), section.params),
        "Swept": "\n".join(swept),
        "Data": about.data and describe_data(about.data),
        "Score": score,
        "Time": time_taken,
        "Run": sweep.run,
    }
    return Facts(facts)


def _describe_values(values: list[Any] | Range) -> str:
    if isinstance(values, list):
        return listing(list(map(str, values)), _MAX_VALUES_SHOWN)
    low, high = values.log or values.uniform or values.whole or (0, 0)
    return f"drawn from {low} to {high}{' on a log scale' if values.log else ''}"


def unfinished(run: str, is_tuning: bool = False) -> Paragraph:
    return Paragraph(f"This run is unfinished. {how_to_go_on(run, is_tuning)}", strong=True)


def how_to_go_on(run: str, is_tuning: bool) -> str:
    if is_tuning:
        return "A tuning can't be resumed: run `tune` again, with another --out or with none."
    return f"To go on, repeat its command with --out {SYSTEM.quoted(run)} --resume"


def columns_section(data: DataSummary) -> Iterator[Block]:
    if data.columns:
        hidden = len(data.columns) - MAX_COLUMNS_SHOWN
        names = [column.name for column in data.columns]
        labels = dict(zip(names, shortened(names, 45), strict=True))
        yield tabulate(
            data.columns[:MAX_COLUMNS_SHOWN],
            {
                "column": lambda column: labels[column.name],
                "type": lambda column: column.type,
                "features": lambda column: f"{column.features:,}",
                "missing": lambda column: f"{column.missing:,}",
            },
            note=f"And {plural(hidden, 'more column')}." if hidden > 0 else "",
            text=["type"],
        )
    yield Paragraph(f"{describe_data(data)}.")
    yield Bullets(data.notes)


def machine_facts(machine: Machine, environment: Environment) -> Facts:
    nodes = sorted({cpu.node for cpu in machine.cpus})
    sockets = len({cpu.socket for cpu in machine.cpus})
    cards = machine.gpus.cards
    driver = f"{machine.gpus.driver}, MPS {'on' if machine.gpus.mps else 'off'}"
    facts = {
        "CPU": " ".join([machine.model, *(f"({flag})" for flag in machine.vector_flags[-1:])]),
        "Cores": f"{machine.cores} in {plural(sockets, 'socket')}, with "
        + plural(len(machine.cpus) - machine.cores, "sibling CPU"),
        "Affinity": f"CPUs {ranges(machine.cpu_ids)}" if machine.can_pin else "not available",
        "NUMA": "; ".join(
            f"node {node}: CPUs {ranges(cpu.id for cpu in machine.cpus if cpu.node == node)}"
            for node in nodes
        ),
        "Caches": ", ".join(
            f"L{cache.level} {cache.count} × {binary_size(cache.size_bytes)}"
            for cache in machine.caches
        ),
        "Quota": plural(machine.quota_cpus, "CPU") if machine.quota_cpus else "none",
        "Memory": f"{size(machine.memory_bytes)}, with {size(machine.available_bytes)} available",
        "GPUs": "\n".join(f"{card.name} {card.uuid}" for card in cards)
        or f"none: {machine.gpus.problem}",
        "Driver": driver if cards else "",
        "OS": environment.os,
        "Python": environment.python,
        "Packages": ", ".join(
            f"{name} {version}" for name, version in environment.packages.items()
        ),
        "BLAS": _pools(environment, "blas"),
        "OpenMP": _pools(environment, "openmp"),
        "Variables": " ".join(f"{name}={value}" for name, value in environment.variables.items()),
    }
    return Facts(facts)


def _pools(environment: Environment, api: str) -> str:
    return "\n".join(
        ", ".join(filter(None, [pool.file, pool.version, pool.kernel and f"{pool.kernel} kernels"]))
        for pool in environment.thread_pools
        if pool.api == api
    )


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
    if measure.precision and not summary.budget_seconds:
        order += " One that is precise enough stops early, and close calls get more."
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
