"""A stand-in for the NVIDIA driver, put behind the functions of the real `pynvml` module."""

import ctypes
import uuid
from dataclasses import dataclass, field
from types import SimpleNamespace

import pynvml

ERRORS = sorted(code for name, code in vars(pynvml).items() if name.startswith("NVML_ERROR_"))


@dataclass
class Card:
    """A card or a MIG instance, which is also its own handle. Change a field to change a reading.

    `instances` is None unless MIG is on, and holds None for each place without an instance.
    """

    uuid: str
    name: str = "Test GPU"
    total_bytes: int = 16 * 10**9
    used_bytes: int = 10**9
    near_cpus: tuple = ()
    mode: int = pynvml.NVML_COMPUTEMODE_DEFAULT
    processes: int = 0
    instances: list | None = None
    busy_percent: int = 80
    memory_busy_percent: int = 30
    celsius: int = 60
    milliwatts: int = 150_000
    megahertz: int = 1500
    memory_megahertz: int = 5000
    throttle_bits: int = 0
    lost: bool = False
    is_forbidden: bool = False
    has_display: bool = False


@dataclass
class Driver:
    """`errors` maps a function's name to the code that it fails with. `calls` names those made."""

    cards: list
    errors: dict = field(default_factory=dict)
    calls: list = field(default_factory=list)
    sessions: int = 0

    @property
    def uuids(self):
        return [card.uuid for card in self.cards]


def install(monkeypatch, cards=1, errors=None, **fields):
    """Show NVML `cards` cards with these `Card` fields, or the given list, all of them visible."""
    if isinstance(cards, int):
        cards = [Card(card_uuid(index), **fields) for index in range(cards)]
    driver = Driver(cards, dict(errors or {}))
    monkeypatch.delenv("CUDA_VISIBLE_DEVICES", raising=False)
    monkeypatch.delenv("CUDA_DEVICE_ORDER", raising=False)
    for name, answer in (_system_calls(driver) | _DEVICE_CALLS).items():
        if hasattr(pynvml, name):
            monkeypatch.setattr(pynvml, name, _guarded(driver, name, answer))
    return driver


def card_uuid(index, prefix="GPU"):
    """Return a UUID of the real form. They don't sort in the order of their indices."""
    return f"{prefix}-{uuid.uuid5(uuid.NAMESPACE_OID, f'{prefix}{index}')}"


def _guarded(driver, name, answer):
    def call(*arguments):
        driver.calls.append(name)
        if name in driver.errors:
            raise pynvml.NVMLError(driver.errors[name])
        if not driver.sessions and name != "nvmlInit":
            raise pynvml.NVMLError(pynvml.NVML_ERROR_UNINITIALIZED)
        if name in _DEVICE_CALLS:
            _reachable(arguments[0])
        return answer(*arguments)

    is_unversioned = name == "nvmlDeviceGetComputeRunningProcesses"
    return pynvml.throwOnVersionMismatch(call) if is_unversioned else call


def _reachable(card):
    if card and card.is_forbidden:
        raise pynvml.NVMLError(pynvml.NVML_ERROR_NO_PERMISSION)
    if card is None or card.lost:
        raise pynvml.NVMLError(
            pynvml.NVML_ERROR_GPU_IS_LOST if card else pynvml.NVML_ERROR_NOT_FOUND
        )
    return card


def _system_calls(driver):
    def count_sessions(change):
        driver.sessions += change

    def by_uuid(wanted):
        devices = (device for card in driver.cards for device in (card, *(card.instances or ())))
        return _reachable(
            next((device for device in devices if device and device.uuid == wanted), None)
        )

    return {
        "nvmlInit": lambda: count_sessions(1),
        "nvmlShutdown": lambda: count_sessions(-1),
        "nvmlSystemGetDriverVersion": lambda: "580.65",
        "nvmlDeviceGetCount": lambda: len(driver.cards),
        "nvmlDeviceGetHandleByIndex": lambda index: _reachable(driver.cards[index]),
        "nvmlDeviceGetHandleByUUID": by_uuid,
    }


def _affinity(card, words):
    mask = (ctypes.c_ulonglong * words)()
    for cpu in card.near_cpus:
        mask[cpu // 64] |= 1 << cpu % 64
    return mask


_DEVICE_CALLS = {
    "nvmlDeviceGetUUID": lambda card: card.uuid,
    "nvmlDeviceGetName": lambda card: card.name,
    "nvmlDeviceGetDisplayActive": lambda card: int(card.has_display),
    "nvmlDeviceGetComputeMode": lambda card: card.mode,
    "nvmlDeviceGetCpuAffinity": _affinity,
    "nvmlDeviceGetMigMode": lambda card: [int(card.instances is not None)] * 2,
    "nvmlDeviceGetMaxMigDeviceCount": lambda card: len(card.instances or ()),
    "nvmlDeviceGetMigDeviceHandleByIndex": lambda card, at: _reachable(card.instances[at]),
    "nvmlDeviceGetComputeRunningProcesses": lambda card: [
        SimpleNamespace(pid=pid) for pid in range(1, card.processes + 1)
    ],
    "nvmlDeviceGetMemoryInfo": lambda card: pynvml.c_nvmlMemory_t(
        total=card.total_bytes, free=card.total_bytes - card.used_bytes, used=card.used_bytes
    ),
    "nvmlDeviceGetUtilizationRates": lambda card: pynvml.c_nvmlUtilization_t(
        gpu=card.busy_percent, memory=card.memory_busy_percent
    ),
    "nvmlDeviceGetTemperature": lambda card, sensor: card.celsius,
    "nvmlDeviceGetTemperatureV": lambda card, sensor: card.celsius,
    "nvmlDeviceGetPowerUsage": lambda card: card.milliwatts,
    "nvmlDeviceGetClockInfo": lambda card, clock: {
        pynvml.NVML_CLOCK_SM: card.megahertz,
        pynvml.NVML_CLOCK_MEM: card.memory_megahertz,
    }[clock],
    "nvmlDeviceGetCurrentClocksEventReasons": lambda card: card.throttle_bits,
    "nvmlDeviceGetCurrentClocksThrottleReasons": lambda card: card.throttle_bits,
}
