"""Finds the GPUs that this process may use, and samples them during a trial, through NVML.

NVML ignores CUDA_VISIBLE_DEVICES, so that is applied here. Any NVML call may fail, and most
failures only mean "unknown". A trial is a few seconds of timed training by worker processes, after
a warm-up. A MIG instance is a slice of a card that CUDA treats as a GPU of its own.
"""

import os
from collections.abc import Iterable, Iterator
from contextlib import ExitStack, contextmanager, suppress
from pathlib import Path
from typing import Any, NamedTuple

import psutil
import pynvml
from msgspec.structs import replace

from throughput.records.machine import Gpu, GpuSet
from throughput.records.trial import GpuTelemetry, pooled_gpu

_NO_DRIVER = "no NVIDIA driver is installed"
_DRIVER_PROBLEMS = {
    pynvml.NVML_ERROR_LIBRARY_NOT_FOUND: _NO_DRIVER,
    pynvml.NVML_ERROR_DRIVER_NOT_LOADED: "the NVIDIA driver is not loaded",
    pynvml.NVML_ERROR_LIB_RM_VERSION_MISMATCH: (
        "the NVIDIA driver and its library are different versions; a reboot usually mends that"
    ),
    pynvml.NVML_ERROR_NO_PERMISSION: "this user has no permission to use the NVIDIA driver",
}
_MASK_WORDS = 64  # Room for 4,096 CPUs.
_WORD_BITS = 64
# A display takes a little of its card's memory, so cards are compared in steps of this size.
_MEMORY_STEP_BYTES = 2e9

# The bits of nvmlClocksEventReasons that slow a busy card.
_THROTTLE_BITS = {
    0x04: "power cap",
    0x08: "hardware slowdown",
    0x20: "thermal",
    0x40: "thermal",
    0x80: "power brake",
}


class _Card(NamedTuple):
    """A physical card, and what can be used of it: itself, its MIG instances, or nothing."""

    uuid: str
    name: str | None
    devices: list[Gpu]
    problem: str | None = None
    has_display: bool = False
    # CUDA gives no number to a card that this process may not open.
    is_numbered: bool = True


def find_gpus() -> GpuSet:
    """List the usable GPUs in the order in which to take them, or say why there are none."""
    try:
        with session():
            cards = [_read_card(index) for index in range(pynvml.nvmlDeviceGetCount())]
            driver = ask("nvmlSystemGetDriverVersion")
    except pynvml.NVMLError as error:
        return GpuSet(problem=_DRIVER_PROBLEMS.get(error.value, f"NVML failed: {error}"))
    if not cards:
        return GpuSet(driver=driver, problem="the NVIDIA driver sees no GPU")

    chosen, why_hidden = _visible_cards(cards, os.environ.get("CUDA_VISIBLE_DEVICES"))
    problems = [card.problem for card in chosen if card.problem]
    if why_hidden:
        problems.append(why_hidden)
    devices = {device.uuid: device for card in chosen for device in card.devices}
    return GpuSet(tuple(devices.values()), driver, _mps_is_running(), "; ".join(problems) or None)


def _read_card(index: int) -> _Card:
    """Describe the card with this NVML index. An unusable one has a problem, and no devices."""
    try:
        handle = pynvml.nvmlDeviceGetHandleByIndex(index)
        uuid = pynvml.nvmlDeviceGetUUID(handle)
    except pynvml.NVMLError as error:
        is_numbered = error.value != pynvml.NVML_ERROR_NO_PERMISSION
        return _Card("", None, [], f"GPU {index} is not usable: {error}", is_numbered=is_numbered)
    name = ask("nvmlDeviceGetName", handle)
    mode = ask("nvmlDeviceGetComputeMode", handle)
    if mode == pynvml.NVML_COMPUTEMODE_PROHIBITED:
        return _Card(uuid, name, [], f"GPU {index} is in a mode that prohibits computing")

    device_handles = _device_handles(handle)
    near_cpus = _near_cpus(handle)
    exclusive = mode == pynvml.NVML_COMPUTEMODE_EXCLUSIVE_PROCESS
    devices = []
    for device_handle in device_handles:
        device = _read_device(device_handle, near_cpus, exclusive)
        if device:
            devices.append(device)

    problem = None if devices else f"GPU {index} has no MIG instance"
    has_display = bool(ask("nvmlDeviceGetDisplayActive", handle))
    return _Card(uuid, name, devices, problem, has_display)


