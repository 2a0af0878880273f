"""Samples the cards of one trial through NVML."""

from collections import defaultdict
from collections.abc import Iterable, Iterator
from contextlib import ExitStack, contextmanager, suppress

import pynvml

from throughput.machine.gpus import ask, count_processes, session
from throughput.records.trial import GpuTelemetry
from throughput.stats import max_known, mean_known

# The bits of nvmlClocksEventReasons that slow a busy card.
_THROTTLE_BITS = {
    0x04: "power cap",
    0x08: "hardware slowdown",
    0x20: "thermal",
    0x40: "thermal",
    0x80: "power brake",
}


class GpuMeter:
    """One card. Create it before the workers start, to see what was there without them."""

    def __init__(self, uuid: str, handle: object) -> None:
        self._uuid, self._handle = uuid, handle
        self._samples: dict[str, list[float | None]] = defaultdict(list)
        self._reasons: int | None = None
        self._memory_before = self._used_bytes()
        self._processes_before = None if handle is None else count_processes(handle)

    def clear(self) -> None:
        """Forget the warm-up, except for its peak of memory."""
        self._samples = defaultdict(list, memory=self._samples["memory"])
        self._reasons = None

    def sample(self) -> None:
        rates = self._ask("nvmlDeviceGetUtilizationRates")
        readings = {
            "busy": getattr(rates, "gpu", None),
            "memory_busy": getattr(rates, "memory", None),
            "memory": self._used_bytes(),
            "celsius": self._ask_either(
                "nvmlDeviceGetTemperatureV", "nvmlDeviceGetTemperature", pynvml.NVML_TEMPERATURE_GPU
            ),
            "milliwatts": self._ask("nvmlDeviceGetPowerUsage"),
            "megahertz": self._ask("nvmlDeviceGetClockInfo", pynvml.NVML_CLOCK_SM),
            "memory_megahertz": self._ask("nvmlDeviceGetClockInfo", pynvml.NVML_CLOCK_MEM),
        }
        for name, value in readings.items():
            self._samples[name].append(value)
        reasons = self._ask_either(
            "nvmlDeviceGetCurrentClocksEventReasons", "nvmlDeviceGetCurrentClocksThrottleReasons"
        )
        if reasons is not None:
            self._reasons = (self._reasons or 0) | reasons

    def result(self) -> GpuTelemetry:
        def mean(name: str, scale: float) -> float | None:
            value = mean_known(self._samples[name])
            return None if value is None else value * scale

        causes = {name for bit, name in _THROTTLE_BITS.items() if bit & (self._reasons or 0)}
        return GpuTelemetry(
            uuid=self._uuid,
            busy_share=mean("busy", 0.01),
            memory_busy_share=mean("memory_busy", 0.01),
            memory_bytes=max_known(self._samples["memory"]),
            temperature_celsius=max_known(self._samples["celsius"]),
            watts=mean("milliwatts", 1e-3),
            clock_hertz=mean("megahertz", 1e6),
            memory_clock_hertz=mean("memory_megahertz", 1e6),
            throttled_by=None if self._reasons is None else tuple(sorted(causes)),
            memory_before_bytes=self._memory_before,
            processes_before=self._processes_before,
        )

    def _used_bytes(self) -> int | None:
        return getattr(self._ask("nvmlDeviceGetMemoryInfo"), "used", None)

    def _ask(self, function: str, *arguments: int) -> int | None:
        return None if self._handle is None else ask(function, self._handle, *arguments)

    def _ask_either(self, current: str, deprecated: str, *arguments: int) -> int | None:
        """Older drivers have only the deprecated call, and CUDA 14 is to drop it."""
        value = self._ask(current, *arguments)
        return self._ask(deprecated, *arguments) if value is None else value


@contextmanager
def gpu_meters(uuids: Iterable[str | None]) -> Iterator[list[GpuMeter]]:
    """Yield a meter for each card named. NVML is not touched if there is none."""
    cards = [uuid for uuid in dict.fromkeys(uuids) if uuid]
    with ExitStack() as stack:
        if cards:
            with suppress(pynvml.NVMLError):  # Every reading then fails, and is None.
                stack.enter_context(session())
        yield [GpuMeter(uuid, ask("nvmlDeviceGetHandleByUUID", uuid)) for uuid in cards]
