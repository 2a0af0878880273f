"""Starts whole processes, and measures their time and their memory."""

import json
import shlex
import subprocess
import sys
import time
from contextlib import suppress
from pathlib import Path
from tempfile import TemporaryFile
from typing import NamedTuple

import click
import psutil

ROOT = Path(__file__).resolve().parents[2]
THROUGHPUT = [sys.executable, "-m", "throughput"]


class ProcessFailed(click.ClickException):
    def __init__(self, command, status, errors):
        words = shlex.join(map(str, command))
        stderr = errors.decode(errors="replace").rstrip()
        super().__init__(f"{words} ended with status {status}:\n{stderr}")


class Timed(NamedTuple):
    seconds: float
    output: bytes

    @property
    def result(self):
        """The JSON value on the last line of the output. Libraries may print above it."""
        return json.loads(self.output.splitlines()[-1])


class Watched(NamedTuple):
    seconds: float
    peak_bytes: int


def child_command(script, *arguments):
    """Return the command that runs a script, whose path is from the benchmarks' folder.

    `-P` keeps the script's own folder off the import path, where its neighbours could hide a
    library. The runner has put the checkout on PYTHONPATH.
    """
    return [sys.executable, "-P", ROOT / "benchmarks" / script, *map(str, arguments)]


def run_timed(command, **options):
    """Run a command to its end. The options are those of `subprocess.run`."""
    start = time.perf_counter()
    done = subprocess.run(command, capture_output=True, **options)
    seconds = time.perf_counter() - start

    if done.returncode:
        raise ProcessFailed(command, done.returncode, done.stderr)
    return Timed(seconds, done.stdout)


def run_watched(command, sample_seconds, with_workers=True):
    """Run a command to its end, and read its memory at every `sample_seconds`.

    Memory is the sum of its processes' proportional set sizes, which counts a shared page once.
    Reading that takes CPU time, so the seconds mean little if it is read often.
    """
    peak_bytes = 0
    with TemporaryFile() as errors:
        start = time.perf_counter()
        process = psutil.Popen(command, stdout=subprocess.DEVNULL, stderr=errors)
        while process.poll() is None:
            with suppress(psutil.Error):  # One of the processes has just ended.
                peak_bytes = max(peak_bytes, _held_bytes(process, with_workers))
            with suppress(psutil.TimeoutExpired):
                process.wait(sample_seconds)
        seconds = time.perf_counter() - start

        if process.returncode:
            errors.seek(0)
            raise ProcessFailed(command, process.returncode, errors.read())
    return Watched(seconds, peak_bytes)


def _held_bytes(process, with_workers):
    workers = process.children(recursive=True) if with_workers else []
    return sum(member.memory_full_info().pss for member in [process, *workers])


def git(*arguments):
    """Return what a git command prints in this checkout, or None if it fails."""
    try:
        return run_timed(["git", *arguments], cwd=ROOT).output.decode().strip()
    except (ProcessFailed, FileNotFoundError):
        return None


def describe_checkout():
    commit = git("log", "-1", "--format=%h %s") or "not known"
    return f"{commit}, with uncommitted changes" if has_uncommitted_changes() else commit


def has_uncommitted_changes():
    return bool(git("status", "--porcelain", "--untracked-files=no"))
