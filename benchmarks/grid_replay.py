"""Today's `grid` and `tune` on the trials of the real 16-core run. These figures are simulated."""

import sys
from itertools import product

from common import HERE

sys.path.append(str(HERE.parent / "tests"))
from support import replay


def answers_of(summary):
    (best,) = (row for row in summary.layouts if row.id == summary.best[0].id)
    interval = "–".join(f"{end:.1f}" for end in best.boost_interval or ()) or "no interval"
    answers = summary.answers
    verdicts = f"{answers.oversubscription.verdict}, {answers.memory_bandwidth.verdict}"
    return f"{best.id} at {best.boost:.1f} ({interval}); {verdicts}"


for forks, first in product((False, True), range(3)):
    world, summary, estimates = replay.main_job(first, forks)
    start = "forked" if forks else "fresh"
    seconds = world.now + replay.START_AND_REPORT_SECONDS
    errors = replay.errors_from_a_quarter_on(estimates, world.now)
    print(
        f"grid, {start} GPU workers: {seconds:.0f} s; {answers_of(summary)}; "
        f"time left {min(errors):+.0%} to {max(errors):+.0%}"
    )
for budget in (30, 60):
    for first in range(3):
        world, summary = replay.tuned(budget, first)
        seconds = world.now + replay.START_AND_REPORT_SECONDS
        print(f"tune --budget {budget}s: {seconds:.0f} s; {answers_of(summary)}")