def _device_handles(card: object) -> list[object]:
    """Return the handles of a card's MIG instances if it is split into those, or else its own."""
    modes = ask("nvmlDeviceGetMigMode", card)  # The current one, and the one that is pending.
    if not modes or modes[0] != pynvml.NVML_DEVICE_MIG_ENABLE:
        return [card]
    slots = range(ask("nvmlDeviceGetMaxMigDeviceCount", card) or 0)
    instances = [ask("nvmlDeviceGetMigDeviceHandleByIndex", card, slot) for slot in slots]
    return [instance for instance in instances if instance is not None]


def _near_cpus(card: object) -> tuple[int, ...]:
    """Return the CPUs that are nearest to a card, which NVML gives as a mask of several words."""
    words = ask("nvmlDeviceGetCpuAffinity", card, _MASK_WORDS) or []
    cpus = []
    for index, word in enumerate(words):
        cpus += [_WORD_BITS * index + bit for bit in range(_WORD_BITS) if word >> bit & 1]
    return tuple(cpus)


def _read_device(handle: object, near_cpus: tuple[int, ...], exclusive: bool) -> Gpu | None:
    """Describe a card or a MIG instance, or return None if it has no UUID to be chosen by.

    `near_cpus` are the CPUs nearest to the card, and `exclusive` says that its compute mode admits
    only one process.
    """
    uuid = ask("nvmlDeviceGetUUID", handle)
    if uuid is None:
        return None
    memory = ask("nvmlDeviceGetMemoryInfo", handle)
    return Gpu(
        uuid=uuid,
        name=ask("nvmlDeviceGetName", handle),
        memory_bytes=memory.total if memory else None,
        free_bytes=memory.free if memory else None,
        near_cpus=near_cpus,
        exclusive=exclusive,
        other_processes=count_processes(handle),
    )


def _visible_cards(cards: list[_Card], visible: str | None) -> tuple[list[_Card], str | None]:
    """Return the cards that CUDA_VISIBLE_DEVICES leaves, in order, and why any are left out.

    `visible` is that variable's value, a list of numbers or of the starts of UUIDs. As in CUDA, the
    list ends at the first entry that names no single device.
    """
    if visible is None:  # NVML's order is that of the slots, and may begin with the display's card.
        return sorted(cards, key=_preference), None

    # CUDA numbers unlike cards fastest first, an order that NVML doesn't know.
    are_alike = len({card.name for card in cards if card.name}) <= 1
    numbers_agree = are_alike or os.environ.get("CUDA_DEVICE_ORDER") == "PCI_BUS_ID"
    numbered = [card for card in cards if card.is_numbered]
    mig_instances = [
        _Card(device.uuid, device.name, [device])
        for card in cards
        for device in card.devices
        if device.uuid != card.uuid
    ]

    chosen: list[_Card] = []
    for entry in map(str.strip, visible.split(",")):
        if not entry:
            break
        if not entry.isdecimal():
            matches = [card for card in cards + mig_instances if card.uuid.startswith(entry)]
        elif numbers_agree:
            matches = numbered[int(entry) : int(entry) + 1]
        else:
            return chosen, (
                "CUDA and NVML may number these unlike cards differently; put UUIDs in "
                "CUDA_VISIBLE_DEVICES, or set CUDA_DEVICE_ORDER=PCI_BUS_ID"
            )
        if len(matches) != 1:
            break
        chosen += matches

    shown = [device for card in chosen for device in card.devices]
    hides_some = any(device not in shown for card in cards for device in card.devices)
    if hides_some or not chosen:
        return chosen, f'CUDA_VISIBLE_DEVICES is "{visible}"'
    return chosen, None


def _preference(card: _Card) -> tuple[int, bool]:
    """Return a sort key that puts the most memory first, and then the cards with no display."""
    memory_bytes = sum(device.memory_bytes or 0 for device in card.devices)
    return -round(memory_bytes / _MEMORY_STEP_BYTES), card.has_display


def _mps_is_running() -> bool:
    """Whether NVIDIA's Multi-Process Service, which lets processes share a card, is running.

    A container can't see the host's processes, but must be given the daemon's pipe to use it.
    """
    folder = os.environ.get("CUDA_MPS_PIPE_DIRECTORY", "/tmp/nvidia-mps")
    if os.path.exists(Path(folder, "control")):  # noqa: PTH110 (it may be forbidden)
        return True
    names = (process.info["name"] or "" for process in psutil.process_iter(["name"]))
    return any(name.startswith("nvidia-cuda-mps") for name in names)


@contextmanager
def session() -> Iterator[None]:
    """Initialise NVML for the block. Raises `pynvml.NVMLError` if there is no working driver."""
    pynvml.nvmlInit()
    try:
        yield
    finally:
        with suppress(pynvml.NVMLError):
            pynvml.nvmlShutdown()


