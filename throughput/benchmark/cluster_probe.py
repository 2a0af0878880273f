"""Probes every host of a cluster side by side, and then the transfers between its workers."""

from collections.abc import Sequence
from contextlib import closing

from throughput.analysis.bandwidth import Probe
from throughput.analysis.hosts import probe_of_hosts
from throughput.benchmark.fleet import Fleet
from throughput.observer import Observer
from throughput.records.run import Transfer
from throughput.remote.client import ClusterClient, WorkerLost
from throughput.remote.transfers import all_transfers, pairs_of
from throughput.remote.worker_info import worker_infos
from throughput.units import plural

_USUAL_SECONDS = 20


def probe_cluster(
    cluster: ClusterClient, sizes: Sequence[int], processes: Sequence[str], observer: Observer
) -> Probe:
    workers = worker_infos(cluster)
    with closing(Fleet(cluster, workers)) as fleet:
        for remark in (remarks := [*cluster.other_work(), *fleet.overlaps()]):
            observer.warn(remark)
        hosts = len({worker.host for worker in workers})
        observer.trial(f"memory bandwidth on {plural(hosts, 'host')}", _USUAL_SECONDS)
        fleet.open()
        probes = fleet.on_each(lambda host, agent: agent.call("probe", sizes, processes))
    pairs = pairs_of([each for each in workers if each.host in probes])
    transfers: list[Transfer] = []
    try:
        transfers += all_transfers(cluster, pairs, observer.trial)
    except WorkerLost as error:
        remarks.append(f"Not all transfers were measured: {error}.")
    remarks += ["With one worker, there are no transfers to measure."] * (not pairs)
    return probe_of_hosts(probes, fleet.problems, transfers, remarks)
