"""A plan as settings to paste into other tools."""

import math
import shlex
from collections.abc import Iterator

from throughput.analysis.planning import Plan
from throughput.records.layout import Layout
from throughput.reporting.document import Block, Code, Paragraph

_THREAD_VARIABLES = ("OMP_NUM_THREADS", "OPENBLAS_NUM_THREADS", "MKL_NUM_THREADS")
_MARGIN = 1.25


def settings(plan: Plan, models: int) -> Iterator[Block]:
    layout = Layout.parse(plan.layout)
    workers, threads = layout.workers, layout.threads
    advice = f"Give each model n_jobs={threads} (nthread={threads} in xgboost.train)."
    if layout.gpus:
        advice += ' Set device="cuda", and show each worker one card through CUDA_VISIBLE_DEVICES.'
    if layout.env:
        advice += f" Export {' '.join(_exports(layout))} before Python starts."
    yield Paragraph(f"{advice} These settings are for each machine, and don't pin workers to CPUs.")
    yield Code(
        "joblib",
        f'with joblib.parallel_config("loky", n_jobs={workers}, inner_max_num_threads={threads}):\n'
        "    results = joblib.Parallel()(joblib.delayed(fit)(job) for job in jobs)",
    )
    yield Code(
        "Dask",
        "# A Nanny sets these variables to 1 unless it is told otherwise.\n"
        f"for name in {_THREAD_VARIABLES}:\n".replace("'", '"')
        + f'    dask.config.set({{f"distributed.nanny.pre-spawn-environ.{{name}}": {threads}}})\n'
        f"client = distributed.Client(n_workers={workers}, threads_per_worker=1)",
    )
    yield Code(
        "Optuna",
        "# These are threads, so the objective must release the GIL, as xgboost does.\n"
        f"study.optimize(objective, n_trials={-(-models // plan.machines)}, n_jobs={workers})",
    )
    share = math.floor(10_000 / layout.procs_per_gpu) / 10_000 if layout.gpus else 0
    yield Code(
        "Ray",
        f"ray.init(num_cpus={workers * threads}, num_gpus={layout.gpus})\n"
        f"remote_fit = ray.remote(num_cpus={threads}, num_gpus={share:g})(fit)",
    )
    yield Code("Slurm", "\n".join(_slurm(plan, layout)))


def _slurm(plan: Plan, layout: Layout) -> Iterator[str]:
    yield f"#SBATCH --nodes={plan.machines}"
    yield f"#SBATCH --ntasks-per-node={layout.workers}"
    yield f"#SBATCH --cpus-per-task={layout.threads}"
    if layout.gpus:
        yield f"#SBATCH --gpus-per-node={layout.gpus}"
    if plan.memory:
        yield f"#SBATCH --mem={math.ceil(_MARGIN * plan.memory / 2**20)}M"
    longest = max(_MARGIN * plan.seconds, *(plan.seconds_interval or (0,)))
    yield f"#SBATCH --time={math.ceil(longest / 60)}"
    yield " ".join(["export", f"OMP_NUM_THREADS={layout.threads}", *_exports(layout)])


def _exports(layout: Layout) -> list[str]:
    return [f"{name}={shlex.quote(value)}" for name, value in layout.env]
