"""Gives each worker of a layout its CPUs and its GPU. A pure function of the machine."""

from collections import Counter, defaultdict
from collections.abc import Collection, Mapping, Sequence
from itertools import islice

from msgspec import Struct, field

from throughput.errors import InputError
from throughput.records.layout import Layout, Slot
from throughput.records.machine import Cpu, Gpu, Machine

# What a forked worker holds before it trains, and so the estimate until one has been measured.
BARE_WORKER_BYTES = 20_000_000


class _Group(Struct):
    """CPUs of one speed, NUMA node or L3 cache, and how many of them each worker is promised."""

    cpus: list[Cpu]
    cores: int
    shares: Counter[int] = field(default_factory=Counter)
    taken: int = 0

    def room(self, siblings_allowed: int) -> int:
        return min(len(self.cpus), max(self.cores, self.taken) + siblings_allowed) - self.taken

    def promise(self, worker: int, count: int) -> int:
        """Set CPUs aside, and return how many of them are siblings."""
        siblings = max(0, self.taken + count - max(self.cores, self.taken))
        self.shares[worker] += count
        self.taken += count
        return siblings


def place(machine: Machine, layout: Layout, turn: int = 0) -> tuple[Slot, ...]:
    """Return a slot for each worker. `turn` starts the filling at a later core."""
    cards: list[Gpu | None] = [
        card for card in machine.gpus.cards[: layout.gpus] for _ in range(layout.procs_per_gpu)
    ] or [None] * layout.workers
    if is_pinned(machine, layout):
        cpus = _share_out(machine, layout, [card.near_cpus if card else () for card in cards], turn)
    else:
        cpus = [machine.cpu_ids] * layout.workers
    return tuple(
        Slot(ids, card.uuid if card else None) for ids, card in zip(cpus, cards, strict=True)
    )


def is_pinned(machine: Machine, layout: Layout) -> bool:
    """Whether each worker gets CPUs of its own.

    When CPUs are short, all get the whole mask: xgboost silently cuts its threads to a narrow
    one, which would hide the very effect being measured. A quota is a share of a machine that
    others use too, so there the kernel is left to find the free CPUs.
    """
    fits = layout.cpus <= len(machine.cpus)
    return layout.pin and machine.can_pin and machine.quota_cpus is None and fits


def _share_out(
    machine: Machine, layout: Layout, near: list[tuple[int, ...]], turn: int
) -> list[tuple[int, ...]]:
    """Fill the fast cores before the slow, and spread over NUMA nodes and then over L3 caches."""
    node_of = {cpu.id: cpu.node for cpu in machine.cpus}
    cache_of = {cpu: number for number, group in enumerate(machine.l3_groups) for cpu in group}
    kinds = _groups(machine.cpus, dict.fromkeys(machine.slow_cpus, 1))
    siblings_allowed = max(0, layout.cpus - machine.cores)
    for worker in range(layout.workers):
        needed = layout.cpus_per_worker
        for kind in kinds:
            if count := min(needed, kind.room(siblings_allowed)):
                siblings_allowed -= kind.promise(worker, count)
                needed -= count

    slots: list[list[int]] = [[] for _ in near]
    for kind in kinds:
        nodes, node_turn = _spread(kind, node_of, near, turn)
        for node in nodes:
            caches, cache_turn = _spread(node, cache_of, near, node_turn)
            for cache in caches:
                in_use = iter(_cpus_in_use(cache, cache_turn))
                for worker, count in cache.shares.items():
                    slots[worker] += islice(in_use, count)
    return [tuple(sorted(slot)) for slot in slots]


def _groups(cpus: Sequence[Cpu], group_of: Mapping[int, int]) -> list[_Group]:
    members = defaultdict(list)
    for cpu in cpus:
        members[group_of.get(cpu.id, 0)].append(cpu)
    return [_Group(own, len({cpu.core for cpu in own})) for _, own in sorted(members.items())]


def _spread(
    whole: _Group, group_of: Mapping[int, int], near: list[tuple[int, ...]], turn: int
) -> tuple[list[_Group], int]:
    """Split a group, and share its promises among the parts. Return those, and the turn in each.

    Successive turns begin in every part before they come back to one for its next core.
    """
    parts = _groups(whole.cpus, group_of)
    inner_turn, first = divmod(turn, len(parts))
    parts = parts[first:] + parts[:first]
    # No more siblings than the cores leave necessary, so every core is used before any sibling.
    siblings_allowed = max(0, whole.taken - whole.cores)
    for worker, needed in whole.shares.items():
        while needed:
            part = _choose(parts, needed, siblings_allowed, set(near[worker]))
            count = min(needed, part.room(siblings_allowed))
            siblings_allowed -= part.promise(worker, count)
            needed -= count
    return parts, inner_turn


def _choose(parts: list[_Group], needed: int, siblings: int, near: Collection[int]) -> _Group:
    """Prefer a part that holds the whole worker, then one near its GPU, then the emptiest."""
    return min(
        (part for part in parts if part.room(siblings)),
        key=lambda part: (
            max(0, needed - part.room(siblings)),
            not any(cpu.id in near for cpu in part.cpus) if near else False,
            part.taken / part.cores,
        ),
    )


def _cpus_in_use(group: _Group, turn: int) -> list[int]:
    by_core = defaultdict(list)
    for cpu in group.cpus:
        by_core[cpu.core].append(cpu)
    cores, first = list(by_core.values()), turn % group.cores
    ranks, rotated = range(max(map(len, cores))), cores[first:] + cores[:first]
    order = [core[rank] for rank in ranks for core in rotated if rank < len(core)]
    # Siblings are dealt out together, so that a core is shared within a model, not between two.
    return [cpu.id for cpu in sorted(order[: group.taken], key=lambda cpu: (cpu.core, cpu.id))]


def as_one(slots: Sequence[Slot]) -> Slot:
    """Return the slot of a program that starts these workers itself."""
    cards = dict.fromkeys(slot.gpu for slot in slots if slot.gpu)
    return Slot(
        tuple(sorted({cpu for slot in slots for cpu in slot.cpus})), ",".join(cards) or None
    )


def on_other_cores(machine: Machine, taken: Sequence[Slot], threads: int) -> list[Slot]:
    """Return a slot for each usable core that `threads` threads in the `taken` slots leave free."""
    slots, core_of = (
        place(machine, Layout(machine.whole_cores)),
        {c.id: c.core for c in machine.cpus},
    )
    busy = {core_of[cpu] for slot in taken for cpu in slot.cpus}
    # Where nothing is pinned, every slot has every CPU, and only their number matters.
    free = [slot for slot in slots if core_of[slot.cpus[0]] not in busy] or list(slots)
    return free[: max(0, machine.whole_cores - threads)]


def require_room(machine: Machine, layout: Layout) -> None:
    if layout.gpus > len(machine.gpus.cards):
        why = f" ({machine.gpus.problem})" if machine.gpus.problem else ""
        raise InputError(f"{layout} needs more GPUs than the {len(machine.gpus.cards)} here{why}")
    if layout.workers * BARE_WORKER_BYTES > machine.available_bytes:
        raise InputError(f"{layout} has more workers than this machine's memory can hold")
