"""Run all that is worth knowing on a machine that this project has not met, within a time limit.

Each part has a share of the time, and passes on what it does not use. One that runs out is stopped,
and keeps what it has measured. After each part, the archive is written anew.
"""

import json
import os
import subprocess
import sys
import tarfile
from contextlib import suppress
from datetime import date
from pathlib import Path
from tempfile import TemporaryDirectory
from time import monotonic
from typing import NamedTuple

import click
import psutil

from throughput.machine.environment import read_environment
from throughput.machine.resources import this_machine
from throughput.store import MANIFEST
from throughput.units import duration, plural, size

ROOT = Path(__file__).resolve().parents[1]
THROUGHPUT = ["-m", "throughput"]
BENCHMARKS = ["-m", "benchmarks"]
SEARCHES = ["neighbours", "xgboost_pipeline", "random_forest", "small_tree"]
GPU_SEARCH = [*BENCHMARKS, "machines", "gpu-search", "--pairs", "1"]
EVERYDAY = [*BENCHMARKS, "searches", "everyday", "--pairs", "1", "--ways", "ours,processes"]
GPU_TESTS = ["tests/real/test_gpus.py", "tests/real/test_on_a_card.py"]
# For a part to stop in, and for its report.
CLOSING_SECONDS = 6
LOG_LINES_SHOWN = 25


class Part(NamedTuple):
    """One Python process of the survey. Its `weight` sets its share of the time.

    `arguments` are Python's. A part that `makes_a_run` is also given a folder for that.
    """

    name: str
    weight: int
    arguments: list[str]
    makes_a_run: bool = False
    needs_gpu: bool = False


def grid(experiment, repeats):
    return [*THROUGHPUT, "grid", f"experiments/{experiment}.toml", "--repeats", str(repeats)]


PARTS = [
    Part("gpu-tests", 70, ["-m", "pytest", "-q", "-m", "gpu", *GPU_TESTS], needs_gpu=True),
    Part("gpu-search", 110, GPU_SEARCH, needs_gpu=True),
    Part("tune", 40, [*THROUGHPUT, "tune", "experiments/xgb.toml", "--budget", "30s"], True),
    Part("main-grid", 140, grid("xgb", 3), makes_a_run=True),
    Part("searches", 70, [*EVERYDAY, *SEARCHES]),
    Part("bandwidth", 70, grid("bandwidth", 3), makes_a_run=True),
    Part("gpu-grid", 105, grid("xgb-gpu", 1), makes_a_run=True, needs_gpu=True),
]


class Outcome(NamedTuple):
    """How a part went. `findings` is Markdown, for the archive's README."""

    status: str
    seconds: float = 0
    findings: str = ""


def run_part(part, folder, seconds):
    """Run a part for at most some seconds, with its run and its log in a folder."""
    run = folder / part.name
    log = folder / f"{part.name}.log"
    start = monotonic()

    options = ["--out", str(run), "--dashboard", "off"] if part.makes_a_run else []
    with log.open("wb") as output:
        process = psutil.Popen(
            [sys.executable, *part.arguments, *options],
            cwd=ROOT,
            env=os.environ | {"PYTHONUNBUFFERED": "1"},
            stdout=output,
            stderr=subprocess.STDOUT,
        )
        try:
            status = "failed" if process.wait(max(1, seconds - CLOSING_SECONDS)) else "done"
        except psutil.TimeoutExpired:
            status = "out of time"
        finally:
            stop(process)

    if (run / MANIFEST).exists():
        findings = findings_of(run)
    else:
        last_lines = log.read_text("utf-8", "replace").splitlines()[-LOG_LINES_SHOWN:]
        findings = "\n".join(["```text", *last_lines, "```"])
    return Outcome(status, monotonic() - start, findings)


def stop(process):
    """Ask a process to end, and then kill whatever is left of it and its children."""
    with suppress(psutil.NoSuchProcess):
        family = [process, *process.children(recursive=True)]
        process.terminate()
        psutil.wait_procs([process], CLOSING_SECONDS / 2)
        for member in family:
            with suppress(psutil.NoSuchProcess):
                member.kill()


