"""The probe's table: bandwidth by working set and process count, with its cliffs marked."""

from collections.abc import Sequence

from msgspec import Struct

from throughput.analysis.controls import bytes_per_second
from throughput.analysis.warnings import setup_warnings
from throughput.records.machine import Environment, Machine
from throughput.records.run import Transfer
from throughput.records.trial import Trial

# A fall to less than this share of the bandwidth at the next smaller size is a cliff.
CLIFF_SHARE = 0.75


class Bandwidth(Struct, frozen=True):
    processes: int
    bytes_per_process: int
    total_bytes_per_second: float
    process_bytes_per_second: float
    cliff: bool


class Probe(Struct, frozen=True):
    """The JSON of `probe`."""

    cpus: int
    cores: int
    gpus: int
    bandwidth: tuple[Bandwidth, ...]
    warnings: tuple[str, ...]
    machine: Machine
    environment: Environment
    # On a cluster, where the fields above are those of the first typical host.
    hosts: "tuple[HostProbe, ...]" = ()
    lost_hosts: tuple[str, ...] = ()
    transfers: tuple[Transfer, ...] = ()


class HostProbe(Struct, frozen=True):
    """The `typical` host stands for its kind."""

    host: str
    kind: int
    typical: bool
    probe: Probe


def summarise_probe(
    machine: Machine, environment: Environment, trials: Sequence[Trial], notes: Sequence[str]
) -> Probe:
    rows: list[Bandwidth] = []
    for trial in sorted(trials, key=lambda each: (len(each.workers), each.request.stream_bytes)):
        processes, total = len(trial.workers), bytes_per_second(trial)
        smaller = rows[-1] if rows and rows[-1].processes == processes else None
        cliff = smaller is not None and total < CLIFF_SHARE * smaller.total_bytes_per_second
        rows.append(
            Bandwidth(processes, trial.request.stream_bytes, total, total / processes, cliff)
        )
    return Probe(
        cpus=len(machine.cpus),
        cores=machine.cores,
        gpus=len(machine.gpus.cards),
        bandwidth=tuple(rows),
        warnings=(*setup_warnings(machine, environment), *notes),
        machine=machine,
        environment=environment,
    )
