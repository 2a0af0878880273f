"""A plan as settings to paste into other tools. Each gives the plan's layout as it stands.

A plan says how many machines to use for some models, and each machine's layout: its workers, the
threads of each, and any GPUs. A layout's streams are the models that one GPU process trains at
once. A program with its own pool is a user's command that starts its workers itself.
"""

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
from throughput.workloads.placeholders import fill_placeholders

# A Slurm job asks for this multiple of the planned memory and time.
_SLURM_MARGIN = 1.25
_EXPORTS_PER_LINE = 3
# Each reads its thread count from NAME_NUM_THREADS.
_LIBRARIES = ("OMP", "OPENBLAS", "MKL", "BLIS", "NUMEXPR", "RAYON")
_FOR_STREAMS = (
    "Several models train at once in each process, so fit must be safe on threads. With xgboost, "
    "begin it with xgboost.set_config(use_cuda_async_pool=True). "
)


def settings(plan: Plan, models: int, summary: Summary) -> Iterator[Block]:
    """Yield advice on training `models` models as planned, then code for each tool that suits.

    `summary` is that of the measured run, which says what kind of workload it is.
    """
    layout = Layout.parse(plan.layout)
    models_per_machine = math.ceil(models / plan.machines)
    throughput_run = f"throughput run --layout {shlex.quote(layout.id)}"
    if summary.measure and summary.measure.models_per_run:  # The program starts its own pool.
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
        yield Code("throughput", f"{throughput_run} --models {models_per_machine} -- YOUR_COMMAND")
        yield _macro_code("Shell", layout, "\n".join(_shell_variables(layout)), models_per_machine)
    else:
        yield Paragraph(_python_advice(layout))
        yield _macro_code("throughput", layout)
        # Neither joblib nor Optuna can give each worker a card of its own.
        if not layout.gpus or (layout.workers == 1 and layout.streams > 1):
            yield _macro_code("joblib", layout)
            yield _macro_code("Optuna", layout, models_per_machine)
        yield _macro_code("Dask", layout)
        yield _macro_code("Ray", layout, plan.machines, *_shares_for_ray(layout, summary.cpus))
    yield Code("Slurm", "\n".join(_slurm_script(plan, layout, summary)))


def own_command(plan: Plan, summary: Summary) -> Code:
    """Return the command line of a program with its own pool, with the plan's numbers in it."""
    spec = summary.workload
    assert isinstance(spec, CommandSpec)
    layout = Layout.parse(plan.layout)
    placeholders = {
        "workers": layout.workers,
        "threads": layout.threads,
        "device": layout.device,
        # `{index}` is the number of a run of the program, and this program runs once.
        "index": 0,
        **spec.params,
        **plan.variant.params,
    }
    argv = fill_placeholders([str(argument) for argument in spec.argv], placeholders)
    return Code("Your command", "\n".join([*_shell_variables(layout), shlex.join(argv)]))


def _macro_code(tool: str, *arguments: object) -> Code:
    """Return the code to paste into a tool, by calling its macro in settings.jinja."""
    macro = getattr(_macros(), tool.lower())
    return Code(tool, macro(*arguments).strip())


@cache
def _macros() -> object:
    """Load settings.jinja as an object that has each macro as an attribute."""
    environment = Environment(loader=PackageLoader(__package__, "."), trim_blocks=True)
    environment.filters["json"] = json.dumps
    return environment.get_template("settings.jinja", globals={"libraries": _LIBRARIES}).module


def _shares_for_ray(layout: Layout, cpus: int | None) -> tuple[float, float]:
    """Return each task's CPUs and GPUs. Ray takes a whole number of either, or a part of one.

    `cpus` is the machine's count, if that is known. Parts are rounded down, so that all tasks fit.
    """
    task_cpus = min(layout.cpus_per_worker, (cpus or math.inf) / layout.workers)
    # Ray counts its resources in ten-thousandths.
    task_gpus = math.floor(10_000 / layout.procs_per_gpu) / 10_000 if layout.gpus else 0
    if task_cpus >= 1:
        return int(task_cpus), task_gpus
    return math.floor(10_000 * task_cpus) / 10_000, task_gpus


def _python_advice(layout: Layout) -> str:
    """Say what to set in a Python program for a layout, and introduce the code that follows."""
    device = ' and device="cuda"' if layout.gpus else ""
    text = f"Give each model n_jobs={layout.threads} (nthread in xgboost.train){device}. "
    if layout.env:
        exports = " ".join(f"{name}={shlex.quote(value)}" for name, value in layout.env)
        text += f"Export {exports} before Python starts. "
    if layout.streams > 1:
        text += _FOR_STREAMS
    text += (
        "Below, fit(job) trains one of your jobs. Only the first pins workers to CPUs, as the "
        "measurement did. All but Ray and Slurm are for one machine."
    )
    return text


def _shell_variables(layout: Layout) -> Iterator[str]:
    """Yield the `export` lines that set a layout's thread counts and its other variables."""
    exports = [f"{name}_NUM_THREADS={layout.threads}" for name in _LIBRARIES]
    exports += [f"{name}={shlex.quote(value)}" for name, value in layout.env]
    for first in range(0, len(exports), _EXPORTS_PER_LINE):
        yield " ".join(["export", *exports[first : first + _EXPORTS_PER_LINE]])


def _slurm_script(plan: Plan, layout: Layout, summary: Summary) -> Iterator[str]:
    """Yield the lines of a Slurm script that runs its arguments as one task for each worker."""
    cpu_options = _slurm_cpu_options(layout, summary)
    yield "#!/bin/bash"
    yield (
        f"#SBATCH --nodes={plan.machines} --ntasks-per-node={layout.workers} "
        f"{' '.join(cpu_options)}"
    )
    if layout.gpus:
        yield f"#SBATCH --gpus-per-node={layout.gpus}"
    if plan.memory:
        # Measured workers share their libraries and their data, but each task loads its own.
        one_worker_peaks = [
            row.peak_memory or 0
            for row in summary.layouts
            if row.workers == 1 and row.variant == plan.variant
        ]
        memory = max(plan.memory, layout.workers * max(one_worker_peaks, default=0))
        yield f"#SBATCH --mem={math.ceil(_SLURM_MARGIN * memory / 2**20)}M"
    longest_seconds = max([_SLURM_MARGIN * plan.seconds, *(plan.seconds_interval or ())])
    yield f"#SBATCH --time={math.ceil(longest_seconds / 60)}"
    yield from _shell_variables(layout)

    srun_options = [option for option in cpu_options if option != "--exclusive"]
    if layout.gpus:
        cards = ",".join(str(card) for card in range(layout.gpus))
        srun_options.append(f"--gpu-bind=map_gpu:{cards}")
    yield "# Task number SLURM_PROCID should train every SLURM_NTASKS-th model."
    if layout.streams > 1:
        yield f"# It should train {layout.streams} at once, each on a thread of its own."
    yield f'srun {" ".join(srun_options)} "$@"'


def _slurm_cpu_options(layout: Layout, summary: Summary) -> list[str]:
    """Return the options that give each task its CPUs, on a machine like the measured one."""
    cpus_per_task = f"--cpus-per-task={layout.cpus_per_worker}"
    if summary.cores and layout.cpus <= summary.cores:
        # Without the hint, Slurm may count two threads of a core as two CPUs.
        return [cpus_per_task, "--hint=nomultithread"]
    if summary.cpus and layout.cpus > summary.cpus:
        return ["--exclusive", "--overcommit"]
    return [cpus_per_task]
