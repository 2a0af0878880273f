"""The interface through which a long command reports how it is going."""

import logging
from pathlib import Path
from typing import Any, NamedTuple

# The caller keeps the first of these files of a supervisor's scratch folder up to date. The
# supervisor serves it as the live page, touches the second whenever it does, and removes that
# when the page is closed.
LIVE_PAGE, LAST_VIEW = "live.html", "live-viewed"


class Status(NamedTuple):
    """What a command is doing now. `share` is how much of its work is done."""

    doing: str
    share: float = 0
    seconds_left: float | None = None


class Observer:
    """The base class ignores everything."""

    def dashboard(self, link: str) -> None:
        """Show the link to the live dashboard."""

    def began(self, folder: Path) -> None:
        """From now on the run can be resumed."""

    def progress(self, title: str, seconds_left: float | None, share: float | None = None) -> None:
        """Show what is being done now. With no `share` of the work, that of the time is used."""

    def provisional(self, summary: Any) -> None:
        """Show a measurement's first table."""

    def warn(self, text: str) -> None:
        """Pass on a warning that should not wait for the final report."""


class Logging(Observer):
    """For the Python interface, which prints nothing of its own accord."""

    def dashboard(self, link: str) -> None:
        logging.getLogger("throughput").info("Dashboard: %s", link)

    def warn(self, text: str) -> None:
        logging.getLogger("throughput").warning("%s", text)
