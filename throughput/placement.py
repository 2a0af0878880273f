"""Gives each worker of a layout its CPUs and its GPU. A pure function of the machine."""

from collections import Counter, defaultdict
from collections.abc import Collection, Sequence
from itertools import islice

from msgspec import Struct, field

from throughput.errors import InputError
from throughput.records.layout import Layout, Slot
from throughput.records.machine import Cpu, Gpu, Machine

# What a forked worker holds before it trains, and so the estimate until one has been measured.
BARE_WORKER_BYTES = 20_000_000


class _Node(Struct):
    """A NUMA node: its CPUs in the order to fill them, and who has been promised how many."""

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
    fits = layout.workers * layout.threads <= len(machine.cpus)
    return layout.pin and machine.can_pin and machine.quota_cpus is None and fits


def _share_out(
    machine: Machine, layout: Layout, near: list[tuple[int, ...]], turn: int
) -> list[tuple[int, ...]]:
    nodes = _nodes(machine, turn)
    # No more siblings than the cores leave necessary, so every core is used before any sibling.
    siblings_allowed = max(0, layout.workers * layout.threads - machine.cores)
    for worker, near_cpus in enumerate(near):
        needed = layout.threads
        while needed:
            node = _choose(nodes, needed, siblings_allowed, set(near_cpus))
            count = min(needed, node.room(siblings_allowed))
            siblings_allowed -= node.promise(worker, count)
            needed -= count

    slots: list[list[int]] = [[] for _ in near]
    for node in nodes:
        # Siblings are dealt out together, so that a core is shared within a model, not between two.
        in_use = iter(sorted(node.cpus[: node.taken], key=lambda cpu: (cpu.core, cpu.id)))
        for worker, count in node.shares.items():
            slots[worker] += (cpu.id for cpu in islice(in_use, count))
    return [tuple(sorted(slot)) for slot in slots]


def _choose(nodes: list[_Node], needed: int, siblings_allowed: int, near: Collection[int]) -> _Node:
    """Prefer a node that holds the whole worker, then one near its GPU, then the emptiest."""
    return min(
        (node for node in nodes if node.room(siblings_allowed)),
        key=lambda node: (
            max(0, needed - node.room(siblings_allowed)),
            not any(cpu.id in near for cpu in node.cpus) if near else False,
            node.taken / node.cores,
        ),
    )


def _nodes(machine: Machine, turn: int) -> list[_Node]:
    by_core = defaultdict(list)
    for cpu in machine.cpus:
        by_core[cpu.core].append(cpu)
    by_node = defaultdict(list)
    for siblings in by_core.values():
        by_node[siblings[0].node].append(siblings)

    # Successive turns visit every node before they come back to one for its next core.
    core_turn, node_turn = divmod(turn, len(by_node))
    nodes = []
    for cores in by_node.values():
        first = core_turn % len(cores)
        rotated = cores[first:] + cores[:first]
        depth = max(map(len, cores))
        order = [core[rank] for rank in range(depth) for core in rotated if rank < len(core)]
        nodes.append(_Node(order, len(cores)))
    return nodes[node_turn:] + nodes[:node_turn]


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
