"""When a warm-up ends, on scripted model times."""

from itertools import chain, repeat

import pytest

from throughput.local.trial_worker import warm_up
from throughput.records.layout import Cell, Layout
from throughput.records.trial import Request


@pytest.mark.parametrize(
    ("id", "times", "usual", "models", "settled"),
    [
        ("1x1", [0.3], None, 2, True),
        ("1x1", [1.0, 0.5, 0.3], None, 4, True),
        ("1x1", [0.31], 0.3, 1, True),
        ("1x1", [0.6, 0.3], 0.3, 2, True),
        ("1x1", [0.03], None, 8, True),
        ("1x1", [60], None, 1, None),
        ("1x1", [1.4, 1.1, 0.8, 0.5], None, 3, False),
        # A card that is still raising its clocks gains too little at a step for the CPU's rule.
        ("1x1@1gpu", [8, 1.0, 0.95, 0.9, 0.85, 0.8], None, 7, True),
    ],
)
def test_warm_up_runs_until_times_stop_falling(id, times, usual, models, settled):
    request = Request("layout", Cell(Layout.parse(id)), 0, (), 1.5, 2, 600, usual)
    result = warm_up(chain(times, repeat(times[-1])).__next__, request, setup_seconds=0)
    assert (result.models, result.settled, result.first_seconds) == (models, settled, times[0])
