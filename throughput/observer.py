"""The interface through which a long command reports how it is going."""

import logging
from pathlib import Path
from typing import Any, NamedTuple

# The file in a supervisor's scratch folder that the caller keeps up to date, and that the
# supervisor serves as the live page.
LIVE_PAGE = "live.html"


class Status(NamedTuple):
    """What a command is doing now. `share` is how much of its work is done."""

    doing: str
    share: float = 0
    seconds_left: float | None = None


class Observer:
    """Receives a long command's progress. This base class ignores all of it."""

    def dashboard(self, link: str) -> None:
        """Show the link to the live dashboard."""

    def began(self, folder: Path) -> None:
        """Note that the run now exists in `folder`, and so can be resumed."""

    def progress(self, title: str, seconds_left: float | None, share: float | None = None) -> None:
        """Show what is being done now.

        `share` is how much of the work is done. If it is None, the share of the time is used.
        """

    def provisional(self, summary: Any) -> None:
        """Show a measurement's early results, an `analysis.results.Summary`, while it goes on."""

    def warn(self, text: str) -> None:
        """Pass on a warning that should not wait for the final report."""


class Logging(Observer):
    """Logs the dashboard's link and the warnings, for the Python interface, which never prints."""

    def dashboard(self, link: str) -> None:
        logging.getLogger("throughput").info("Dashboard: %s", link)

    def warn(self, text: str) -> None:
        logging.getLogger("throughput").warning("%s", text)
