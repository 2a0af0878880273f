"""Runs the product on real processes, as briefly as it allows."""

import json
import os
import subprocess
import sys
import time
import uuid
from contextlib import chdir, contextmanager, suppress
from pathlib import Path
from unittest.mock import patch

import psutil
import pytest
import tomli_w
from click.testing import CliRunner

from throughput import store
from throughput.cli import main
from throughput.machine.resources import this_machine

ROOT = Path(__file__).parents[2]
JOBS = Path(__file__).with_name("jobs.py")
QUICK = {"repeats": 1, "seconds": 0.1, "models_per_worker": 1, "bandwidth": False}

MACHINE = this_machine()
linux_only = pytest.mark.skipif(sys.platform != "linux", reason="needs affinity and /proc")
two_cpus = pytest.mark.skipif(
    len(MACHINE.cpus) < 2 or bool(MACHINE.quota_cpus) or sys.platform != "linux",
    reason="needs two CPUs that can be pinned to",
)


def function(name, **params):
    return {"kind": "function", "fit": f"{JOBS}:{name}", "params": params}


def experiment(workload, *blocks, data=None, **measure):
    document = {"workload": workload, "grid": list(blocks) or [{}], "measure": QUICK | measure}
    return document | ({"data": data} if data else {})


def write(folder, document):
    (folder / "e.toml").write_text(tomli_w.dumps(document), "utf-8")
    return "e.toml"


def rows_of(run):
    return {row.id: row for row in run._summary.layouts}


def trials_of(folder, id=None):
    """Leave out the controls, which any real run may add when noise looks like a loss."""
    trials = (t for t in store.read_run(Path(folder))[1] if t.request.kind == "layout")
    return [t for t in trials if id in (None, t.cell.layout.id)]


def cli(*arguments, cwd=None, env=None, before=()):
    return subprocess.run(
        [*before, sys.executable, "-m", "throughput", *map(str, arguments)],
        cwd=cwd,
        env=os.environ | (env or {}),
        capture_output=True,
        encoding="utf-8",
        timeout=300,
        check=False,
    )


def cli_here(*arguments, cwd="."):
    """Run a command as `cli` does, but in this process, which has the libraries already."""
    argv = ["throughput", *map(str, arguments)]
    with (
        chdir(cwd),
        patch.object(sys, "argv", argv),
        patch("throughput.cli.handle_interrupts"),
        CliRunner().isolation() as (output, errors, _),
    ):
        with pytest.raises(SystemExit) as ending:
            main()
        texts = output.getvalue().decode(), errors.getvalue().decode()
    return subprocess.CompletedProcess(argv, ending.value.code or 0, *texts)


def grid_json(folder, document, *options, status=0, **keywords):
    """Return the rows by id, and the whole result."""
    arguments = ["grid", write(folder, document), "--out", "run", "--json", "--dashboard", "off"]
    done = cli(*arguments, *options, cwd=folder, **keywords)
    assert done.returncode == status, done.stderr
    result = json.loads(done.stdout)
    return {row["id"]: row for row in result["layouts"]}, result


def eventually(condition, seconds=120):
    deadline = time.monotonic() + seconds
    while not (value := condition()):
        assert time.monotonic() < deadline, "the condition never held"
        time.sleep(0.05)
    return value


class Started:
    """A command in the background. Every process that comes from it inherits a unique variable."""

    def __init__(self, folder, arguments, env):
        self.mark, self.scratch = uuid.uuid4().hex, folder / "scratch"
        self.scratch.mkdir(exist_ok=True)
        self.process = subprocess.Popen(
            [sys.executable, "-m", "throughput", *arguments],
            cwd=folder,
            env=os.environ | env | {"TEST_MARK": self.mark, "TMPDIR": str(self.scratch)},
            stdout=subprocess.PIPE,
            stderr=subprocess.PIPE,
            text=True,
        )

    def family(self):
        found = []
        for process in psutil.process_iter():
            with suppress(psutil.Error):
                if process.environ().get("TEST_MARK") == self.mark:
                    found.append(process)
        return found


@contextmanager
def started(folder, *arguments, env=None):
    command = Started(folder, arguments, env or {})
    try:
        yield command
    finally:
        for process in command.family():
            with suppress(psutil.Error):
                process.kill()
        command.process.communicate()
