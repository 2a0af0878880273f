"""Gives each worker of a layout its CPUs and its GPU. A pure function of the machine.

A layout says how many workers there are, and how many threads and GPUs they have. A slot is one
worker's CPUs and GPU. A CPU is a logical one, so a core with hyperthreading has two.
"""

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
    """CPUs of one speed, NUMA node or L3 cache, and how many of them each worker is promised.

    `shares` has that count for each worker's number, and `taken` is their total. A sibling is a
    second CPU of a core that is already in use.
    """

    cpus: list[Cpu]
    cores: int
    shares: Counter[int] = field(default_factory=Counter)
    taken: int = 0

    def room(self, siblings_allowed: int) -> int:
        """Return how many more CPUs can be promised, with at most this many more siblings."""
        usable = max(self.cores, self.taken) + siblings_allowed
        return min(len(self.cpus), usable) - self.taken

    def promise(self, worker: int, count: int) -> int:
        """Set `count` CPUs aside for a worker, and return how many of them are siblings."""
        free_cores = max(0, self.cores - self.taken)
        self.shares[worker] += count
        self.taken += count
        return max(0, count - free_cores)


def place(machine: Machine, layout: Layout, turn: int = 0) -> tuple[Slot, ...]:
    """Return each worker's CPUs and GPU.

    A higher `turn` starts the filling at a later core. Cores differ a little in speed, so trials
    use it to take turns on them.
    """
    worker_cards: list[Gpu | None] = []
    for gpu in machine.gpus.cards[: layout.gpus]:
        worker_cards += [gpu] * layout.procs_per_gpu
    if not worker_cards:
        worker_cards = [None] * layout.workers

    if is_pinned(machine, layout):
        near_cpus = [card.near_cpus if card else () for card in worker_cards]
        worker_cpus = _share_out(machine, layout, near_cpus, turn)
    else:
        worker_cpus = [machine.cpu_ids] * layout.workers

    return tuple(
        Slot(cpus, card.uuid if card else None)
        for cpus, card in zip(worker_cpus, worker_cards, strict=True)
    )


def is_pinned(machine: Machine, layout: Layout) -> bool:
    """Whether each worker gets CPUs of its own.

    When CPUs are short, all get the whole affinity mask: xgboost silently cuts its threads to fit a
    narrow one, which would hide the oversubscription that is being measured. A quota is a share of
    a machine that others use too, so there the kernel is left to find the free CPUs.
    """
    fits = layout.cpus <= len(machine.cpus)
    return layout.pin and machine.can_pin and machine.quota_cpus is None and fits


def _share_out(
    machine: Machine, layout: Layout, near_cpus: list[tuple[int, ...]], turn: int
) -> list[tuple[int, ...]]:
    """Return the ids of the CPUs that each worker is pinned to.

    The fast cores are filled before the slow. Workers are spread over NUMA nodes, and then over
    L3 caches. `near_cpus` has, for each worker, the CPUs that are nearest to its GPU.
    """
    node_of = {cpu.id: cpu.node for cpu in machine.cpus}
    cache_of = {cpu: number for number, group in enumerate(machine.l3_groups) for cpu in group}
    fast_then_slow = _group_cpus(machine.cpus, dict.fromkeys(machine.slow_cpus, 1))

    siblings_allowed = max(0, layout.cpus - machine.cores)
    for worker in range(layout.workers):
        needed = layout.cpus_per_worker
        for speed_group in fast_then_slow:
            count = min(needed, speed_group.room(siblings_allowed))
            if count:
                siblings_allowed -= speed_group.promise(worker, count)
                needed -= count

    worker_cpus: list[list[int]] = [[] for _ in near_cpus]
    for speed_group in fast_then_slow:
        nodes, node_turn = _spread(speed_group, node_of, near_cpus, turn)
        for node in nodes:
            caches, cache_turn = _spread(node, cache_of, near_cpus, node_turn)
            for cache in caches:
                in_use = iter(_cpus_in_use(cache, cache_turn))
                for worker, count in cache.shares.items():
                    worker_cpus[worker] += islice(in_use, count)
    return [tuple(sorted(cpus)) for cpus in worker_cpus]


