"""Everything worth running on a machine that this project has not met, within a time limit.

Each part has a share of the time, and passes on what it does not use. One that runs out is stopped,
and keeps what it has measured. After each part, the archive is written anew.
"""

import argparse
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

import psutil

from throughput.machine.environment import read_environment
from throughput.machine.resources import this_machine
from throughput.store import MANIFEST
from throughput.units import duration, plural, size

ROOT = Path(__file__).resolve().parents[1]
THROUGHPUT = ["-m", "throughput"]
SEARCHES = ["neighbours", "xgboost_pipeline", "random_forest", "small_tree"]
GPU_TESTS = ["tests/real/test_gpus.py", "tests/real/test_on_a_card.py"]
# For a part to stop in, and for its report.
CLOSING_SECONDS = 6


class Part(NamedTuple):
    """`arguments` are Python's. A part that `makes_a_run` is also given a folder for that."""

    name: str
    weight: int
    arguments: list[str]
    makes_a_run: bool = False
    needs_gpu: bool = False


def grid(experiment, repeats):
    return [*THROUGHPUT, "grid", f"experiments/{experiment}.toml", "--repeats", str(repeats)]


PARTS = [
    Part("gpu-tests", 70, ["-m", "pytest", "-q", "-m", "gpu", *GPU_TESTS], needs_gpu=True),
    Part("gpu-search", 110, ["benchmarks/gpu_search.py", "1"], needs_gpu=True),
    Part("tune", 40, [*THROUGHPUT, "tune", "experiments/xgb.toml", "--budget", "30s"], True),
    Part("main-grid", 140, grid("xgb", 3), makes_a_run=True),
    Part("searches", 70, ["benchmarks/search.py", "1", "ours", "processes", *SEARCHES]),
    Part("bandwidth", 70, grid("bandwidth", 3), makes_a_run=True),
    Part("gpu-grid", 105, grid("xgb-gpu", 1), makes_a_run=True, needs_gpu=True),
]


class Outcome(NamedTuple):
    status: str
    seconds: float = 0
    findings: str = ""


def run_part(part, folder, seconds):
    run, log, start = folder / part.name, folder / f"{part.name}.log", monotonic()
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
        findings = "\n".join(
            ["```text", *log.read_text("utf-8", "replace").splitlines()[-25:], "```"]
        )
    return Outcome(status, monotonic() - start, findings)


def stop(process):
    with suppress(psutil.NoSuchProcess):
        family = [process, *process.children(recursive=True)]
        process.terminate()
        psutil.wait_procs([process], CLOSING_SECONDS / 2)
        for member in family:
            with suppress(psutil.NoSuchProcess):
                member.kill()


def findings_of(run):
    """`report` also writes the pages of a run that was stopped."""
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
        lines += ["", f"## {name}", "", outcome.findings] if outcome.findings else []
    return "\n".join(lines) + "\n"


def write_archive(folder, archive, text):
    """Paths of this machine are taken out of the pages and the logs."""
    (folder / "README.md").write_text(text, "utf-8")
    for file in (own for own in folder.rglob("*") if own.suffix in (".html", ".log", ".md")):
        content = file.read_bytes()
        for path in (folder, sys.prefix, ROOT, sys.base_prefix):
            content = content.replace(os.fsencode(path) + os.sep.encode(), b"")
        file.write_bytes(content)
    draft = archive.with_name(f"{archive.name}.part")
    with tarfile.open(draft, "w:gz") as tar:
        tar.add(folder, archive.name.partition(".")[0])
    draft.replace(archive)


def main(parts, archive, minutes):
    """Return whether no part failed."""
    machine, deadline, outcomes = this_machine(), monotonic() + 60 * minutes, {}
    possible = [part for part in parts if machine.gpus.cards or not part.needs_gpu]
    archive.parent.mkdir(parents=True, exist_ok=True)
    with TemporaryDirectory() as name:
        for part in parts:
            if part in possible:
                share = part.weight / sum(left.weight for left in possible[possible.index(part) :])
                outcomes[part.name] = run_part(part, Path(name), share * (deadline - monotonic()))
            else:
                outcomes[part.name] = Outcome(f"skipped: {machine.gpus.problem}")
            print(f"{part.name}: {outcomes[part.name].status}", flush=True)
            write_archive(Path(name), archive, summary(machine, outcomes))
    print(archive)
    return all(outcome.status != "failed" for outcome in outcomes.values())


if __name__ == "__main__":
    names = [part.name for part in PARTS]
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--part", action="append", choices=names, help="run only these")
    parser.add_argument("--out", type=Path, default=Path("hardware.tar.gz"), help="the archive")
    parser.add_argument("--minutes", type=float, default=8.7, help="the limit for all the parts")
    given = parser.parse_args()
    if given.out.exists():
        parser.error(f"{given.out} is already there; choose another --out")
    chosen = [part for part in PARTS if part.name in (given.part or names)]
    sys.exit(0 if main(chosen, given.out, given.minutes) else 1)
