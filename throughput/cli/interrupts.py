"""Turns Ctrl-C and SIGTERM into one `KeyboardInterrupt`, so that a command tidies up and ends."""

import signal
import sys
from types import FrameType
from typing import NoReturn

# A shell starts background jobs with SIGINT ignored, so that is set too.
_SIGNALS = (signal.SIGINT, signal.SIGTERM)


def handle_interrupts() -> None:
    """Make SIGINT and SIGTERM raise `KeyboardInterrupt`, even where Python would drop it."""
    for number in _SIGNALS:
        signal.signal(number, _interrupt)
    sys.unraisablehook = _keep_an_interrupt


def _interrupt(*_: object) -> NoReturn:
    """Raise `KeyboardInterrupt`, and ignore later signals so that the clean-up can finish."""
    for number in _SIGNALS:
        signal.signal(number, signal.SIG_IGN)
    raise KeyboardInterrupt


def _keep_an_interrupt(dropped: "sys.UnraisableHookArgs") -> None:
    """Arrange for a `KeyboardInterrupt` that Python has dropped to be raised again.

    Python drops what is raised in a finalizer or a fork's hook, and passes it to this hook. It
    would drop what this hook raised too, so a profile function raises it at the next call.
    """
    if dropped.exc_type is KeyboardInterrupt:
        sys.setprofile(_interrupt_the_next_call)
    else:
        sys.__unraisablehook__(dropped)


def _interrupt_the_next_call(_frame: FrameType, event: str, _argument: object) -> None:
    """Raise `KeyboardInterrupt` at the next function call, as a profile function.

    That happens only once, since Python removes a profile function that raises.
    """
    if event in ("call", "c_call"):
        raise KeyboardInterrupt
