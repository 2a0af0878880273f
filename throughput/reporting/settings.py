"""A plan as settings to paste into other tools. Each gives the plan's layout as it stands."""

import json
import math
import shlex
from collections.abc import Iterator

from throughput.analysis.planning import Plan
from throughput.analysis.results import Summary
from throughput.records.experiment import CommandSpec
from throughput.records.layout import Layout
from throughput.reporting.document import Block, Code, Paragraph
from throughput.units import plural

_MARGIN = 1.25
# Each reads its thread count from NAME_NUM_THREADS.
_LIBRARIES = ("OMP", "OPENBLAS", "MKL", "BLIS", "NUMEXPR", "RAYON")


def settings(plan: Plan, models: int, summary: Summary) -> Iterator[Block]:
    layout, each_machine = Layout.parse(plan.layout), math.ceil(models / plan.machines)
    if isinstance(summary.workload, CommandSpec):
        yield Paragraph(
            f"On each machine, run {plural(layout.workers, 'process')} at once, with {{threads}} = "
            f"{layout.threads}. These scripts take your command as their arguments."
        )
        yield Code("Shell", "\n".join(_shell(layout, each_machine)))
    else:
        yield Paragraph(_advice(layout))
        yield Code("throughput", "\n".join(_cluster(layout)))
        if not layout.gpus:  # Neither can give each worker a card of its own.
            yield Code("joblib", "\n".join(_joblib(layout)))
            yield Code("Optuna", "\n".join(_optuna(layout, each_machine)))
        yield Code("Dask", "\n".join(_dask(layout)))
        yield Code("Ray", "\n".join(_ray(layout, plan.machines, summary.cpus)))
    yield Code("Slurm", "\n".join(_slurm(plan, layout, summary)))


def _advice(layout: Layout) -> str:
    device = ' and device="cuda"' if layout.gpus else ""
    exports = " ".join(f"{name}={shlex.quote(value)}" for name, value in layout.env)
    return (
        f"Give each model n_jobs={layout.threads} (nthread in xgboost.train){device}. "
        + (f"Export {exports} before Python starts. " if exports else "")
        + "Below, fit(job) trains one of your jobs. Only the first pins workers to CPUs, as the "
        "measurement did. All but Ray and Slurm are for one machine."
    )


def _python_variables(layout: Layout) -> Iterator[str]:
    yield f"names = {json.dumps(_LIBRARIES)}"
    yield f'env = {{f"{{name}}_NUM_THREADS": "{layout.threads}" for name in names}}'
    if layout.env:
        yield f"env |= {json.dumps(dict(layout.env))}"


def _shell_variables(layout: Layout) -> Iterator[str]:
    exports = [f"{name}_NUM_THREADS={layout.threads}" for name in _LIBRARIES]
    exports += [f"{name}={shlex.quote(value)}" for name, value in layout.env]
    for first in range(0, len(exports), 3):
        yield " ".join(["export", *exports[first : first + 3]])


def _cluster(layout: Layout) -> Iterator[str]:
    yield "import throughput"
    yield f"with throughput.cluster({json.dumps(layout.id)}) as client:"
    yield "    results = client.gather(client.map(fit, jobs, pure=False))"


def _joblib(layout: Layout) -> Iterator[str]:
    if layout.workers == 1:
        yield "import os, threadpoolctl"
        yield from _python_variables(layout)
        yield "os.environ.update(env)"
        yield "# With one worker, joblib would stay in this process and set no limit."
        yield f"with threadpoolctl.threadpool_limits({layout.threads}):"
        yield "    results = [fit(job) for job in jobs]"
        return
    options = f"n_jobs={layout.workers}, inner_max_num_threads={layout.threads}"
    yield "import joblib"
    yield f'with joblib.parallel_config("loky", {options}):'
    yield "    results = joblib.Parallel()(joblib.delayed(fit)(job) for job in jobs)"


