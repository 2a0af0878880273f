"""What the machine did during one window. Whatever could not be read is None."""

from msgspec import Struct


class GpuTelemetry(Struct, frozen=True):
    """One card. Shares run from 0 to 1; memory and temperature are peaks, the others means."""

    uuid: str
    busy_share: float | None = None
    memory_busy_share: float | None = None
    memory_bytes: float | None = None
    temperature_celsius: float | None = None
    watts: float | None = None
    clock_hertz: float | None = None
    memory_clock_hertz: float | None = None
    throttled_by: tuple[str, ...] | None = None
    # Read just before the workers start, so that these two are someone else's.
    memory_before_bytes: float | None = None
    processes_before: int | None = None


class Telemetry(Struct, frozen=True):
    """Totals over `seconds` of wall time.

    CPU, waiting, switches and faults are the workers' and their children's. `other` and `steal`
    are on the CPUs of the layout; `outside` is other processes on all usable CPUs. Disk and
    network traffic are the whole machine's.
    """

    seconds: float
    worker_cpu_seconds: tuple[float, ...] | None = None
    wait_seconds: float | None = None
    throttled_seconds: float | None = None
    steal_seconds: float | None = None
    other_seconds: float | None = None
    outside_seconds: float | None = None
    voluntary_switches: int | None = None
    involuntary_switches: int | None = None
    minor_faults: int | None = None
    major_faults: int | None = None
    disk_read_bytes: int | None = None
    disk_write_bytes: int | None = None
    network_received_bytes: int | None = None
    network_sent_bytes: int | None = None
    clock_hertz: float | None = None
    temperature_celsius: float | None = None
    gpus: tuple[GpuTelemetry, ...] = ()

    @property
    def cpu_seconds(self) -> float | None:
        return None if self.worker_cpu_seconds is None else sum(self.worker_cpu_seconds)


class Memory(Struct, frozen=True):
    """The workers' peak memory with shared pages counted once, and what one more would add."""

    peak_bytes: int
    worker_bytes: int
