"""Who hears how a command is going."""

import logging
from pathlib import Path


class Observer:
    """This one says nothing."""

    def dashboard(self, link: str) -> None:
        pass

    def began(self, folder: Path) -> None:
        """From now on the run can be resumed."""

    def trial(self, title: str, seconds_left: float) -> None:
        pass

    def warn(self, text: str) -> None:
        """This should not wait for the report."""


class Logging(Observer):
    """For the Python interface, which prints nothing of its own accord."""

    def dashboard(self, link: str) -> None:
        logging.getLogger("throughput").info("Dashboard: %s", link)

    def warn(self, text: str) -> None:
        logging.getLogger("throughput").warning("%s", text)
