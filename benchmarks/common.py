"""What the benchmarks share: alternating pairs, and one trial at a time on a live supervisor."""

import subprocess
import sys
from contextlib import closing, contextmanager
from pathlib import Path

from throughput.local.supervisor import Supervisor, TrialPlan
from throughput.machine.resources import this_machine
from throughput.placement import place
from throughput.records.layout import Cell, Layout, Variant
from throughput.records.trial import Request
from throughput.stats import estimate
from throughput.units import plural

HERE = Path(__file__).parent
THROUGHPUT = [sys.executable, "-m", "throughput"]
MACHINE = this_machine()


def ratio_in_pairs(ours, peer, pairs):
    """Call both, swapping which goes first, and describe ours ÷ the peer's with a 95% interval."""
    ratios = []
    for pair in range(pairs):
        values = {side: side() for side in ((ours, peer) if pair % 2 else (peer, ours))}
        ratios.append(values[ours] / values[peer])
    value, interval = estimate(ratios)
    bounds = f"{interval[0]:.3f}–{interval[1]:.3f}" if interval else "no interval"
    return f"{value:.3f} ({bounds}, {plural(pairs, 'pair')})"


@contextmanager
def trials(loader, ids):
    """Yield a function that runs one trial of a layout."""
    with closing(Supervisor(MACHINE)) as supervisor:
        supervisor.prepare(TrialPlan(loader, tuple(map(Layout.parse, ids)), (Variant(),), 600))

        def run(id, seconds, kind="layout", **fields):
            layout = Layout.parse(id)
            slots = place(MACHINE, layout)
            trial = supervisor.run(Request(kind, Cell(layout), 0, slots, seconds, 2, 600, **fields))
            assert trial.status == "ok", trial.reason
            return trial

        yield run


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
