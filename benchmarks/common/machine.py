"""This machine, single trials on it, and outside work that competes for its CPUs."""

import subprocess
import sys
from contextlib import closing, contextmanager

from throughput.local.supervisor import Supervisor, TrialPlan
from throughput.machine.resources import this_machine
from throughput.placement import place
from throughput.records.layout import Cell, Layout, Variant
from throughput.records.trial import Request

MACHINE = this_machine()
TIMEOUT_SECONDS = 600
MODELS_PER_WORKER = 2


@contextmanager
def trial_runner(loader, layout_ids):
    """Yield a function that runs one trial of a layout, on a supervisor that stays alive."""
    layouts = tuple(map(Layout.parse, layout_ids))
    with closing(Supervisor(MACHINE)) as supervisor:
        supervisor.prepare(TrialPlan(loader, layouts, (Variant(),), TIMEOUT_SECONDS))

        def run_trial(layout_id, seconds, kind="layout", **fields):
            layout = Layout.parse(layout_id)
            slots = place(MACHINE, layout)
            request = Request(
                kind, Cell(layout), 0, slots, seconds, MODELS_PER_WORKER, TIMEOUT_SECONDS, **fields
            )
            trial = supervisor.run(request)
            assert trial.status == "ok", trial.reason
            return trial

        yield run_trial


@contextmanager
def busy_loops():
    """Keep half of the CPUs busy from outside the run."""
    command = [sys.executable, "-c", "while True: pass"]
    loops = [subprocess.Popen(command) for _ in range(len(MACHINE.cpus) // 2)]
    try:
        yield
    finally:
        for loop in loops:
            loop.kill()
            loop.wait()