def ask(function: str, *arguments: object) -> Any:
    """Call an NVML function by name, and return None if it fails or these bindings lack it."""
    try:
        return getattr(pynvml, function)(*arguments)
    # The mismatch, which is no NVMLError, comes of bindings that are newer than the driver.
    # Under WSL, some drivers give a card a name that is not text.
    except (pynvml.NVMLError, pynvml.NVMLLibraryMismatchError, AttributeError, UnicodeDecodeError):
        return None


def count_processes(handle: object, except_pid: int | None = None) -> int | None:
    """Count the processes computing on a card, but for `except_pid`. None is unknown.

    In a container, NVML gives the host's ids, so that process can't be told from the others.
    """
    processes = ask("nvmlDeviceGetComputeRunningProcesses", handle)
    return None if processes is None else sum(process.pid != except_pid for process in processes)


class GpuMeter:
    """Samples one card's use, memory, power and clocks during a trial.

    Create it before the workers start, to see what was there without them. `handle` is NVML's, or
    None if the card can't be read. The process `caller` waits for the trial, so its own CUDA
    context is no competing work.
    """

    def __init__(self, uuid: str, handle: object, caller: int | None) -> None:
        self._uuid = uuid
        self._handle = handle
        self._samples = [
            GpuTelemetry(
                uuid,
                memory_before_bytes=self._used_bytes(),
                processes_before=None if handle is None else count_processes(handle, caller),
            )
        ]

    def clear(self) -> None:
        """Forget the warm-up's samples, except for their peak of memory."""
        before_workers = self._samples[0]
        self._samples = [replace(before_workers, memory_bytes=self.result().memory_bytes)]

    def sample(self) -> None:
        """Take one reading of the card. Whatever can't be read is None."""
        rates = self._ask("nvmlDeviceGetUtilizationRates")
        reasons = self._ask_either(
            "nvmlDeviceGetCurrentClocksEventReasons", "nvmlDeviceGetCurrentClocksThrottleReasons"
        )
        causes = tuple(name for bit, name in _THROTTLE_BITS.items() if bit & (reasons or 0))
        sample = GpuTelemetry(
            self._uuid,
            busy_share=_scaled(getattr(rates, "gpu", None), 0.01),
            memory_busy_share=_scaled(getattr(rates, "memory", None), 0.01),
            memory_bytes=self._used_bytes(),
            temperature_celsius=self._ask_either(
                "nvmlDeviceGetTemperatureV", "nvmlDeviceGetTemperature", pynvml.NVML_TEMPERATURE_GPU
            ),
            watts=_scaled(self._ask("nvmlDeviceGetPowerUsage"), 1e-3),
            clock_hertz=_scaled(self._ask("nvmlDeviceGetClockInfo", pynvml.NVML_CLOCK_SM), 1e6),
            memory_clock_hertz=_scaled(
                self._ask("nvmlDeviceGetClockInfo", pynvml.NVML_CLOCK_MEM), 1e6
            ),
            throttled_by=None if reasons is None else causes,
        )
        self._samples.append(sample)

    def result(self) -> GpuTelemetry:
        """Return the means and peaks of the samples so far."""
        return pooled_gpu(self._samples)

    def _used_bytes(self) -> int | None:
        return getattr(self._ask("nvmlDeviceGetMemoryInfo"), "used", None)

    def _ask(self, function: str, *arguments: int) -> int | None:
        """Call an NVML function on this card, and return None if that can't be done."""
        return None if self._handle is None else ask(function, self._handle, *arguments)

    def _ask_either(self, current: str, deprecated: str, *arguments: int) -> int | None:
        """Call the `current` NVML function on this card or, if that fails, the `deprecated` one.

        Older drivers have only the deprecated call, and CUDA 14 is to drop it.
        """
        value = self._ask(current, *arguments)
        return self._ask(deprecated, *arguments) if value is None else value


def _scaled(reading: int | None, factor: float) -> float | None:
    """Convert a reading from NVML's unit by a factor. An unknown one stays None."""
    return None if reading is None else reading * factor


@contextmanager
def gpu_meters(uuids: Iterable[str | None], caller: int | None = None) -> Iterator[list[GpuMeter]]:
    """Yield a meter for each distinct card among some UUIDs. NVML is not touched if all are None.

    `caller` is the id of a process that is not to count as other work on a card.
    """
    cards = [uuid for uuid in dict.fromkeys(uuids) if uuid]
    with ExitStack() as stack:
        if cards:
            with suppress(pynvml.NVMLError):  # Every reading then fails, and is None.
                stack.enter_context(session())
        yield [GpuMeter(uuid, ask("nvmlDeviceGetHandleByUUID", uuid), caller) for uuid in cards]