def _optuna(layout: Layout, trials: int) -> Iterator[str]:
    yield "import os, threadpoolctl"
    yield from _python_variables(layout)
    yield "os.environ.update(env)"
    yield "def limited(trial):  # OpenMP's limit is each thread's own."
    yield f"    threadpoolctl.threadpool_limits({layout.threads})"
    yield "    return objective(trial)"
    yield "# These workers are threads, so the objective must release the GIL."
    yield f"study.optimize(limited, n_trials={trials}, n_jobs={layout.workers})"


def _dask(layout: Layout) -> Iterator[str]:
    yield "import os, dask, distributed"
    yield from _python_variables(layout)
    yield 'if __name__ == "__main__":'
    yield "    os.environ.update(env)  # What is set here would overrule the Nanny's."
    yield '    dask.config.set({"distributed.nanny.pre-spawn-environ": env})'
    yield "    client = distributed.Client("
    yield f"        n_workers={layout.workers}, threads_per_worker=1, security=True,"
    yield '        host="127.0.0.1", dashboard_address="127.0.0.1:0")'
    if layout.gpus:
        every_card = ",".join(map(str, range(layout.gpus)))
        yield f'    cards = os.getenv("CUDA_VISIBLE_DEVICES", "{every_card}").split(",")'
        yield "    for number, worker in enumerate(client.nthreads()):"
        yield f'        card = {{"CUDA_VISIBLE_DEVICES": cards[number % {layout.gpus}]}}'
        yield "        client.run(lambda env: os.environ.update(env), card, workers=[worker])"
    yield "    results = client.gather(client.map(fit, jobs, pure=False))"


def _ray(layout: Layout, machines: int, cpus: int | None) -> Iterator[str]:
    # Ray takes a whole number of CPUs, or a fraction of one.
    cpus_each = min(layout.threads, (cpus or math.inf) / layout.workers)
    cpus_each = int(cpus_each) or math.floor(10_000 * cpus_each) / 10_000
    gpus_each = math.floor(10_000 / layout.procs_per_gpu) / 10_000 if layout.gpus else 0
    yield "import ray"
    yield from _python_variables(layout)
    yield "ray.init()"
    yield "remote_fit = ray.remote(  # max_calls=0 keeps a process for the next model."
    yield f"    num_cpus={cpus_each:g}, num_gpus={gpus_each:g}, max_calls=0,"
    yield '    scheduling_strategy="SPREAD", runtime_env={"env_vars": env})(fit)'
    yield "tasks, running = [], []"
    yield "for job in jobs:"
    yield f"    if len(running) == {layout.workers * machines}:"
    yield "        _, running = ray.wait(running)"
    yield "    tasks.append(remote_fit.remote(job))"
    yield "    running.append(tasks[-1])"
    yield "results = ray.get(tasks)"


def _shell(layout: Layout, models: int) -> Iterator[str]:
    yield "#!/bin/bash"
    yield from _shell_variables(layout)
    xargs = f"seq 0 {models - 1} | xargs -P {layout.workers} -I '{{index}}'"
    if not layout.gpus:
        yield f'{xargs} "$@"'
        return
    every_card = ",".join(map(str, range(layout.gpus)))
    yield f"export CARDS=${{CUDA_VISIBLE_DEVICES:-{every_card}}}"
    yield f"{xargs} --process-slot-var=SLOT bash -c '"
    yield '    IFS=, read -ra cards <<< "$CARDS"'
    yield f"""    CUDA_VISIBLE_DEVICES=${{cards[SLOT % {layout.gpus}]}} exec "$@"' - "$@\""""


def _slurm(plan: Plan, layout: Layout, summary: Summary) -> Iterator[str]:
    demand = layout.workers * layout.threads
    options = [f"--ntasks-per-node={layout.workers}", f"--cpus-per-task={layout.threads}"]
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
    yield f'srun {" ".join(each for each in options[1:] if each != "--exclusive")} "$@"'
