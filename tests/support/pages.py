"""One page of every kind, from real runs, simulated ones and stored fixtures."""

import shutil
from itertools import product
from pathlib import Path

from click.testing import CliRunner
from support import sweep_cases
from support.machines import machine
from support.simulation import World, stored

from throughput.cli import commands
from throughput.records.trial import COPIES, MEMORY_LOAD

FIXTURES = Path(__file__).parents[1] / "fixtures"
REPORTS = Path(__file__).parents[2] / "reports"
LONG = "a-rented-machine-with-a-very-long-name-in-the-western-region-number"


def fifty_layouts(seconds):
    """Return a made-up table of CPU and GPU layouts, whose best has GPUs."""
    lines = ["workers,threads,gpus,procs_per_gpu,seconds_per_model"]
    for workers, threads in product([1, 2, 4, 8, 16], [1, 2, 3, 4, 6, 8, 12]):
        crowding = max(1, workers * threads / 32) ** 2
        lines.append(f"{workers},{threads},0,,{seconds * crowding / workers**0.9 / threads**0.4}")
    for gpus, processes in product([1, 2, 4], [1, 2, 3, 4, 6]):
        rate = 12 * gpus * processes**0.2
        lines.append(f"{gpus * processes},1,{gpus},{processes},{seconds / rate}")
    return "\n".join(lines)


def write_pages(folder):
    """Return the path of each page by its name."""

    def command(*arguments):
        CliRunner().invoke(commands, list(map(str, arguments)), catch_exceptions=False)

    def grid(name, world, blocks):
        return stored(folder / name, world, blocks)._write_reports()

    noisy = {"trial_noise": 0.02, "serial_share": 0.2}
    streaming = {"beside": {COPIES: 1.7, MEMORY_LOAD: 1.8}, "bandwidth_processes": 6}
    world = World(
        machine(16, gpus=1), timings={"16x4": 30}, tells_progress=True, slow_cpus={3: 1.6},
        fails=("3x1",), **noisy, **streaming,
    )  # fmt: skip
    blocks = [
        {"workers": [1, 2, 3, 4, 8, 16], "threads": [1, 4]},
        {"workers": [4, 16], "env": {"OMP_WAIT_POLICY": ["active", "passive"]}, "pin": False},
        {"gpus": 1, "procs_per_gpu": [1, 2]},
    ]
    real = {"sizes": "xgb-gpu", "real": "xgb", "bandwidth": "bandwidth"}
    for name, example in real.items():
        command("report", shutil.copytree(REPORTS / f"example-{example}", folder / name))
    pages = {
        "grid": grid("grid", world, blocks),
        **{name: folder / name / "report.html" for name in real},
        "failed": grid("failed", World(machine(2), fails=("1x1", "2x1")), [{"workers": 2}]),
    }

    runs = [folder / f"{LONG}-{cores}" for cores in (4, 8, 16)]
    for run, cores in zip(runs, (4, 8, 16), strict=True):
        stored(run, World(machine(cores), **noisy), [{"workers": [cores, 2 * cores]}])
    options = ["--models", 20_000, "--deadline", "22m", "--what-if", "cores=64,price=3.06"]
    prices = [word for run in runs[1:] for word in ("--price", f"{run}=0.8")]
    command(
        "plan", *runs, *options, *prices, "--what-if", "gpus=1,price=1.2", "--out", folder / "plan"
    )

    nights = [folder / f"night-{number}" for number in range(12)]
    for number, night in enumerate(nights):
        world = World(machine(2), seconds=0.1012, trial_noise=0.002, seed=number)
        if number >= 7:
            world.beside, world.worker_bytes = {COPIES: 2}, 12 * 10**8
        stored(night, world, [{"workers": 2}], label=f"commit {number}")
    command("history", *nights, "--out", folder / "history")
    command("compare", nights[0], nights[-1], "--out", folder / "compare")

    command("report", shutil.copytree(FIXTURES / "format-1/sweep-xgboost", folder / "sweep"))
    cases = ("tied", "with_a_trend", "pruned", "all_failed", "by_store")
    for name in cases:
        pages[name] = getattr(sweep_cases, name)(folder).path / "report.html"

    for name, seconds in {"fifty": 10, "fifty-later": 12}.items():
        (folder / f"{name}.csv").write_text(fifty_layouts(seconds))
        command("import", folder / f"{name}.csv", "--cpus", 32, "--out", folder / name)
    command("compare", folder / "fifty", folder / "fifty-later", "--out", folder / "fifty-compare")
    command("plan", runs[0], "--models", 50_000, "--deadline", "0.1s", "--out", folder / "late")
    return pages | {
        "fifty": folder / "fifty/report.html",
        "fifty-compare": folder / "fifty-compare/report.html",
        "late": folder / "late/capacity.html",
        "plan": folder / "plan/capacity.html",
        "history": folder / "history/history.html",
        "compare": folder / "compare/report.html",
        "sweep": folder / "sweep/report.html",
    }
