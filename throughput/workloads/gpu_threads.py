"""What xgboost needs of a thread that trains on a GPU. Nothing is done unless it is imported.

A stream is one of several threads that each train a model on the same card at once.
"""

import json
import re
import sys
from contextlib import suppress
from functools import cache
from typing import Any

# The words of xgboost, Thrust and CUDA, which CuPy and PyTorch use too.
_OUT_OF_MEMORY = re.compile(
    "memory allocation error|cudaErrorMemoryAllocation|out.of.memory|no GPU memory is left",
    re.IGNORECASE,
)


def is_out_of_memory(error: BaseException) -> bool:
    """Whether an error's message says that a GPU has run out of memory.

    Such a fit may work with fewer streams, so it is not the model's own failure.
    """
    return bool(_OUT_OF_MEMORY.search(str(error)))


def require_gpu(booster: Any) -> None:
    """Raise unless an xgboost booster was trained on a GPU.

    With no usable GPU, xgboost warns and trains on the CPU. Only the booster's config tells.
    """
    device = json.loads(booster.save_config())["learner"]["generic_param"]["device"]
    if not device.startswith("cuda"):
        raise RuntimeError(
            "xgboost could not use the GPU and fell back to the CPU; check that the driver "
            "supports the CUDA version that xgboost was built for"
        )


def prepare_thread(device: str = "cpu") -> None:
    """Get this thread ready to train with xgboost, if that has been imported.

    Its warnings become Python's. For "cuda", a GPU that it would silently do without is refused.
    """
    xgboost = sys.modules.get("xgboost")
    if not xgboost:
        return
    # On a thread that did not import xgboost, its warnings would go straight to stderr.
    library = xgboost.core._LIB
    library.XGBRegisterLogCallback(library.callback)
    if device == "cuda":
        _require_usable_gpu()


def prepare_stream() -> None:
    """Get this thread ready to train beside others on one card.

    CUDA's plain allocator waits for the whole card whenever it frees memory. Its pool does not.
    """
    prepare_thread()
    xgboost = sys.modules.get("xgboost")
    if xgboost and _has_memory_pool():
        xgboost.set_config(use_cuda_async_pool=True)


@cache
def _require_usable_gpu() -> None:
    """Raise unless a tiny tree can be trained on the GPU. The real models can't all be checked."""
    require_gpu(_tiny_booster())


@cache
def _has_memory_pool() -> bool:
    """Whether xgboost can use CUDA's memory pool, which a tiny fit finds out.

    There is none before xgboost 3.2, on Windows, or on some virtual cards.
    """
    xgboost = sys.modules["xgboost"]
    if xgboost.build_info().get("USE_RMM"):  # Such a build has a pool of its own.
        return False
    with suppress(ValueError, RuntimeError), xgboost.config_context(verbosity=0):
        xgboost.set_config(use_cuda_async_pool=True)
        require_gpu(_tiny_booster())
        return True
    return False


def _tiny_booster() -> Any:
    """Train one tree on two rows, on the GPU if xgboost can use one."""
    xgboost = sys.modules["xgboost"]
    matrix = xgboost.DMatrix([[0], [1]], [0, 1])
    return xgboost.train({"device": "cuda"}, matrix, 1)
