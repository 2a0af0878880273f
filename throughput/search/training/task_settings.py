"""The parameters that a task sets on each of its models: threads, a device and seeds.

A task is the work that a worker is given: one fold of one or more of a search's candidates. The
layout decides its threads and device.
"""

from collections import Counter
from typing import Any, NamedTuple

from throughput.search.engine.tasks import FitTask
from throughput.search.training.sharing import split_off_final
from throughput.workloads.layout_params import device_keys, parts_of, thread_settings

# NumPy takes only seeds below this.
_SEED_LIMIT = 2**32
# The distance between the seeds of two parts of one model that are of the same class.
_SEED_STEP = 1_000_003


class TaskSettings(NamedTuple):
    """The parameters that a task sets on a model.

    `of_layout` has those for its threads and device. `seed_offsets` has what to add to a fold's
    seed, for each `random_state` that is unset.
    """

    of_layout: dict[str, Any]
    seed_offsets: dict[str, int]

    def params(self, seed: int) -> dict[str, Any]:
        """Return the arguments of `set_params`, for the fold that has this seed."""
        seeds = {key: (seed + offset) % _SEED_LIMIT for key, offset in self.seed_offsets.items()}
        return self.of_layout | seeds


def settings_for(model: Any, task: FitTask) -> TaskSettings:
    """Work out which of a model's deep parameters a task must set."""
    model_params = model.get_params()
    of_layout: dict[str, Any] = thread_settings(model, task.threads) if task.threads else {}
    if task.device == "cuda":
        of_layout |= dict.fromkeys(device_keys(model_params), "cuda")  # A worker has one card.

    # With `keeps_steps`, a Pipeline's fitted first steps may be cached for later calls, but only if
    # they draw no random numbers. They get no seed, so that a draw shows in the global generator.
    seeded_prefix = ""
    if task.sharing and task.sharing.keeps_steps:
        seeded_prefix, _ = split_off_final(model)

    seed_offsets = {}
    seeded_by_class = Counter[type]()
    for prefix, part in parts_of(model).items():
        key = f"{prefix}random_state"
        # scikit-learn's own would draw from NumPy's generator, which threads share.
        is_sklearns = type(part).__module__.startswith("sklearn.")
        # What is inside a `FrozenEstimator` is a part, but its parameters are not the model's.
        is_unset = key in model_params and model_params[key] is None
        if is_sklearns and is_unset and prefix.startswith(seeded_prefix):
            # Two of a kind, as in a vote of forests, must not be the same model.
            seed_offsets[key] = seeded_by_class[type(part)] * _SEED_STEP
            seeded_by_class[type(part)] += 1
    return TaskSettings(of_layout, seed_offsets)
