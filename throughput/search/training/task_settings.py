"""The parameters that a task sets on each of its models: threads, a device and seeds."""

from collections import Counter
from typing import Any, NamedTuple

from throughput.search.engine.tasks import FitTask
from throughput.search.training.sharing import split_off_final
from throughput.workloads.layout_params import device_keys, parts_of, thread_settings

_SEEDS = 2**32
_SEED_STEP = 1_000_003


class TaskSettings(NamedTuple):
    """`seed_offsets` has what to add to a fold's seed, for each `random_state` that is unset."""

    of_layout: dict[str, Any]
    seed_offsets: dict[str, int]

    def params(self, seed: int) -> dict[str, Any]:
        seeds = {key: (seed + offset) % _SEEDS for key, offset in self.seed_offsets.items()}
        return self.of_layout | seeds


def settings_for(model: Any, task: FitTask) -> TaskSettings:
    given = model.get_params()
    of_layout: dict[str, Any] = thread_settings(model, task.threads) if task.threads else {}
    if task.device == "cuda":
        of_layout |= dict.fromkeys(device_keys(given), "cuda")  # A worker has one card.
    # Steps that are to be kept get no seed, so that it shows whether they draw at all.
    seeded = split_off_final(model)[0] if task.sharing and task.sharing.keeps_steps else ""
    seed_offsets = {}
    seen = Counter[type]()
    for prefix, part in parts_of(model).items():
        # scikit-learn's own would draw from NumPy's generator, which threads share.
        is_own = type(part).__module__.startswith("sklearn.") and prefix.startswith(seeded)
        # What is inside a `FrozenEstimator` is a part, but its parameters are not the model's.
        if is_own and given.get(f"{prefix}random_state", 0) is None:
            # Two of a kind, as in a vote of forests, must not be the same model.
            seed_offsets[f"{prefix}random_state"] = seen[type(part)] * _SEED_STEP
            seen[type(part)] += 1
    return TaskSettings(of_layout, seed_offsets)
