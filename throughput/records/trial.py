"""One timed window: what is asked for, what comes back, and who can run it.

A reading of the machine that could not be taken is None.

A trial times one cell (a layout of workers and threads, for one variant of the work). Its window is
the timed part, after the warm-up. A slot is one worker's CPUs and GPU. A memory load is a process
that streams large arrays to use up memory bandwidth, and is timed as if it trained models. A trial
is cut short if it is sure to be slower than its `Cutoff`.
"""

from collections.abc import Sequence
from typing import Final, Literal, Protocol

from msgspec import Struct, field

from throughput.records.layout import Cell, Slot
from throughput.stats import max_known, mean_known

# The kinds of trial:
# - `layout` measures a row of the table.
# - `race` only helps `tune` choose which rows to measure.
# - `probe` runs a memory load in every slot.
# - `loaded` runs one model beside a memory load on every other core.
# - `spare` runs models beside one memory load, in the last slot.
# - The others are `CONTROLS`: one model runs in the first slot, and its neighbours in the rest.
Kind = Literal[
    "layout", "race", "probe", "loaded", "spare", "alone", "twins", "spinners", "streamers"
]
# The stored names of the controls with copies of the model, a CPU-only load and a memory load.
COPIES: Final = "twins"
CPU_LOAD: Final = "spinners"
MEMORY_LOAD: Final = "streamers"
CONTROLS: dict[Kind, str] = {
    "alone": "alone",
    COPIES: "beside copies of itself",
    CPU_LOAD: "beside a CPU-only load",
    MEMORY_LOAD: "beside a memory load",
}
# No trial is cut short sooner than this.
MIN_SECONDS_BEFORE_CUT = 3
# A memory load moves about this much in the time that counts as one model.
_LOAD_BYTES_PER_MODEL = 2**27


class GpuTelemetry(Struct, frozen=True):
    """The readings of one card during a window.

    Shares run from 0 to 1. Memory and temperature are peaks, and the others are means.
    """

    uuid: str
    busy_share: float | None = None
    memory_busy_share: float | None = None
    memory_bytes: float | None = None
    temperature_celsius: float | None = None
    watts: float | None = None
    clock_hertz: float | None = None
    memory_clock_hertz: float | None = None
    throttled_by: tuple[str, ...] | None = None
    # Read just before the workers start, so these two are someone else's.
    memory_before_bytes: float | None = None
    processes_before: int | None = None


class Telemetry(Struct, frozen=True):
    """The machine's counters, as totals over `seconds` of wall time.

    CPU, waiting, switches and faults are the workers' and their children's. `other` and `steal` are
    on the CPUs of the layout; `outside` is other processes on all usable CPUs. Disk and network
    traffic are the whole machine's.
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
        """The CPU time of all workers together."""
        return None if self.worker_cpu_seconds is None else sum(self.worker_cpu_seconds)


class Memory(Struct, frozen=True):
    """The workers' peak memory with shared pages counted once, and what one more would add."""

    peak_bytes: int
    worker_bytes: int


class Cutoff(Struct, frozen=True):
    """The limits at which a slow trial is cut short, in its window and in its warm-up."""

    seconds_per_model: float
    warm_up_seconds_per_model: float


