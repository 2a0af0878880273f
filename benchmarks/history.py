"""How often `history` is right about simulated histories, and how long the command takes."""

import random
import subprocess
import sys
import time
from pathlib import Path
from tempfile import TemporaryDirectory

from common import HERE, THROUGHPUT

sys.path.append(str(HERE.parent / "tests"))
from support.histories import history, is_near, noisy_vm_runs, planted, planted_in_noisy_vm

from throughput.analysis.history import history_of, tracks_of

SEEDS, RUNS = 200, 522


def three_steps(seed):
    draw = random.Random(f"places {seed}")
    return [draw.randrange(start, start + 140) for start in (20, 190, 360)]


def command_seconds():
    """Every run is a link to the example run, so each has a real run's size."""
    with TemporaryDirectory() as folder:
        for number in range(RUNS):
            Path(folder, str(number)).symlink_to(HERE.parent / "reports/example-xgb")
        start = time.monotonic()
        runs = map(str, range(RUNS))
        subprocess.run([*THROUGHPUT, "history", *runs], cwd=folder, check=True, capture_output=True)
        return time.monotonic() - start


if __name__ == "__main__":
    placed = sized = extra = right = crept = covered = alarms = 0
    for seed in range(SEEDS):
        steps = three_steps(seed)
        found = {int(step.run): step.ratio_interval for step in history(planted(seed, steps)).steps}
        sized += sum(low < 1.05 < high for low, high in found.values())
        near = sum(any(abs(index - step) <= 3 for index in found) for step in steps)
        placed, extra, right = placed + near, extra + (len(found) > 3), right + (near == 3)
        creeping = history(planted(seed, creep=1.1))
        (drift,) = creeping.drift
        crept += not creeping.steps and drift.verdict == "slower"
        covered += drift.ratio_interval[0] < 1.1 < drift.ratio_interval[1]
        level = history(planted(seed))
        alarms += bool(level.steps) or level.drift[0].verdict in ("slower", "faster")
    print(f"Simulated, {SEEDS} histories of {RUNS} runs with 2% noise:")
    print(f"  5% steps placed within 3 runs: {placed} of {3 * SEEDS}; all three in {right}")
    print(f"  steps whose interval held 5%: {sized}")
    print(f"  histories with a step too many: {extra}")
    print(f"  a 10% creep called drift and no step: {crept}; its interval held 10%: {covered}")
    print(f"  alarms where nothing changed: {alarms}")
    for repeats in (3, 4, 5):
        for step in (1.5, 1.25):
            results = list(planted_in_noisy_vm(repeats, step))
            found = sum(is_near(result.steps, first) for result, first in results)
            named = sum(is_near([*r.steps, *r.suspects[:1]], first) for r, first in results)
            drifts = sum(result.drift[0].verdict == "slower" for result, _ in results)
            print(
                f"The noisy VM in runs of {repeats}, with a step of {step - 1:.0%} at each of "
                f"{len(results)} places: {found} found, {named} found or suspected, {drifts} drifts"
            )
    for repeats in (1, 2, 3, 4, 5):
        real = history_of(runs := noisy_vm_runs(repeats), tracks_of(runs))
        verdicts = [row.verdict for row in real.drift]
        print(f"The noisy VM as {len(runs)} runs: {len(real.steps)} steps, drift {verdicts}")
    print(f"The command on {RUNS} real-sized runs of 5 layouts: {command_seconds():.1f} s")
