"""A plan as settings to paste into other tools. Each gives the plan's layout as it stands."""

import json
import math
import shlex
from collections.abc import Iterator
from functools import cache

from jinja2 import Environment, PackageLoader

from throughput.analysis.planning import Plan
from throughput.analysis.results import Summary
from throughput.records.experiment import CommandSpec
from throughput.records.layout import Layout
from throughput.reporting.document import Block, Code, Paragraph
from throughput.units import plural
from throughput.workloads.placeholders import filled

_MARGIN = 1.25
# Each reads its thread count from NAME_NUM_THREADS.
_LIBRARIES = ("OMP", "OPENBLAS", "MKL", "BLIS", "NUMEXPR", "RAYON")
_FOR_STREAMS = (
    "Several models train at once in each process, so fit must be safe on threads. With xgboost, "
    "begin it with xgboost.set_config(use_cuda_async_pool=True). "
)


def settings(plan: Plan, models: int, summary: Summary) -> Iterator[Block]:
    layout, models_each = Layout.parse(plan.layout), math.ceil(models / plan.machines)
    throughput_run = f"throughput run --layout {shlex.quote(layout.id)}"
    if summary.measure and summary.measure.models_per_run:
        yield Paragraph(
            f"On each machine, run your program once, with {{workers}} = {layout.workers} and "
            f"{{threads}} = {layout.threads}."
        )
        yield Code("With its CPUs and variables", f"{throughput_run} -- YOUR_COMMAND")
        return
    if isinstance(summary.workload, CommandSpec):
        yield Paragraph(
            f"On each machine, run {plural(layout.workers, 'process')} at once, with {{threads}} = "
            f"{layout.threads}. The two scripts take your command as their arguments."
        )
        yield Code("throughput", f"{throughput_run} --models {models_each} -- YOUR_COMMAND")
        yield _code("Shell", layout, "\n".join(_shell_variables(layout)), models_each)
    else:
        yield from (Paragraph(_advice(layout)), _code("throughput", layout))
        # Neither joblib nor Optuna can give each worker a card of its own.
        if not layout.gpus or (layout.workers == 1 and layout.streams > 1):
            yield from (_code("joblib", layout), _code("Optuna", layout, models_each))
        yield _code("Dask", layout)
        yield _code("Ray", layout, plan.machines, *_shares_for_ray(layout, summary.cpus))
    yield Code("Slurm", "\n".join(_slurm(plan, layout, summary)))


def own_command(plan: Plan, summary: Summary) -> Code:
    """Return the command line of a program with its own pool, with the plan's numbers in it."""
    assert isinstance(summary.workload, CommandSpec)
    layout, spec = Layout.parse(plan.layout), summary.workload
    values = {"workers": layout.workers, "threads": layout.threads, "device": layout.device}
    argv = filled(
        list(map(str, spec.argv)), values | {"index": 0} | spec.params | plan.variant.params
    )
    return Code("Your command", "\n".join([*_shell_variables(layout), shlex.join(argv)]))


def _code(tool: str, *arguments: object) -> Code:
    """Fill in a tool's macro from settings.jinja."""
    return Code(tool, getattr(_macros(), tool.lower())(*arguments).strip())


@cache
def _macros() -> object:
    environment = Environment(loader=PackageLoader(__package__, "."), trim_blocks=True)
    environment.filters["json"] = json.dumps
    return environment.get_template("settings.jinja", globals={"libraries": _LIBRARIES}).module


def _shares_for_ray(layout: Layout, cpus: int | None) -> tuple[float, float]:
    """Return each task's CPUs and GPUs. Ray takes a whole number of either, or a part of one."""
    own_cpus = min(layout.cpus_per_worker, (cpus or math.inf) / layout.workers)
    gpus = math.floor(10_000 / layout.procs_per_gpu) / 10_000 if layout.gpus else 0
    return int(own_cpus) or math.floor(10_000 * own_cpus) / 10_000, gpus


def _advice(layout: Layout) -> str:
    device = ' and device="cuda"' if layout.gpus else ""
    exports = " ".join(f"{name}={shlex.quote(value)}" for name, value in layout.env)
    return (
        f"Give each model n_jobs={layout.threads} (nthread in xgboost.train){device}. "
        + (f"Export {exports} before Python starts. " if exports else "")
        + (_FOR_STREAMS if layout.streams > 1 else "")
        + "Below, fit(job) trains one of your jobs. Only the first pins workers to CPUs, as the "
        "measurement did. All but Ray and Slurm are for one machine."
    )


def _shell_variables(layout: Layout) -> Iterator[str]:
    exports = [f"{name}_NUM_THREADS={layout.threads}" for name in _LIBRARIES]
    exports += [f"{name}={shlex.quote(value)}" for name, value in layout.env]
    for first in range(0, len(exports), 3):
        yield " ".join(["export", *exports[first : first + 3]])


def _slurm(plan: Plan, layout: Layout, summary: Summary) -> Iterator[str]:
    demand = layout.cpus
    options = [f"--ntasks-per-node={layout.workers}", f"--cpus-per-task={layout.cpus_per_worker}"]
    if demand <= (summary.cores or 0):  # Or Slurm may count two threads of a core as two CPUs.
        options.append("--hint=nomultithread")
    elif demand > (summary.cpus or demand):
        options = [options[0], "--exclusive", "--overcommit"]
    yield "#!/bin/bash"
    yield f"#SBATCH --nodes={plan.machines} {' '.join(options)}"
    if layout.gpus:
        yield f"#SBATCH --gpus-per-node={layout.gpus}"
    if plan.memory:
        # Measured workers share their libraries and their data, but each task loads its own.
        lone = [
            r.peak_memory or 0
            for r in summary.layouts
            if r.workers == 1 and r.variant == plan.variant
        ]
        memory = max(plan.memory, layout.workers * max(lone, default=0))
        yield f"#SBATCH --mem={math.ceil(_MARGIN * memory / 2**20)}M"
    longest = max(_MARGIN * plan.seconds, *(plan.seconds_interval or (0,)))
    yield f"#SBATCH --time={math.ceil(longest / 60)}"
    yield from _shell_variables(layout)
    if layout.gpus:
        options.append(f"--gpu-bind=map_gpu:{','.join(map(str, range(layout.gpus)))}")
    yield "# Task number SLURM_PROCID should train every SLURM_NTASKS-th model."
    if layout.streams > 1:
        yield f"# It should train {layout.streams} at once, each on a thread of its own."
    yield f'srun {" ".join(option for option in options[1:] if option != "--exclusive")} "$@"'
