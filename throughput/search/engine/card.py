"""What the models that one process trains on a GPU have in common: its memory and its CPUs."""

from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from contextvars import ContextVar
from threading import Lock
from typing import NamedTuple

from throughput.machine.thread_pools import openmp_threads
from throughput.workloads.gpu_threads import is_out_of_memory

# Of a card's free memory, this share may hold matrices for later models. The rest is for training.
KEPT_MEMORY_SHARE = 0.5


class GpuUse(NamedTuple):
    """How each process of a search uses its card.

    `cpus` and `free_bytes` are that process's own share. With `takes_turns`, the code may not be
    safe on threads, so only the library's own work on the card runs beside other streams. With
    `moves_models`, every model is given the device "cuda". Otherwise each keeps its own.
    """

    streams: int = 1
    cpus: int | None = None
    free_bytes: float = 0
    takes_turns: bool = False
    moves_models: bool = False


class CardIsFull(BaseException):
    """Ends a task that ran out of GPU memory beside others. It is no error of the model's."""


class Card:
    """The state that a process's streams share."""

    def __init__(self, use: GpuUse) -> None:
        self.use = use
        self.kept_bytes = KEPT_MEMORY_SHARE * use.free_bytes
        self._turn = Lock()
        self._binning = Lock()
        self._training: set[object] = set()

    @contextmanager
    def turn(self) -> Iterator[None]:
        """The context of a whole task."""
        with ExitStack() as stack:
            if self.use.takes_turns:
                stack.enter_context(self._turn)
            yield

    @contextmanager
    def out_of_turn(self) -> Iterator[None]:
        """Let other streams run any code, and then put the global generators back as they were."""
        if not self.use.takes_turns:
            yield
            return
        from throughput.state import seeds  # A command's worker has no need of NumPy.

        random_state = seeds.global_state()
        self._turn.release()
        try:
            yield
        finally:
            self._turn.acquire()
            seeds.set_global_state(random_state)

    @contextmanager
    def training(self) -> Iterator[None]:
        """Count this stream's CPU as busy. CUDA spins while it waits for the card."""
        token = object()
        self._training.add(token)
        try:
            yield
        finally:
            self._training.remove(token)

    @contextmanager
    def idle_cpus(self) -> Iterator[int | None]:
        """Lend this thread the CPUs on which no model trains, and yield their number, if known.

        One thread has them at a time, so that the card gets its first matrix soonest.
        """
        if not self.use.cpus:
            yield None
            return
        with self._binning:
            cpus = max(1, self.use.cpus - len(self._training))
            with openmp_threads(cpus):
                yield cpus


# During a task: the card of its process, and whether it can be tried again with fewer beside it.
this_card: ContextVar[Card | None] = ContextVar("this_card", default=None)
may_give_way: ContextVar[bool] = ContextVar("may_give_way", default=False)


def give_way_if_full(error: BaseException) -> None:
    """Call this wherever a model's error is caught, so that other models never cause it."""
    if isinstance(error, CardIsFull) or (may_give_way.get() and is_out_of_memory(error)):
        raise CardIsFull from None
