"""Tells a model that loses its cache to its copies from one that waits for memory bandwidth.

`Controls` has a model's slowdown, against running alone, beside copies of itself, a CPU-only load
and a memory load (a process that only streams large arrays). Each is the median of some rounds of
trials. `probe_efficiency` is how well memory loads themselves scale, so a low one means that
bandwidth is short. `margin` is the least ratio of two slowdowns that is not noise.
"""

from throughput.analysis.results import GOOD_EFFICIENCY, ONE_ROUND_MARGIN, Controls

# A job can draw on memory harder than the memory load does. So bandwidth alone can make copies of
# it slow each other up to this many times as much as copies of that load do.
MAX_COPIES_OVER_LOAD = 1.5
# A model streams memory if the memory load costs it this share of what that load's copies lose.
_STREAMING_SHARE = 2 / 3
# To blame the cache, copies must add this many times as much to a model as the memory load adds.
_MIN_LEAD_OF_COPIES = 1.5


def points_to_cache(controls: Controls) -> bool:
    """Whether a model's copies slow it by more than CPU time and memory bandwidth explain."""
    copies = controls.beside_copies
    cpu_load = controls.beside_cpu_load
    memory_load = controls.beside_memory_load
    if copies < controls.margin * cpu_load:
        return False
    if far_beyond_bandwidth(controls):
        return True

    if controls.probe_efficiency < GOOD_EFFICIENCY:
        # A model that suffers nearly as the memory load does is itself short of bandwidth.
        loads_own_loss = 1 / controls.probe_efficiency - 1
        models_loss = memory_load / cpu_load - 1
        if models_loss >= _STREAMING_SHARE * loads_own_loss:
            return False

    # Copies of a job that streams memory are a memory load, so noise often puts them just ahead.
    is_ahead = copies >= controls.margin * memory_load
    return is_ahead and copies - 1 >= _MIN_LEAD_OF_COPIES * (memory_load - 1)


def far_beyond_bandwidth(controls: Controls) -> bool:
    """Whether bandwidth is short, but a model's copies slow it far more than that could.

    The memory load has no cache to lose, so what it loses is what bandwidth alone can cost.
    """
    slowdown = controls.beside_copies / controls.beside_cpu_load
    is_limited = controls.probe_efficiency < GOOD_EFFICIENCY
    return is_limited and slowdown >= MAX_COPIES_OVER_LOAD / controls.probe_efficiency


def points_to_bandwidth(one_round: Controls) -> bool:
    """Whether, in one round, a memory load clearly slows the model and the cache is not why."""
    is_sensitive = one_round.beside_memory_load >= ONE_ROUND_MARGIN * one_round.beside_cpu_load
    return is_sensitive and not points_to_cache(one_round)


def is_cache_or_bandwidth(controls: Controls) -> bool:
    """Whether the rounds together point to the cache, and some round to bandwidth.

    A shared VM's bandwidth comes and goes. A spell that covers only the copies' trial makes a job
    that streams memory look as if it lost its cache.
    """
    return points_to_cache(controls) and controls.rounds_for_bandwidth > 0
