"""The figures of a run. These structs are its JSON, so a field is never renamed or removed.

A layout divides a machine among models, as `8x2` is 8 workers with 2 threads each. A variant is one
choice of data size and parameters. A boost is a layout's speed ÷ the baseline layout's. Efficiency
is the boost as a share of perfect scaling. A stream is one of the models that a GPU's worker trains
at once. A memory load is a process that only uses up memory bandwidth, and the probe times such
loads by themselves.
"""

from typing import Any, Literal

from msgspec import Struct, field

from throughput.records.experiment import Limits, Measure, WorkloadSpec
from throughput.records.layout import Layout, OfLayout, Variant
from throughput.records.machine import Environment, Machine
from throughput.records.run import DataSummary, TimedGroups, Transfer
from throughput.records.trial import COPIES, CPU_LOAD, MEMORY_LOAD, GpuTelemetry
from throughput.stats import Interval

# From this share of perfect scaling, nothing is said to limit a layout.
GOOD_EFFICIENCY = 0.85
# One kind of neighbour must cost a model this much more than another for the difference to count.
NEIGHBOUR_MARGIN = 1.08
# The same where there is only one round of controls, which is noisier.
ONE_ROUND_MARGIN = 1.16

Status = Literal["ok", "skipped", "failed", "timeout", "planned"]
# What limits a layout's scaling. `verdict.py` has the rule for each, and `answers.py` lists those
# that rule out memory bandwidth.
Limit = Literal[
    "gpu-time-slicing",
    "gpu-saturated",
    "cpu-quota",
    "oversubscription",
    "none",
    "interference",
    "threading-overhead",
    "waiting",
    "slow-cores",
    "hyperthreading",
    "shared-cache",
    "memory-bandwidth",
    "unexplained",
]


class Latency(Struct, frozen=True):
    """The seconds that one model takes from start to end. An imported table gives only a mean."""

    mean: float
    stdev: float | None = None
    min: float | None = None
    median: float | None = None
    max: float | None = None


class Rates(Struct, frozen=True):
    """Telemetry over all of a layout's windows. A figure in CPUs or threads is seconds a second."""

    cpu_seconds_per_model: float | None = None
    waiting_threads: float | None = None
    throttled_cpus: float | None = None
    steal_cpus: float | None = None
    outside_cpus: float | None = None
    voluntary_switches_per_second: float | None = None
    involuntary_switches_per_second: float | None = None
    minor_faults_per_second: float | None = None
    major_faults_per_second: float | None = None
    disk_read_bytes_per_second: float | None = None
    disk_write_bytes_per_second: float | None = None
    network_received_bytes_per_second: float | None = None
    network_sent_bytes_per_second: float | None = None
    clock_hertz: float | None = None
    temperature_celsius: float | None = None
    gpu_joules_per_model: float | None = None
    gpus: tuple[GpuTelemetry, ...] = ()


class Account(Struct, frozen=True):
    """Where the time of a layout's CPUs went, as shares that add up to 1.

    `useful` is the CPU time that its models would have needed at the baseline, and `slowdown` is
    what they used beyond that. `throttled` was withheld by a quota, and `taken` by other processes
    and the hypervisor, if that could be read. `idle` is the rest.
    """

    allotted_cpus: float
    useful: float
    slowdown: float
    throttled: float
    taken: float | None
    idle: float


class Controls(Struct, frozen=True):
    """The results of a layout's controls: trials of one model beside each kind of neighbour.

    Each `beside_` field is the model's CPU seconds there ÷ its CPU seconds alone. The
    `_bytes_per_second` fields and `processes` are of the probe, in which one process streams
    memory, and then `processes` do so together.

    Each figure is the median of `rounds_used`: the rounds whose probe met a limit or, if none did,
    all. `alone_boost` is the lone worker's boost over the baseline. `rounds_for_bandwidth` counts
    the rounds, of all, that by themselves point to bandwidth.
    """

    rounds: int
    rounds_used: int
    beside_copies: float = field(name=COPIES)
    beside_cpu_load: float = field(name=CPU_LOAD)
    beside_memory_load: float = field(name=MEMORY_LOAD)
    alone_boost: float | None
    processes: int
    one_process_bytes_per_second: float
    total_bytes_per_second: float
    rounds_for_bandwidth: int = 0

    @property
    def margin(self) -> float:
        """How many times as much one neighbour must cost as another, for that to count.

        One round of trials is noisier than several, and so needs more.
        """
        return NEIGHBOUR_MARGIN if self.rounds_used > 1 else ONE_ROUND_MARGIN

    @property
    def probe_efficiency(self) -> float:
        """The bandwidth of the probe's processes together, as a share of perfect scaling."""
        return self.total_bytes_per_second / self.one_process_bytes_per_second / self.processes


