"""The dashboard's live page, for a measurement and for a sweep."""

from collections.abc import Iterator, Sequence
from pathlib import Path
from time import time

from throughput.analysis.leaderboard import Leaderboard
from throughput.analysis.results import Summary
from throughput.observer import Status
from throughput.reporting.context import describe_workload, opening_facts
from throughput.reporting.document import Answered, Block, Facts, Heading, Progress
from throughput.reporting.redaction import shareable, shareable_workload
from throughput.reporting.run_report import answers_section, rates_section, title_of
from throughput.reporting.sweep_report import best_sentence, candidates_table, failures_table
from throughput.units import duration, plural


def run_page(summary: Summary, status: Status) -> str:
    summary = shareable(summary)
    resume = "run `tune` again" if summary.budget_seconds else _resume(summary.run or "")
    blocks = list(_status(status, summary.run or "", resume))
    if status.stage == "finished":
        blocks += answers_section(summary)
    for rows in summary.by_variant():
        if any(row.status != "planned" for row in rows):
            blocks += rates_section(summary, rows)
    return _page(title_of(summary), [*blocks, opening_facts(summary)], status)


def sweep_page(leaderboard: Leaderboard, status: Status) -> str:
    blocks = list(_status(status, leaderboard.run, _resume(leaderboard.run)))
    if leaderboard.best:
        question = "Which is best?" if status.stage == "finished" else "Which is best so far?"
        blocks += [
            Answered(
                question, best_sentence(leaderboard.best[0].score, leaderboard.best[0].params)
            ),
            candidates_table(leaderboard.best),
        ]
    if leaderboard.failures:
        count = sum(count for count, _ in leaderboard.failures.values())
        blocks.append(Heading(f"{plural(count, leaderboard.noun)} failed"))
        blocks.append(failures_table(list(leaderboard.failures.values()), leaderboard.noun))
    model = describe_workload(shareable_workload(leaderboard.experiment.workload))
    return _page(
        leaderboard.experiment.name,
        [*blocks, Facts({"Model": model, "Run": leaderboard.run})],
        status,
    )


def _status(status: Status, run: str, resume: str) -> Iterator[Block]:
    if status.stage == "running":
        left = f", with about {duration(status.seconds_left)} left" if status.seconds_left else ""
        yield Answered(f"{status.doing}.", f"{status.share:.0%} done{left}.")
        yield Progress(status.share, since=time())
    elif status.stage == "finished":
        report = Path(run).absolute() / "report.html"
        yield Answered("Finished.", f"The whole report is {report}", verdict="does-not-limit")
    elif status.stage == "interrupted":
        yield Answered(
            "Interrupted.", f"Finished work is kept. To go on, {resume}.", verdict="unclear"
        )
    else:
        text = f"The terminal says why. Finished work is kept. To go on, {resume}."
        yield Answered("The run failed.", text, verdict="limits")


def _resume(run: str) -> str:
    return f"repeat the command with --out {run} --resume"


def _page(title: str, blocks: Sequence[Block], status: Status) -> str:
    from throughput.reporting.files import render_html

    return render_html(title, blocks, {}, status.stage)
