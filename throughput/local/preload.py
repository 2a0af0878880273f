"""What a worker imports before it has anything to train."""

from typing import TYPE_CHECKING, NamedTuple

if TYPE_CHECKING:
    from throughput.workloads.loader import WorkloadLoader


class Preload(NamedTuple):
    """What to import once, so that no worker has to.

    `loader` loads the code that trains a model, and `modules` names any other imports.
    """

    loader: "WorkloadLoader | None" = None
    modules: tuple[str, ...] = ()