def findings_of(run):
    """Return a run's answers, failures and warnings. This also writes a stopped run's pages."""
    command = [sys.executable, *THROUGHPUT, "report", run, "--json"]
    done = subprocess.run(command, capture_output=True, encoding="utf-8")
    if not done.stdout:
        return f"Its report failed:\n\n```text\n{done.stderr[-1000:]}\n```"
    report = json.loads(done.stdout)
    questions = ("layout", "oversubscription", "memory_bandwidth", "data_size")
    answers = [(report["answers"] or {}).get(question) for question in questions]
    failures = [
        f"{row['id']}: {row['reason']}"
        for row in report["layouts"]
        if row["status"] in ("failed", "timeout")
    ]
    texts = [*(answer["text"] for answer in answers if answer), *failures, *report["warnings"]]
    return "\n".join(f"- {text}" for text in texts) + f"\n\n[The report]({run.name}/report.md)"


def summary(machine, outcomes):
    """Return the archive's README."""
    software = read_environment((), ())
    cards = ", ".join(card.name or "a GPU" for card in machine.gpus.cards) or "no GPU"
    versions = ", ".join(f"{name} {version}" for name, version in software.packages.items())
    lines = [
        f"# {machine.model}",
        "",
        f"Measured on {date.today()} by `benchmarks/hardware.py`: {plural(machine.cores, 'core')}, "
        f"{plural(machine.usable_cpus, 'usable CPU')}, {size(machine.memory_bytes)}, {cards}.",
        f"{software.os}, {software.python}, {versions}.",
        "",
        "| Part | Outcome | Time |",
        "|---|---|--:|",
    ]
    for name, outcome in outcomes.items():
        took = duration(outcome.seconds) if outcome.seconds else ""
        lines.append(f"| {name} | {outcome.status} | {took} |")
    for name, outcome in outcomes.items():
        if outcome.findings:
            lines += ["", f"## {name}", "", outcome.findings]
    return "\n".join(lines) + "\n"


def write_archive(folder, archive, readme):
    """Pack a folder, with this machine's paths taken out of its pages and logs."""
    (folder / "README.md").write_text(readme, "utf-8")
    for file in folder.rglob("*"):
        if file.suffix not in (".html", ".log", ".md"):
            continue
        content = file.read_bytes()
        for path in (folder, sys.prefix, ROOT, sys.base_prefix):
            content = content.replace(os.fsencode(path) + os.sep.encode(), b"")
        file.write_bytes(content)

    draft = archive.with_name(f"{archive.name}.part")
    with tarfile.open(draft, "w:gz") as tar:
        tar.add(folder, archive.name.partition(".")[0])
    draft.replace(archive)


def survey(parts, archive, minutes):
    """Run the parts that this machine can, and return whether none failed."""
    machine = this_machine()
    deadline = monotonic() + 60 * minutes
    possible = [part for part in parts if machine.gpus.cards or not part.needs_gpu]
    weight_left = sum(part.weight for part in possible)
    archive.parent.mkdir(parents=True, exist_ok=True)

    outcomes = {}
    with TemporaryDirectory() as folder:
        for part in parts:
            if part in possible:
                seconds = part.weight / weight_left * (deadline - monotonic())
                weight_left -= part.weight
                outcomes[part.name] = run_part(part, Path(folder), seconds)
            else:
                outcomes[part.name] = Outcome(f"skipped: {machine.gpus.problem}")
            print(f"{part.name}: {outcomes[part.name].status}", flush=True)
            write_archive(Path(folder), archive, summary(machine, outcomes))
    print(archive)
    return all(outcome.status != "failed" for outcome in outcomes.values())


@click.command(help=__doc__)
@click.option(
    "--part",
    "names",
    type=click.Choice([part.name for part in PARTS]),
    multiple=True,
    help="Run only this part. May be repeated.",
)
@click.option(
    "--out",
    type=click.Path(path_type=Path),
    default="hardware.tar.gz",
    show_default=True,
    help="The archive.",
)
@click.option("--minutes", default=8.7, show_default=True, help="The limit for all the parts.")
def command(names, out, minutes):
    if out.exists():
        raise click.UsageError(f"{out} is already there; choose another --out")
    parts = [part for part in PARTS if not names or part.name in names]
    sys.exit(0 if survey(parts, out, minutes) else 1)


# A bundle runs this file by its path, so it imports nothing else of the benchmarks.
if __name__ == "__main__":
    command()
