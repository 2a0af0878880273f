from collections import Counter

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from msgspec.structs import replace
from support.machines import linux_files, machine, write_tree

from throughput.placement import is_pinned, place
from throughput.records.layout import Layout
from throughput.records.machine import GpuSet
from throughput.system.linux.kernel_files import read_machine

seeded = settings(derandomize=True, deadline=None, max_examples=150)
turns = st.integers(0, 100)


@st.composite
def machines(draw):
    """Whole machines, and those of which a mask leaves any part."""
    sockets = draw(st.sampled_from([1, 2, 4]))
    whole = machine(sockets * draw(st.integers(1, 6)), draw(st.sampled_from([1, 2, 4])), sockets)
    hidden = draw(st.sets(st.sampled_from(whole.cpus), max_size=len(whole.cpus) - 1))
    return replace(whole, cpus=tuple(cpu for cpu in whole.cpus if cpu not in hidden))


@st.composite
def machines_and_layouts_that_fit(draw):
    host = draw(machines())
    threads = draw(st.integers(1, len(host.cpus)))
    return host, Layout(draw(st.integers(1, len(host.cpus) // threads)), threads)


def masks(host, text, turn=0):
    return [slot.cpus for slot in place(host, Layout.parse(text), turn)]


def nodes_of(host, slot):
    return {cpu.node for cpu in host.cpus if cpu.id in slot.cpus}


@seeded
@given(machines_and_layouts_that_fit(), turns)
def test_workers_get_allowed_cpus_of_their_own_and_cores_before_siblings(case, turn):
    host, layout = case
    slots = place(host, layout, turn)
    used = [cpu for slot in slots for cpu in slot.cpus]
    assert [len(slot.cpus) for slot in slots] == [layout.threads] * layout.workers
    assert len(set(used)) == len(used)
    assert set(used) <= set(host.cpu_ids)
    assert len({cpu.core for cpu in host.cpus if cpu.id in used}) == min(len(used), host.cores)


@seeded
@given(machines_and_layouts_that_fit(), turns)
def test_a_worker_stays_in_one_node_whenever_the_cores_allow(case, turn):
    host, layout = case
    cores = Counter(node for node, _ in {(cpu.node, cpu.core) for cpu in host.cpus})
    could_be_whole = min(layout.workers, sum(count // layout.threads for count in cores.values()))
    whole = sum(len(nodes_of(host, slot)) == 1 for slot in place(host, layout, turn))
    assert whole >= could_be_whole


@seeded
@given(machines(), st.integers(1, 8), st.integers(1, 8))
def test_oversubscribed_workers_all_get_the_whole_mask(host, threads, excess):
    layout = Layout(len(host.cpus) // threads + excess, threads)
    assert [slot.cpus for slot in place(host, layout)] == [host.cpu_ids] * layout.workers


@seeded
@given(machines())
def test_the_baseline_comes_to_every_core(host):
    core_of = {cpu.id: cpu.core for cpu in host.cpus}
    visited = {core_of[masks(host, "1x1", turn)[0][0]] for turn in range(24)}
    assert visited == set(core_of.values())


def test_the_baseline_alternates_between_sockets():
    host = machine(4, siblings=2, sockets=2)
    assert [masks(host, "1x1", turn)[0][0] for turn in range(5)] == [0, 2, 1, 3, 0]


@pytest.mark.parametrize(
    ("changes", "text"),
    [({}, "2x1,pin=false"), ({"can_pin": False}, "2x1"), ({"quota_cpus": 1.5}, "2x1")],
)
def test_workers_that_are_not_pinned_get_the_whole_mask(changes, text):
    host = machine(4, **changes)
    assert not is_pinned(host, Layout.parse(text))
    assert masks(host, text) == [(0, 1, 2, 3)] * 2


@pytest.mark.parametrize(
    ("adjacent", "text", "expected"),
    [
        (False, "2x2", [(0, 1), (2, 3)]),
        (True, "2x2", [(0, 2), (4, 6)]),
        (False, "4x2", [(0, 4), (2, 6), (1, 5), (3, 7)]),
        (True, "4x2", [(0, 1), (4, 5), (2, 3), (6, 7)]),
        (False, "1x4", [(0, 1, 2, 3)]),
        (True, "1x4", [(0, 2, 4, 6)]),
    ],
)
def test_two_sockets_in_either_numbering(tmp_path, adjacent, text, expected):
    root = write_tree(tmp_path, linux_files(4, siblings=2, sockets=2, adjacent=adjacent))
    assert masks(read_machine(root, range(8), GpuSet()), text) == expected


def test_two_cores_and_their_siblings_out_of_a_larger_machine(tmp_path):
    root = write_tree(tmp_path, linux_files(16, siblings=2, sockets=2))
    host = read_machine(root, {5, 7, 21, 23}, GpuSet())
    assert masks(host, "2x1") == [(5,), (7,)]
    assert masks(host, "1x2") == [(5, 7)]
    assert masks(host, "2x2") == [(5, 21), (7, 23)]
    assert masks(host, "5x1") == [(5, 7, 21, 23)] * 5


@pytest.mark.parametrize("gpus", [1, 2, 3, 4])
@pytest.mark.parametrize("per_gpu", [1, 4])
@pytest.mark.parametrize("turn", [0, 1])
def test_each_gpu_gets_its_share_of_workers_on_cpus_near_it(gpus, per_gpu, turn):
    host = machine(36, siblings=2, sockets=2, gpus=4)
    slots = place(host, Layout(gpus * per_gpu, 2, gpus), turn)
    near = {card.uuid: set(card.near_cpus) for card in host.gpus.cards}
    assert [slot.gpu for slot in slots] == [f"GPU-{n}" for n in range(gpus) for _ in range(per_gpu)]
    assert all(set(slot.cpus) <= near[slot.gpu] for slot in slots)


def test_a_gpu_whose_near_cpus_are_not_allowed_takes_others():
    whole = machine(4, sockets=2, gpus=2)
    slots = place(replace(whole, cpus=whole.cpus[2:]), Layout(2, 1, 2))
    assert [(slot.gpu, slot.cpus) for slot in slots] == [("GPU-0", (2,)), ("GPU-1", (3,))]


def test_cpu_layouts_get_no_gpu():
    assert [slot.gpu for slot in place(machine(2, gpus=2), Layout(2))] == [None, None]
