"""The memory and the CPUs that the models of one process share while they train on a GPU card.

A stream is one of the process's threads, which trains one model at a time on the card. A matrix is
a fold's data in the form that a booster trains on.
"""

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
    """How each process of a search uses its GPU card.

    `streams` is the number of models that the process trains at once. `cpus` and `free_bytes` are
    its share of the CPUs and of the card's free memory. With `takes_turns`, the code may not be
    safe on threads, so only the library's own work on the card runs beside other streams. With
    `moves_models`, every model is given the device "cuda". Otherwise each keeps its own device.
    """

    streams: int = 1
    cpus: int | None = None
    free_bytes: float = 0
    takes_turns: bool = False
    moves_models: bool = False


class CardIsFull(BaseException):
    """Ends a task that ran out of GPU memory beside other tasks, so that it can be tried again.

    It is a BaseException so that it is not caught and reported as an error of the model's.
    """


class Card:
    """The state that is shared by the streams (threads) that train on one GPU in one process.

    `kept_bytes` is the card's memory that may hold matrices for later models.
    """

    def __init__(self, use: GpuUse) -> None:
        self.use = use
        self.kept_bytes = KEPT_MEMORY_SHARE * use.free_bytes
        self._turn_lock = Lock()
        self._idle_cpus_lock = Lock()
        # A token for each stream that is training. A set needs no lock, where a count would.
        self._training_streams: set[object] = set()

    @contextmanager
    def turn(self) -> Iterator[None]:
        """Keep other streams from running during a whole task, if the streams must take turns."""
        with ExitStack() as stack:
            if self.use.takes_turns:
                stack.enter_context(self._turn_lock)
            yield

    @contextmanager
    def out_of_turn(self) -> Iterator[None]:
        """Give up this stream's `turn` during the block, which must be safe beside other threads.

        The other streams may draw from the global random generators meanwhile, so those are put
        back as they were when this stream has its turn again.
        """
        if not self.use.takes_turns:
            yield
            return

        from throughput.state import seeds  # A command's worker has no need of NumPy.

        random_state = seeds.global_state()
        self._turn_lock.release()
        try:
            yield
        finally:
            self._turn_lock.acquire()
            seeds.set_global_state(random_state)

    @contextmanager
    def training(self) -> Iterator[None]:
        """Count this stream's CPU as busy during the block, since CUDA spins while it waits."""
        token = object()
        self._training_streams.add(token)
        try:
            yield
        finally:
            self._training_streams.remove(token)

    @contextmanager
    def idle_cpus(self) -> Iterator[int | None]:
        """Lend this thread the CPUs on which no model trains, to build a matrix for the card.

        Yield their number, or None if the process's CPUs are unknown. One thread has them at a
        time, so that the card gets its first matrix soonest.
        """
        if not self.use.cpus:
            yield None
            return
        with self._idle_cpus_lock:
            cpus = max(1, self.use.cpus - len(self._training_streams))
            with openmp_threads(cpus):
                yield cpus


# The card of the process that runs the current task.
this_card: ContextVar[Card | None] = ContextVar("this_card", default=None)
# Whether the current task can be tried again with fewer streams, if it runs out of GPU memory.
may_retry_with_fewer_streams: ContextVar[bool] = ContextVar(
    "may_retry_with_fewer_streams", default=False
)


def raise_if_card_is_full(error: BaseException) -> None:
    """Raise `CardIsFull` if `error` is a lack of GPU memory and the task can be tried again.

    Call this wherever a model's error is caught, so that no model is reported as failed because
    other models had filled the card.
    """
    if isinstance(error, CardIsFull) or (
        may_retry_with_fewer_streams.get() and is_out_of_memory(error)
    ):
        raise CardIsFull from None