class Row(Struct, frozen=True):
    """The figures of one layout of one variant: a row of a run's table.

    With `bound`, a trial was cut short, so the layout is at least as slow as the figures say.
    `oversubscription` is its busy threads ÷ the usable CPUs. `limit` names what limits its scaling,
    and `evidence` says why.
    """

    id: str
    workers: int
    threads: int
    gpus: int
    procs_per_gpu: int
    variant: Variant
    status: Status
    reason: str | None = None
    effective_threads: int | None = None
    busy_cpus: float | None = None
    oversubscription: float | None = None
    repeats: int = 0
    models: int | None = 0
    bound: bool = False
    seconds_per_model: float | None = None
    seconds_per_model_interval: Interval | None = None
    seconds_per_model_range: Interval | None = None
    boost: float | None = None
    boost_interval: Interval | None = None
    gpu_boost: float | None = None
    gpu_boost_interval: Interval | None = None
    efficiency: float | None = None
    latency: Latency | None = None
    phases: dict[str, float] = {}
    score: float | None = None
    startup_seconds: float | None = None
    peak_memory: int | None = None
    telemetry: Rates = Rates()
    account: Account | None = None
    controls: Controls | None = None
    limit: Limit | None = None
    evidence: str | None = None
    # Of a failure: the part of `reason` that can hold no secret of the user's.
    cause: str | None = None
    # Of a row with a `bound`: what the part of its models that did finish points to.
    estimated_seconds_per_model: float | None = None
    estimated_boost: float | None = None
    estimated_range: Interval | None = None
    # Each worker's mean seconds a model, and its CPUs in the last trial.
    worker_seconds: tuple[float, ...] = ()
    worker_cpus: tuple[str, ...] = ()
    # Whether the same worker was clearly the slowest in most trials.
    has_slow_worker: bool = False
    streams: int = 1
    # With one model on each card: the share of its time in which the card waits for the host.
    host_share: float | None = None

    @classmethod
    def of(cls, layout: Layout, variant: Variant, status: Status = "ok", **figures: Any) -> "Row":
        """Make a row for a layout. `figures` are any of the optional fields."""
        shape = layout.workers, layout.threads, layout.gpus, layout.procs_per_gpu
        return cls(layout.id, *shape, variant, status, streams=layout.streams, **figures)

    @property
    def models_at_once(self) -> int:
        return self.workers * self.streams

    @property
    def layout(self) -> Layout:
        return Layout.parse(self.id)

    @property
    def title(self) -> str:
        return self.variant.title(self.id)

    @property
    def demand(self) -> int:
        """The threads that want a CPU.

        `effective_threads` is how many a model really had, which may not be what it asked for.
        """
        return self.models_at_once * (self.effective_threads or self.threads)

    @property
    def timed(self) -> bool:
        """Whether the layout has a measured rate, and not only a bound."""
        return self.status == "ok" and not self.bound

    @property
    def is_oversubscribed(self) -> bool:
        return (self.oversubscription or 0) > 1

    @property
    def speed(self) -> float:
        """A figure that ranks a variant's rows, higher being faster, or 0 if there is none.

        It is the boost, or else the models a second. A boost compares trials that were close in
        time, so changes in the machine's own speed cancel out. An estimate is used before a bound.
        """
        boost = self.estimated_boost or self.boost
        if boost:
            return boost
        seconds = self.estimated_seconds_per_model or self.seconds_per_model
        return 1 / seconds if seconds else 0

    def is_within(self, limits: Limits) -> bool:
        """Whether the peak memory and the mean latency are within the user's limits."""
        return limits.allow(self.peak_memory, self.latency.mean if self.latency else None)

    @property
    def tie_break(self) -> tuple[int, ...]:
        """A sort key for layouts that tie: the one that asks least of the machine comes first.

        Last of all, a shorter id means fewer settings.
        """
        return (
            self.is_oversubscribed,
            self.gpus,
            self.threads,
            self.workers,
            self.streams,
            len(self.id),
        )


