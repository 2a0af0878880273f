"""The parts of a report that say what was measured, and on what.

A run is the stored result of one command. It times layouts (workers × threads), or holds an
imported table of timings from elsewhere, or is a sweep, which trains the real models. A tuning is a
run of `tune`, which races layouts within a time budget.
"""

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
    """Describe in one line what is trained, with its parameters.

    The parameters named in `swept` are left out, since their fixed values were not used.
    """
    if isinstance(spec, XgboostSpec):
        model = "xgboost" if "rounds" in swept else f"xgboost, {plural(spec.rounds, 'round')}"
    elif isinstance(spec, CommandSpec):
        model = " ".join(map(str, spec.argv))
    elif isinstance(spec, SklearnSpec):
        model = spec.estimator
    else:
        model = spec.fit
    fixed = (f"{name}={value}" for name, value in spec.params.items() if name not in swept)
    return ", ".join([model, *fixed])


def describe_data(data: DataSummary) -> str:
    """Describe in one line the data's size, task and target."""
    parts = [f"{plural(data.rows, 'row')} × {plural(data.features, 'feature')}", data.task]
    if data.task == "multiclass":
        parts.append(f"{data.classes} classes")
    if data.target:
        parts.append(f'predicting "{data.target}"')
    return ", ".join(part for part in parts if part)


def describe_machine(machine: Machine) -> str:
    """Describe in one line a machine's CPUs, quota, memory and GPUs."""
    parts = [machine.model, plural(machine.cores, "core"), plural(len(machine.cpus), "CPU")]
    if machine.quota_cpus:
        parts.append(f"a quota of {plural(machine.quota_cpus, 'CPU')}")
    parts.append(size(machine.memory_bytes))
    card_counts = Counter(card.name or "GPU" for card in machine.gpus.cards)
    parts += [f"{count} × {name}" for name, count in card_counts.items()]
    return ", ".join(parts)


def describe_hardware(summary: Summary) -> str:
    """Describe in one line the machine that a run was measured on.

    For an imported table, that is only its counts of cores and CPUs, or "" if those are unknown.
    """
    if summary.machine:
        return describe_machine(summary.machine)
    counts = (summary.cores, "core"), (summary.cpus, "CPU")
    return ", ".join(plural(count, noun) for count, noun in counts if count)


def opening_facts(summary: Summary) -> Facts:
    """Return the facts that say what a run measured, and on what."""
    # With `groups`, the run timed a separate model for each group of the data's rows.
    groups = None
    if summary.groups:
        groups = (
            f"{summary.groups.count:,}; a model is one group's, with all that a sweep does for it"
        )
    facts = {
        "Model": describe_workload(summary.workload) if summary.workload else None,
        "Data": describe_data(summary.data) if summary.data else None,
        "Groups": groups,
        "Source": f"imported from {summary.source}" if summary.source else None,
        "Machine": describe_hardware(summary),
        "Host": summary.host,
        "Run": summary.run,
    }
    return Facts(facts)


def sweep_facts(sweep: SweepSummary, about: Manifest, time_taken: str | None) -> Facts:
    """Return the facts that say what a sweep trained, on what data, and how it was scored.

    `about` is the record of the sweep's experiment and data. The workload's possible secrets are
    hidden, since people send reports on.
    """
    section = about.experiment.sweep
    assert section
    score = None
    if sweep.folds > 1 and not section.retrain:
        metric = sweep.metric or "the estimator's own score"
        score = f"{metric}, as the mean of {sweep.folds} folds; higher is better"
    swept = (f"{name}: {_describe_values(values)}" for name, values in section.params.items())
    facts = {
        "Model": describe_workload(shareable_workload(about.experiment.workload), section.params),
        "Swept earlier" if section.retrain else "Swept": "\n".join(swept),
        "Data": describe_data(about.data) if about.data else None,
        "Score": score,
        "Time": time_taken,
        "Run": sweep.run,
    }
    return Facts(facts)


def _describe_values(values: list[Any] | Range) -> str:
    """Describe a swept parameter's list of values, or the range that they are drawn from."""
    if isinstance(values, list):
        return listing(list(map(str, values)), _MAX_VALUES_SHOWN)
    # A range has its two ends in just one of these fields.
    low, high = values.log or values.uniform or values.whole or (0, 0)
    return f"drawn from {low} to {high}{' on a log scale' if values.log else ''}"


