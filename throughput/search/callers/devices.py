"""What a caller's estimators tell the driver about their devices."""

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
    """A layout with streams is refused for models that can't use them."""
    settings = [model.get_params() for model in models]
    named = frozenset(device for own in settings for device in devices_in(own))
    if "gpu" not in named and not (layout and layout.gpus):
        return Devices(named)
    takes_streams = all(map(can_use_streams, models))
    if layout and layout.streams > 1 and not takes_streams:
        raise InputError(f"layout: {layout} can't be used, because {NO_STREAMS}")
    from throughput.search.cache.keys import may_draw  # It is slow to import.

    is_on_a_card = any(hasattr(own, "__cuda_array_interface__") for own in data)
    return Devices(
        named,
        has_own_card=is_on_a_card or any(map(names_a_card, settings)),
        can_use_streams=takes_streams,
        may_draw=may_draw(models),
    )
