"""What the live page says of a command, above its report.

The live page is the web page that follows a command while it measures or trains. Each banner is an
`Answered` block, with a headline in place of the question. Its verdict only sets its colour:
"limits" is bad news, "does-not-limit" is good news, and "unclear" is doubt.
"""

from collections.abc import Collection, Iterator
from pathlib import Path
from time import time

from throughput.observer import Status
from throughput.reporting.context import how_to_go_on
from throughput.reporting.document import Answered, Block, Progress


def status_section(status: Status) -> Iterator[Block]:
    """Yield what a running command is doing now, and its progress bar."""
    yield Answered(f"{status.doing}.", f"{status.share:.0%} done.")
    yield Progress(status.share, time(), status.seconds_left)


def finished(page: Path, statuses: Collection[str]) -> Answered:
    """Return the banner of a run that reached its end, with or without failures.

    `page` is its saved report. `statuses` are those of its layouts, candidates or groups.
    """
    where = f"This report is saved as {page.absolute()}"
    if not {"failed", "timeout"} & set(statuses):
        return Answered("Finished.", where, verdict="does-not-limit")
    if "ok" in statuses:
        return Answered("Finished, with failures.", where, verdict="unclear")
    return Answered("The run failed.", f"Every model failed. {where}", verdict="limits")


def stopped(error: BaseException, folder: Path | None, is_tuning: bool) -> Answered:
    """Return the banner of a run that an error or an interruption stopped.

    `folder` is None if nothing was stored. The error's own text is left out, since it may come
    from the user's code, and hold a secret. A run of `tune` (`is_tuning`) can't be resumed.
    """
    advice = "Nothing was stored."
    if folder:
        advice = f"Finished work is kept. {how_to_go_on(str(folder), is_tuning)}"
    if isinstance(error, KeyboardInterrupt):
        return Answered("Interrupted.", advice, verdict="unclear")
    return Answered("The run failed.", f"The terminal says why. {advice}", verdict="limits")
