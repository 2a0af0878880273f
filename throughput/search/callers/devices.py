"""What a caller's estimators tell the driver about their devices.

The driver chooses the layout: how many workers train, and on which CPUs or GPU cards.
"""

from collections.abc import Sequence
from typing import Any

from throughput.errors import InputError
from throughput.records.layout import Layout
from throughput.search.engine.choice import Devices
from throughput.workloads.layout_params import (
    NO_STREAMS,
    can_use_streams,
    devices_in,
    names_a_card,
)


def devices_of(models: Sequence[Any], layout: Layout | None, data: Sequence[Any] = ()) -> Devices:
    """Describe the devices that some estimators name, and how the estimators can use a GPU.

    `data` has the arguments of their fits, which may be on a GPU already. Raise if the `layout` has
    streams (several models at once in one GPU process) and a model can't use those.
    """
    # `named` holds "cpu", "gpu" or both.
    all_params = [model.get_params() for model in models]
    named = frozenset(device for params in all_params for device in devices_in(params))
    layout_has_gpus = layout and layout.gpus
    if "gpu" not in named and not layout_has_gpus:
        return Devices(named)

    all_can_use_streams = all(can_use_streams(model) for model in models)
    if layout and layout.streams > 1 and not all_can_use_streams:
        raise InputError(f"layout: {layout} can't be used, because {NO_STREAMS}")

    from throughput.search.cache.keys import may_draw  # It is slow to import.

    is_data_on_a_card = any(hasattr(array, "__cuda_array_interface__") for array in data)
    return Devices(
        named,
        has_own_card=is_data_on_a_card or any(names_a_card(params) for params in all_params),
        can_use_streams=all_can_use_streams,
        # Whether the models may draw from NumPy's global generator, which streams would share.
        may_draw=may_draw(models),
    )