class Request(Struct, frozen=True, omit_defaults=True):
    """One trial that is to be run, with a slot for each worker.

    `usual_latency` is from earlier trials, and shortens the warm-up. The window's models count up
    from `first_index`. `stream_bytes` is the size of each memory load's arrays.
    """

    kind: Kind
    cell: Cell
    repeat: int
    slots: tuple[Slot, ...]
    seconds: float
    models_per_worker: int
    timeout_seconds: float
    usual_latency: float | None = None
    cutoff: Cutoff | None = None
    stream_bytes: int = 0
    first_index: int = 0
    # Set for a command that starts its own pool. It has one slot, and runs once.
    models_per_run: int = 0
    # Whether one block of models is known to be warm-up enough.
    warms_up_once: bool = False

    @property
    def stream_passes(self) -> int:
        """The passes over a memory load's arrays that count as one model.

        Small arrays get many, so that a model lasts long enough to be timed.
        """
        return max(1, _LOAD_BYTES_PER_MODEL // self.stream_bytes)

    @property
    def streams(self) -> int:
        """The models that train at once in each slot. Each has a `WorkerRecord` of its own.

        Only a GPU layout has more than one, each on a thread of the slot's worker.
        """
        return self.cell.layout.streams if self.kind in ("layout", "race") else 1

    def runs_model(self, worker: int) -> bool:
        """Whether the worker with this number runs the workload, and not a CPU or memory load."""
        if self.kind == "spare":
            return worker < len(self.slots) - 1
        if self.kind in ("layout", "race", COPIES):
            return True
        return worker == 0 and self.kind != "probe"


class Model(Struct, frozen=True, array_like=True):
    """One finished model. `start` counts from the start of the window.

    `phases` has the seconds of each part that the workload timed, by its name.
    """

    index: int
    start: float
    seconds: float
    score: float | None
    phases: dict[str, float]


class WarmUp(Struct, frozen=True):
    """What a worker did before its timed window.

    `settled` says whether its models had stopped getting faster. It is None if too few ran to tell.
    """

    setup_seconds: float
    first_seconds: float
    models: int
    seconds: float
    settled: bool | None


class WorkerRecord(Struct, frozen=True):
    """One worker's window. `seconds` runs to its last finish; `models` lists only the first ones.

    `cpus` and `gpu` are as read back in the worker.
    """

    cpus: tuple[int, ...] | None
    gpu: str | None
    warm_up: WarmUp
    finished: int
    seconds: float
    models: tuple[Model, ...]

    @property
    def rate(self) -> float:
        """The models that this worker finished in a second."""
        return self.finished / self.seconds


class Trial(Struct, frozen=True, omit_defaults=True):
    """The raw result of a request.

    `timestamp` is the Unix time of the middle of the window. `invocation` counts the commands that
    have written to the run, and `wall_seconds` is the whole cost, start-up and warm-up included.
    `threads` is how many threads one model really had. `pauses` counts the attempts at it during
    which the machine was stopped or suspended, and `kills` those in which a worker was killed.
    """

    request: Request
    status: Literal["ok", "cut", "failed", "timeout", "skipped"]
    reason: str | None = None
    invocation: int = field(default=0, name="sitting")
    timestamp: float = field(default=0.0, name="at")
    wall_seconds: float = 0.0
    launch_seconds: float | None = None
    threads: int | None = None
    workers: tuple[WorkerRecord, ...] = ()
    telemetry: Telemetry | None = None
    memory: Memory | None = None
    pauses: int = 0
    # Of a failure: the part of `reason` that can hold no secret of the user's.
    cause: str | None = None
    kills: int = 0
    # Of a trial that was cut short: what the part that it did finish points to.
    estimated_seconds_per_model: float | None = None

    @property
    def cell(self) -> Cell:
        return self.request.cell

    @property
    def fatal(self) -> bool:
        """Whether this trial failed, timed out or was skipped, so that its cell gets no more."""
        return self.status not in ("ok", "cut")

    @property
    def seconds_per_model(self) -> float:
        """1 ÷ the models that all workers together finish in a second.

        For a trial that was cut short, it is the cutoff, and so only a lower bound.
        """
        if self.status == "cut" and self.request.cutoff:
            return self.request.cutoff.seconds_per_model
        return 1 / sum(worker.rate for worker in self.workers)


class Executor(Protocol):
    """Anything that can run a trial: real processes, or a simulated machine in the tests."""

    def run(self, request: Request) -> Trial: ...


def pooled_gpu(readings: Sequence[GpuTelemetry]) -> GpuTelemetry:
    """Combine the samples of one card in a window, or its figures from several windows."""
    causes = [reading.throttled_by for reading in readings if reading.throttled_by is not None]
    other_processes = max_known(reading.processes_before for reading in readings)
    return GpuTelemetry(
        uuid=readings[0].uuid,
        busy_share=mean_known(reading.busy_share for reading in readings),
        memory_busy_share=mean_known(reading.memory_busy_share for reading in readings),
        memory_bytes=max_known(reading.memory_bytes for reading in readings),
        temperature_celsius=max_known(reading.temperature_celsius for reading in readings),
        watts=mean_known(reading.watts for reading in readings),
        clock_hertz=mean_known(reading.clock_hertz for reading in readings),
        memory_clock_hertz=mean_known(reading.memory_clock_hertz for reading in readings),
        throttled_by=tuple(sorted(set().union(*causes))) if causes else None,
        memory_before_bytes=max_known(reading.memory_before_bytes for reading in readings),
        processes_before=None if other_processes is None else int(other_processes),
    )


def per_second(windows: Sequence[Telemetry], field: str) -> float | None:
    """Return the rate of one of `Telemetry`'s totals over the windows that have it, or None."""
    totals = []
    durations = []
    for window in windows:
        total = getattr(window, field)
        if total is not None:
            totals.append(total)
            durations.append(window.seconds)
    return sum(totals) / sum(durations) if totals else None
