"""Replay today's `grid` and `tune` on the trials of the real 16-core run. This is simulated."""

from itertools import product

import click
from support import replay

# Each replay starts from another repeat of the real run's trials.
FIRST_REPEATS = range(3)
BUDGET_SECONDS = (30, 60)


@click.command(help=__doc__)
def command():
    for forks, first_repeat in product((False, True), FIRST_REPEATS):
        world, summary, estimates = replay.main_job(first_repeat, forks)
        start = "forked" if forks else "fresh"
        seconds = world.now + replay.START_AND_REPORT_SECONDS
        errors = replay.errors_from_a_quarter_on(estimates, world.now)
        print(
            f"grid, {start} GPU workers: {seconds:.0f} s; {describe_answers(summary)}; "
            f"time left {min(errors):+.0%} to {max(errors):+.0%}"
        )

    for budget, first_repeat in product(BUDGET_SECONDS, FIRST_REPEATS):
        world, summary = replay.tuned(budget, first_repeat)
        seconds = world.now + replay.START_AND_REPORT_SECONDS
        print(f"tune --budget {budget}s: {seconds:.0f} s; {describe_answers(summary)}")


def describe_answers(summary):
    (best,) = (row for row in summary.layouts if row.id == summary.best[0].id)
    interval = "no interval"
    if best.boost_interval:
        low, high = best.boost_interval
        interval = f"{low:.1f}–{high:.1f}"

    answers = summary.answers
    verdicts = f"{answers.oversubscription.verdict}, {answers.memory_bandwidth.verdict}"
    return f"{best.id} at {best.boost:.1f} ({interval}); {verdicts}"
