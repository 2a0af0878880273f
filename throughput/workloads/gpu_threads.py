"""What xgboost needs of a thread that trains on a GPU. Nothing is done unless it is imported."""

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
    return bool(_OUT_OF_MEMORY.search(str(error)))


def require_gpu(booster: Any) -> None:
    """With no usable GPU, xgboost warns and trains on the CPU. Only its config tells."""
    device = json.loads(booster.save_config())["learner"]["generic_param"]["device"]
    if not device.startswith("cuda"):
        raise RuntimeError(
            "xgboost could not use the GPU and fell back to the CPU; check that the driver "
            "supports the CUDA version that xgboost was built for"
        )


def prepare_thread(device: str = "cpu") -> None:
    """Make xgboost's warnings Python's, and refuse a GPU that it would silently do without."""
    if xgboost := sys.modules.get("xgboost"):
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
    """Train one tiny tree to find out, since the real models can't all be looked at."""
    require_gpu(_tiny_booster())


@cache
def _has_memory_pool() -> bool:
    """There is none before xgboost 3.2, on Windows, or on some virtual cards."""
    xgboost = sys.modules["xgboost"]
    if xgboost.build_info().get("USE_RMM"):  # Such a build has a pool of its own.
        return False
    with suppress(ValueError, RuntimeError), xgboost.config_context(verbosity=0):
        xgboost.set_config(use_cuda_async_pool=True)
        require_gpu(_tiny_booster())
        return True
    return False


def _tiny_booster() -> Any:
    xgboost = sys.modules["xgboost"]
    return xgboost.train({"device": "cuda"}, xgboost.DMatrix([[0], [1]], [0, 1]), 1)
