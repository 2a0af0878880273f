"""Which workers train, with how many threads and which card, and which of them are paired."""

import pytest
from msgspec.structs import replace
from support.machines import machine

from throughput import InputError
from throughput.records.layout import Layout
from throughput.remote.transfers import pairs_of
from throughput.remote.worker_info import WorkerInfo, by_host
from throughput.search.engine.backends import cluster_start
from throughput.search.engine.backends.cluster_layout import (
    models_at_once,
    one_for_each_card,
    shortfalls,
    threads_for,
)
from throughput.search.engine.choice import Devices, Needs


def worker(name, threads=1, cards=()):
    """The name's first letter is its host."""
    host = machine(16, gpus=4)
    seen = replace(host.gpus, cards=tuple(host.gpus.cards[index] for index in cards))
    return WorkerInfo(name, name[0], threads, 10**9, replace(host, gpus=seen), {}, name[0])


@pytest.mark.parametrize(
    ("id", "threads", "counts"),
    [(None, 1, [4, 2, 8]), (None, 4, [1, 1, 2]), ("3x2", 2, [2, 1, 3]), ("7x1", 1, [4, 2, 7])],
)
def test_a_layout_is_each_hosts(id, threads, counts):
    workers = [worker("a1", 4), worker("a2", 2), worker("b1", 8)]
    assert list(models_at_once(workers, id and Layout.parse(id), threads).values()) == counts


def test_a_sweep_is_refused_on_workers_whose_libraries_differ(monkeypatch):
    workers = [
        replace(worker(name), packages={"xgboost": version})
        for name, version in (("a1", "3.2.0"), ("b1", "3.4.0"))
    ]
    monkeypatch.setattr(cluster_start.worker_info, "worker_infos", lambda cluster: workers)
    monkeypatch.setattr(
        cluster_start.worker_info, "require_package_on_scheduler", lambda cluster: None
    )
    with pytest.raises(InputError, match=r"at b1 has xgboost 3\.4\.0, and the one at a1 has 3\.2"):
        cluster_start.checked_workers(None, None, print)


def test_gpu_workers_train_on_their_own_first_card():
    workers = [worker(f"a{index}", 2, cards=(index, 3)) for index in range(3)] + [worker("a9", 8)]
    assert [info.card for info in workers] == ["GPU-0", "GPU-1", "GPU-2", None]
    assert list(models_at_once(workers, Layout.parse("4x1@2gpu"), 1).values()) == [2, 2, 0, 0]
    assert not list(shortfalls(workers, Layout.parse("3x1@3gpu")))
    same_card = [worker(f"a{index}", cards=(0, 1)) for index in range(2)]
    (warning,) = shortfalls(same_card, Layout.parse("2x1@2gpu"))
    assert "fewer fit on a (1)" in warning


@pytest.mark.parametrize(("tasks", "threads"), [(100, 1), (4, 3), (1, 4)])
def test_spare_threads_go_to_the_models(tasks, threads):
    assert threads_for([worker("a1", 4), worker("b1", 8)], tasks) == threads


@pytest.mark.parametrize(
    ("names", "pairs"),
    [
        ("a1", ""),
        ("a1 a2 a3", "a1a2"),
        ("a1 a2 a3 a4 b1 b2", "a1b1 a2b2"),
        ("a1 b1 c1 d1", "a1b1 c1d1"),
    ],
)
def test_pairs_cross_hosts_where_there_are_several(names, pairs):
    found = pairs_of([worker(name) for name in names.split()])
    assert " ".join(a.address + b.address for a, b in found) == pairs


def test_each_job_on_a_node_counts_as_a_host():
    workers = [replace(worker(f"a{n}", 8), job=str(n)) for n in range(4)]
    workers.append(replace(worker("b1", 8), job="9"))
    assert list(by_host(workers)) == ["a job 0", "a job 1", "a job 2", "a job 3", "b"]
    assert list(models_at_once(workers, Layout(8), 1).values()) == [8] * 5


@pytest.mark.parametrize(("can_use_streams", "models"), [(False, 1), (True, 4)])
def test_a_gpu_estimator_gets_one_worker_on_each_card(can_use_streams, models):
    workers = [worker(f"a{n}", 4, cards=(n // 2,)) for n in range(4)] + [worker("b1", 4, (0,))]
    needs = Needs(100, is_library_code=True, devices=Devices(can_use_streams=can_use_streams))
    counts = models_at_once(workers, one_for_each_card(workers, needs), 1)
    assert list(counts.values()) == [models, 0, models, 0, models]


def test_a_worker_has_no_more_streams_than_threads():
    (warning,) = shortfalls([worker("a1", 2, cards=(0,))], Layout(gpus=1, streams=4))
    assert "4 models at once on each host, and fewer fit on a (2)" in warning
