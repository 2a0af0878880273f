"""Which workers train, with how many threads and which card, and which of them are paired."""

import dataclasses

import pytest
from msgspec.structs import replace
from support.machines import machine

from throughput import InputError
from throughput.records.layout import Layout
from throughput.remote.transfers import pairs_of
from throughput.remote.worker_info import WorkerInfo
from throughput.search import visit
from throughput.search.seating import departures, models_at_once, threads_for


def member(name, threads=1, cards=()):
    """The name's first letter is its host."""
    host = machine(16, gpus=4)
    seen = replace(host.gpus, cards=tuple(host.gpus.cards[at] for at in cards))
    return WorkerInfo(name, name[0], threads, 10**9, replace(host, gpus=seen), {}, name[0])


@pytest.mark.parametrize(
    ("id", "threads", "counts"),
    [(None, 1, [4, 2, 8]), (None, 4, [1, 1, 2]), ("3x2", 2, [2, 1, 3]), ("7x1", 1, [4, 2, 7])],
)
def test_a_layout_is_each_hosts(id, threads, counts):
    members = [member("a1", 4), member("a2", 2), member("b1", 8)]
    assert list(models_at_once(members, id and Layout.parse(id), threads).values()) == counts


def test_a_sweep_is_refused_on_workers_whose_libraries_differ(monkeypatch):
    members = [
        dataclasses.replace(member(name), packages={"xgboost": version})
        for name, version in (("a1", "3.2.0"), ("b1", "3.4.0"))
    ]
    monkeypatch.setattr(visit, "worker_infos", lambda guest: members)
    monkeypatch.setattr(visit, "require_package_on_scheduler", lambda guest: None)
    with pytest.raises(InputError, match=r"at b1 has xgboost 3\.4\.0, and the one at a1 has 3\.2"):
        visit.Visit(None, None, print)


def test_gpu_workers_train_on_their_own_first_card():
    members = [member(f"a{at}", 2, cards=(at, 3)) for at in range(3)] + [member("a9", 8)]
    assert [each.card for each in members] == ["GPU-0", "GPU-1", "GPU-2", None]
    assert list(models_at_once(members, Layout.parse("4x1@2gpu"), 1).values()) == [2, 2, 0, 0]
    assert not list(departures(members, Layout.parse("3x1@3gpu")))
    same_card = [member(f"a{at}", cards=(0, 1)) for at in range(2)]
    (warning,) = departures(same_card, Layout.parse("2x1@2gpu"))
    assert "fewer fit on a (1)" in warning


@pytest.mark.parametrize(("units", "threads"), [(100, 1), (4, 3), (1, 4)])
def test_spare_threads_go_to_the_models(units, threads):
    assert threads_for([member("a1", 4), member("b1", 8)], units) == threads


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
    found = pairs_of([member(name) for name in names.split()])
    assert " ".join(a.address + b.address for a, b in found) == pairs