def unfinished(run: str, is_tuning: bool = False) -> Paragraph:
    """Return the notice that the run in the folder `run` is unfinished, and how to go on."""
    return Paragraph(f"This run is unfinished. {how_to_go_on(run, is_tuning)}", strong=True)


def how_to_go_on(run: str, is_tuning: bool) -> str:
    """Say how to resume the run in the folder `run`, or that a tuning must start again."""
    if is_tuning:
        return "A tuning can't be resumed: run `tune` again, with another --out or with none."
    return f"To go on, repeat its command with --out {SYSTEM.quoted(run)} --resume"


def columns_section(data: DataSummary) -> Iterator[Block]:
    """Yield a table of the data's columns, a line that describes the data, and any notes on it."""
    if data.columns:
        omitted = len(data.columns) - MAX_COLUMNS_SHOWN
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
            note=f"And {plural(omitted, 'more column')}." if omitted > 0 else "",
            text=["type"],
        )
    yield Paragraph(f"{describe_data(data)}.")
    yield Bullets(data.notes)


def machine_facts(machine: Machine, environment: Environment) -> Facts:
    """Return the full description of a machine's hardware and software."""
    cpu_model = machine.model
    # The last flag is the newest set of vector instructions that the CPU has.
    if machine.vector_flags:
        cpu_model += f" ({machine.vector_flags[-1]})"
    sockets = len({cpu.socket for cpu in machine.cpus})
    siblings = len(machine.cpus) - machine.cores
    nodes = [
        f"node {node}: CPUs {ranges(cpu.id for cpu in machine.cpus if cpu.node == node)}"
        for node in sorted({cpu.node for cpu in machine.cpus})
    ]
    caches = [
        f"L{cache.level} {cache.count} × {binary_size(cache.size_bytes)}"
        for cache in machine.caches
    ]
    cards = [f"{card.name} {card.uuid}" for card in machine.gpus.cards]
    driver = f"{machine.gpus.driver}, MPS {'on' if machine.gpus.mps else 'off'}"
    packages = [f"{name} {version}" for name, version in environment.packages.items()]

    facts = {
        "CPU": cpu_model,
        "Cores": f"{machine.cores} in {plural(sockets, 'socket')}, "
        f"with {plural(siblings, 'sibling CPU')}",
        "Affinity": f"CPUs {ranges(machine.cpu_ids)}" if machine.can_pin else "not available",
        "NUMA": "; ".join(nodes),
        "Caches": ", ".join(caches),
        "Quota": plural(machine.quota_cpus, "CPU") if machine.quota_cpus else "none",
        "Memory": f"{size(machine.memory_bytes)}, with {size(machine.available_bytes)} available",
        "GPUs": "\n".join(cards) if cards else f"none: {machine.gpus.problem}",
        "Driver": driver if cards else "",
        "OS": environment.os,
        "Python": environment.python,
        "Packages": ", ".join(packages),
        "BLAS": _describe_thread_pools(environment, "blas"),
        "OpenMP": _describe_thread_pools(environment, "openmp"),
        "Variables": " ".join(f"{name}={value}" for name, value in environment.variables.items()),
    }
    return Facts(facts)


def _describe_thread_pools(environment: Environment, api: str) -> str:
    """Return a line for each loaded library of one kind, which is "blas" or "openmp"."""
    lines = []
    for pool in environment.thread_pools:
        if pool.api == api:
            kernels = f"{pool.kernel} kernels" if pool.kernel else None
            lines.append(", ".join(part for part in (pool.file, pool.version, kernels) if part))
    return "\n".join(lines)


def method(summary: Summary) -> Bullets:
    """Return the bullets that say how a run's figures were measured and worked out."""
    definitions = (
        f"Boost is the seconds per model of {summary.baseline} over a layout's. Efficiency is the "
        "boost over the CPUs that the layout uses, or the GPU boost over its GPUs."
    )
    measure = summary.measure
    if not measure:  # The run is an imported table.
        return Bullets(
            [
                f"The times were measured elsewhere, and imported on {summary.created[:10]}. Rows "
                "for the same layout are repeats; three or more get a 95% interval.",
                definitions,
                "Latency is not in the table. It is taken as workers × seconds per model.",
            ]
        )

    if summary.budget_seconds:
        order = (
            f"Layouts raced within {duration(summary.budget_seconds)}, and the finalists were "
            "measured afresh. Only those trials are quoted."
        )
    else:
        order = (
            f"Layouts are shuffled within each of {plural(measure.repeats, 'repeat')}; one that "
            "clearly loses gets three."
        )
        if measure.precision:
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
