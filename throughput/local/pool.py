"""The caller's end of a pool: a Dask client on placed workers."""

import pickle
from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager, ExitStack, contextmanager, suppress
from dataclasses import dataclass
from pathlib import Path
from time import sleep
from typing import TYPE_CHECKING, Any

from throughput.errors import MeasurementError
from throughput.local.children import Child, ChildEnded
from throughput.local.dashboard import Listener
from throughput.local.executor import host_process, scratch_folder
from throughput.local.fork_server import Preload
from throughput.records.layout import Layout
from throughput.records.machine import Machine

if TYPE_CHECKING:
    from distributed import Client

# Other people's code expects Dask's usual retries and balancing.
_FOR_ANY_CODE = {"scheduler.allowed-failures": 3, "scheduler.work-stealing": True}


@dataclass(frozen=True)
class Pool:
    """The workers can read whatever is put in `scratch`."""

    client: "Client"
    scratch: Path

    def fate(self, name: str) -> str:
        """Finish the sentence "The worker ...", of one that has died."""
        for _ in range(100):  # Dask sees a closed socket before the host sees the status.
            with suppress(OSError):
                if words := (self.scratch / name).read_text():
                    return words
            sleep(0.05)
        return "died"


# Opens, once, the pool that `head_start` has begun.
HeadStart = Callable[[Layout], AbstractContextManager[Pool]]


@contextmanager
def open_pool(
    machine: Machine,
    layout: Layout,
    preload: Preload,
    dashboard: Listener | None,
    for_any_code: bool = False,
) -> Iterator[Pool]:
    """A worker that dies is replaced. All of them end with the block, or with this process."""
    with (
        head_start(machine, layout, preload, dashboard, for_any_code) as open_at,
        open_at(layout) as pool,
    ):
        yield pool


@contextmanager
def head_start(
    machine: Machine,
    likely: Layout,
    preload: Preload,
    dashboard: Listener | None,
    for_any_code: bool = False,
) -> Iterator[HeadStart]:
    """Begin a pool's imports without waiting for them, before its layout is certain."""
    module = "throughput.local.pool_host"
    with ExitStack() as stack:
        scratch = stack.enter_context(scratch_folder())
        host = stack.enter_context(host_process(module, machine, scratch, dashboard))
        host.send((likely, preload, _FOR_ANY_CODE if for_any_code else {}))

        @contextmanager
        def open_at(layout: Layout) -> Iterator[Pool]:
            with stack:  # The host ends with its pool.
                host.send(layout)
                from distributed import Client  # While the host starts.

                address, keys = _word_from(host)
                # A client would wait half a minute for a scheduler that ended with its workers.
                _word_from(host)  # The workers have joined.
                client = Client(address, security=pickle.loads(keys), set_as_default=for_any_code)
                stack.enter_context(client)
                yield Pool(client, scratch)

        yield open_at


def _word_from(host: Child) -> Any:
    try:
        word = host.receive()
    except ChildEnded as ending:
        word = f"their host {ending}"
    if isinstance(word, str):
        raise MeasurementError(f"the workers could not start: {word}")
    return word
