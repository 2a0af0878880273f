"""Runs real models until their times settle."""

from collections.abc import Callable
from typing import NamedTuple

from throughput.records.trial import Request, WarmUp


class Patience(NamedTuple):
    """Times have settled when a block of models is hardly faster than the block before."""

    block_seconds: float
    tolerance: float
    most_seconds: float


_ON_CPU = Patience(block_seconds=0.1, tolerance=0.1, most_seconds=3)
# A card raises its clocks over seconds, and its first model pays for CUDA's start.
_ON_GPU = Patience(block_seconds=0.5, tolerance=0.03, most_seconds=20)


def warm_up(run_model: Callable[[], float], request: Request, setup_seconds: float) -> WarmUp:
    """`run_model` trains one model and returns its seconds."""
    patience = _ON_GPU if request.cell.layout.gpus else _ON_CPU
    most_seconds = max(patience.most_seconds, 2 * request.seconds)
    first_seconds, models, seconds = None, 0, 0.0
    previous = None
    while True:
        count, spent = 0, 0.0
        while spent < patience.block_seconds:
            spent += run_model()
            count += 1
            first_seconds = first_seconds or spent
        assert first_seconds is not None
        models, seconds, latency = models + count, seconds + spent, spent / count

        as_usual = latency <= (request.usual_latency or 0) * (1 + patience.tolerance)
        level = previous is not None and latency >= previous * (1 - patience.tolerance)
        if as_usual or level:
            return WarmUp(setup_seconds, first_seconds, models, seconds, True)
        if seconds >= most_seconds:
            # After one or two long models there is no telling whether the next would be faster.
            settled = False if models > 2 else None
            return WarmUp(setup_seconds, first_seconds, models, seconds, settled)
        previous = latency
