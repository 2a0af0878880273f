"""Turns Ctrl-C and SIGTERM into one `KeyboardInterrupt`, so that a command tidies up and ends."""

import signal
import sys
from types import FrameType
from typing import NoReturn

# A shell starts background jobs with SIGINT ignored, so that is set too.
_SIGNALS = (signal.SIGINT, signal.SIGTERM)


def handle_interrupts() -> None:
    for number in _SIGNALS:
        signal.signal(number, _interrupt)
    sys.unraisablehook = _keep_an_interrupt


def _interrupt(*_: object) -> NoReturn:
    """Unwind once. A second signal must not cut the clean-up short."""
    for number in _SIGNALS:
        signal.signal(number, signal.SIG_IGN)
    raise KeyboardInterrupt


def _keep_an_interrupt(dropped: "sys.UnraisableHookArgs") -> None:
    """Python drops what is raised in a finalizer or a fork's hook, and in this function too."""
    if dropped.exc_type is KeyboardInterrupt:
        sys.setprofile(_interrupt_the_next_call)
    else:
        sys.__unraisablehook__(dropped)


def _interrupt_the_next_call(_frame: FrameType, event: str, _argument: object) -> None:
    """Python removes a profile function that raises, so this does it once."""
    if event in ("call", "c_call"):
        raise KeyboardInterrupt
