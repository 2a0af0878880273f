"""The interface through which a long command reports how it is going."""

import logging
from pathlib import Path


class Observer:
    """The base class ignores everything."""

    def dashboard(self, link: str) -> None:
        """Show the link to the live dashboard."""

    def began(self, folder: Path) -> None:
        """From now on the run can be resumed."""

    def progress(self, title: str, seconds_left: float) -> None:
        """Show what is being done now, and the time that the whole command still needs."""

    def warn(self, text: str) -> None:
        """Pass on a warning that should not wait for the final report."""


class Logging(Observer):
    """For the Python interface, which prints nothing of its own accord."""

    def dashboard(self, link: str) -> None:
        logging.getLogger("throughput").info("Dashboard: %s", link)

    def warn(self, text: str) -> None:
        logging.getLogger("throughput").warning("%s", text)