def _group_cpus(cpus: Sequence[Cpu], group_of: Mapping[int, int]) -> list[_Group]:
    """Group CPUs by the number that `group_of` gives their ids, or 0, in order of that number."""
    by_number = defaultdict(list)
    for cpu in cpus:
        by_number[group_of.get(cpu.id, 0)].append(cpu)
    return [
        _Group(members, cores=len({cpu.core for cpu in members}))
        for _, members in sorted(by_number.items())
    ]


def _spread(
    whole: _Group, group_of: Mapping[int, int], near_cpus: list[tuple[int, ...]], turn: int
) -> tuple[list[_Group], int]:
    """Split a group of CPUs by `group_of`, and share its promises to workers among the parts.

    Return the parts, and the turn to use within each. Successive turns begin in every part before
    they come back to one for its next core.
    """
    parts = _group_cpus(whole.cpus, group_of)
    inner_turn, first = divmod(turn, len(parts))
    parts = parts[first:] + parts[:first]

    # No more siblings than the cores leave necessary, so every core is used before any sibling.
    siblings_allowed = max(0, whole.taken - whole.cores)
    for worker, needed in whole.shares.items():
        while needed:
            part = _best_part(parts, needed, siblings_allowed, set(near_cpus[worker]))
            count = min(needed, part.room(siblings_allowed))
            siblings_allowed -= part.promise(worker, count)
            needed -= count
    return parts, inner_turn


def _best_part(
    parts: list[_Group], needed: int, siblings_allowed: int, near_cpus: Collection[int]
) -> _Group:
    """Choose the group from which a worker takes the CPUs that it still needs.

    Prefer one that holds them all, then one near the worker's GPU, then the emptiest.
    """

    def preference(part: _Group) -> tuple[int, bool, float]:
        shortfall = max(0, needed - part.room(siblings_allowed))
        is_far = bool(near_cpus) and not any(cpu.id in near_cpus for cpu in part.cpus)
        return shortfall, is_far, part.taken / part.cores

    return min((part for part in parts if part.room(siblings_allowed)), key=preference)


def _cpus_in_use(group: _Group, turn: int) -> list[int]:
    """Return the ids of as many of a group's CPUs as it has promised.

    Every core gives one CPU before any gives a second. `turn` says which core comes first.
    """
    by_core = defaultdict(list)
    for cpu in group.cpus:
        by_core[cpu.core].append(cpu)
    cores = list(by_core.values())
    first = turn % group.cores
    cores = cores[first:] + cores[:first]

    filling_order = []
    for rank in range(max(len(core) for core in cores)):
        filling_order += [core[rank] for core in cores if rank < len(core)]
    in_use = filling_order[: group.taken]

    # Siblings are dealt out together, so that a core is shared within a model, not between two.
    in_use.sort(key=lambda cpu: (cpu.core, cpu.id))
    return [cpu.id for cpu in in_use]


def merged_slot(slots: Sequence[Slot]) -> Slot:
    """Merge workers' CPUs and GPUs into one slot, for a program that starts the workers itself."""
    cpus = {cpu for slot in slots for cpu in slot.cpus}
    cards = dict.fromkeys(slot.gpu for slot in slots if slot.gpu)
    return Slot(tuple(sorted(cpus)), ",".join(cards) or None)


def on_other_cores(machine: Machine, taken: Sequence[Slot], threads: int) -> list[Slot]:
    """Return a slot for each usable core that `threads` threads in the `taken` slots leave free.

    A trial puts a process that uses up memory bandwidth in each, to see how that slows a model.
    """
    one_per_core = place(machine, Layout(machine.whole_cores))
    core_of = {cpu.id: cpu.core for cpu in machine.cpus}
    busy_cores = {core_of[cpu] for slot in taken for cpu in slot.cpus}

    free = [slot for slot in one_per_core if core_of[slot.cpus[0]] not in busy_cores]
    if not free:
        # Where nothing is pinned, every slot has every CPU, and only their number matters.
        free = list(one_per_core)
    return free[: max(0, machine.whole_cores - threads)]


def require_room(machine: Machine, layout: Layout) -> None:
    """Raise `InputError` if the machine lacks the GPUs or the memory for a layout's workers."""
    if layout.gpus > len(machine.gpus.cards):
        why = f" ({machine.gpus.problem})" if machine.gpus.problem else ""
        raise InputError(f"{layout} needs more GPUs than the {len(machine.gpus.cards)} here{why}")
    if layout.workers * BARE_WORKER_BYTES > machine.available_bytes:
        raise InputError(f"{layout} has more workers than this machine's memory can hold")