class Best(OfLayout, frozen=True):
    """A variant's best layout, and the ids of the layouts that tie with it."""

    ties: tuple[str, ...]


class Scaling(Struct, frozen=True):
    """The Universal Scalability Law along one axis: rate = γN ÷ (1 + α(N − 1) + βN(N − 1)).

    α is `contention`, β is `coherency` and γ is `unit_rate`. `worst_error` is the fit's largest
    relative error at any of the measured `points`.
    """

    axis: str
    variant: Variant
    points: int
    contention: float
    coherency: float
    unit_rate: float
    worst_error: float


class Host(Struct, frozen=True):
    """One host of a cluster. `slowness` is its time at its best layout ÷ the median of its kind."""

    host: str
    status: Literal["ok", "failed", "planned"]
    reason: str | None = None
    kind: int | None = None
    run: str | None = None
    best: tuple[str, ...] = ()
    seconds_per_model: float | None = None
    slowness: float | None = None


class ProbedBandwidth(Struct, frozen=True):
    """The memory bandwidth that this many processes get together, when all stream memory."""

    processes: int
    total_bytes_per_second: float


class BesideLoad(Struct, frozen=True):
    """How a variant's model fares beside a memory load on each of `loads` other cores.

    `slowdown` is its time there ÷ its time alone. `room` is the bandwidth that one such load gets
    beside `room_models` models, as a share of what it gets on the idle machine.
    """

    variant: Variant
    loads: int
    slowdown: float
    room: float | None = None
    room_models: int = 0


# Whether oversubscription, or memory bandwidth, limits a job. The worst outcome is first.
Verdict = Literal["limits", "unclear", "not-measured", "does-not-limit"]


class Answer(Struct, frozen=True):
    """The answer to one of a run's questions, in plain words.

    `command` puts the answer to use or, if there is no answer yet, would measure one.
    """

    text: str
    command: str | None = None
    verdict: Verdict | None = None


class Answers(Struct, frozen=True):
    """What a run says in plain words, of one `variant` or, if that is None, of all."""

    layout: Answer
    oversubscription: Answer
    memory_bandwidth: Answer
    data_size: Answer | None = None
    variant: Variant | None = None


class Summary(Struct, frozen=True):
    """All the figures, verdicts and warnings of a measured run or an imported table.

    An imported table has a `source`, and none of the measurement's details from `workload` on.
    """

    format: int
    run: str | None
    name: str
    label: str | None
    created: str
    complete: bool
    baseline: str
    cores: int | None
    cpus: int | None
    best: tuple[Best, ...]
    layouts: tuple[Row, ...]
    findings: tuple[str, ...]
    warnings: tuple[str, ...]
    scaling: tuple[Scaling, ...] = ()
    source: str | None = None
    workload: WorkloadSpec | None = None
    workload_fingerprint: str | None = None
    data: DataSummary | None = None
    measure: Measure | None = None
    budget_seconds: float | None = None
    startup_seconds: float | None = None
    machine: Machine | None = None
    environment: Environment | None = None
    # On a cluster: whose figures these are, all the hosts, and a run for each kind of host.
    host: str | None = None
    transfer: Transfer | None = None
    hosts: tuple[Host, ...] = ()
    runs: tuple[str, ...] = ()
    # Why measuring stopped, on each host where it did.
    stopped_hosts: dict[str, str] = {}
    experiment_file: str | None = None
    limits: Limits = Limits()
    bandwidth: tuple[ProbedBandwidth, ...] = ()
    beside_memory_load: tuple[BesideLoad, ...] = ()
    answers: Answers | None = None
    variant_answers: tuple[Answers, ...] = ()
    groups: TimedGroups | None = None

    def by_variant(self) -> list[list[Row]]:
        """Return the rows, in a list for each variant."""
        groups: dict[str, list[Row]] = {}
        for row in self.layouts:
            groups.setdefault(repr(row.variant), []).append(row)
        return list(groups.values())

    def best_of(self, variant: Variant) -> Row | None:
        """Return the row of a variant's best layout, or None if it has no best."""
        best_id = next((best.id for best in self.best if best.variant == variant), None)
        for row in self.layouts:
            if row.id == best_id and row.variant == variant:
                return row
        return None
