"""Probes every host of a cluster side by side, and then the transfers between its workers."""

from collections.abc import Sequence
from contextlib import closing

from throughput.analysis.bandwidth import Probe
from throughput.analysis.hosts import probe_of_hosts
from throughput.measurement.fleet import Fleet
from throughput.measurement.observer import Observer
from throughput.records.cluster import Transfer
from throughput.remote.guest import Guest, WorkerLost
from throughput.remote.members import members_of
from throughput.remote.transfers import all_transfers, pairs_of
from throughput.units import plural

_USUAL_SECONDS = 20


def probe_cluster(
    guest: Guest, sizes: Sequence[int], processes: Sequence[str], observer: Observer
) -> Probe:
    members = members_of(guest)
    with closing(Fleet(guest, members)) as fleet:
        for remark in (remarks := [*guest.other_work(), *fleet.overlaps()]):
            observer.warn(remark)
        hosts = len({member.host for member in members})
        observer.trial(f"memory bandwidth on {plural(hosts, 'host')}", _USUAL_SECONDS)
        fleet.open()
        probes = fleet.on_each(lambda host, agent: agent.call("probe", sizes, processes))
    pairs = pairs_of([each for each in members if each.host in probes])
    transfers: list[Transfer] = []
    try:
        transfers += all_transfers(guest, pairs, observer.trial)
    except WorkerLost as error:
        remarks.append(f"Not all transfers were measured: {error}.")
    remarks += ["With one worker, there are no transfers to measure."] * (not pairs)
    return probe_of_hosts(probes, fleet.problems, transfers, remarks)
