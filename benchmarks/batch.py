"""Runs several benchmarks, each in a fresh process, and sums up how they went."""

import shlex
import subprocess
import sys
import time
from datetime import date

from benchmarks.common.processes import describe_checkout
from benchmarks.common.skipping import SKIPPED_PREFIX, SKIPPED_STATUS


def describe_machine():
    """Return the lines that say where, when and on which commit figures were measured."""
    from throughput.machine.environment import read_environment
    from throughput.machine.resources import this_machine
    from throughput.units import plural, size

    machine = this_machine()
    software = read_environment((), ())
    cards = ", ".join(card.name or "a GPU" for card in machine.gpus.cards) or "no GPU"
    versions = ", ".join(f"{name} {version}" for name, version in software.packages.items())
    return (
        f"Machine: {machine.model}, {plural(machine.cores, 'core')}, "
        f"{plural(machine.usable_cpus, 'usable CPU')}, {size(machine.memory_bytes)}, {cards}\n"
        f"Software: {software.os}, {software.python}, {versions}\n"
        f"Commit: {describe_checkout()}\n"
        f"Date: {date.today()}"
    )


def run_batch(runs, show):
    """Run `python -m benchmarks` with each list of arguments, and return whether none failed.

    `show` is called with each line of output.
    """
    summary = []
    has_passed = True
    for arguments in runs:
        show(f"\n$ python -m benchmarks {shlex.join(arguments)}")
        start = time.monotonic()
        status, skips = _run_in_fresh_process(arguments, show)
        seconds = time.monotonic() - start

        if status == SKIPPED_STATUS:
            outcome = "skipped"
        elif status:
            outcome = "FAILED"
            has_passed = False
        else:
            outcome = "in part" if skips else "done"
        summary.append(f"{outcome:<8} {seconds:6.0f} s  {shlex.join(arguments)}")
        summary += [f"{'':20}{line}" for line in skips]

    show("\nSummary")
    for line in summary:
        show(line)
    return has_passed


def _run_in_fresh_process(arguments, show):
    """Return a benchmark's exit status, and the lines in which it said what it skipped."""
    skips = []
    with subprocess.Popen(
        [sys.executable, "-P", "-m", "benchmarks", *arguments],
        stdout=subprocess.PIPE,
        stderr=subprocess.STDOUT,
        text=True,
        errors="replace",
    ) as process:
        for line in process.stdout:
            show(line.rstrip())
            if line.startswith(SKIPPED_PREFIX):
                skips.append(line.rstrip())
    return process.returncode, skips
