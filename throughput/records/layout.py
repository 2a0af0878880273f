"""How a host is used, and which work is done that way."""

import re
from typing import Any, Self

from msgspec import Struct

from throughput.errors import InputError

_SHAPE = re.compile(r"(\d+)\s*[x×]\s*(\d+)(?:\s*@\s*(\d+)\s*gpus?)?", re.IGNORECASE)
_COUNT = re.compile(r"\s*(\d{1,9})")
# A value may hold commas, as OMP_PLACES={0,1} does. Only a comma before NAME= starts a setting.
_SETTING = re.compile(r"\s*,\s*([A-Za-z_]\w*)=")


class Layout(Struct, frozen=True):
    """How a machine is used: workers × threads per model × GPUs × streams.

    Parameters
    ----------
    workers : int, default 1
        Processes, each of which trains one model at a time unless it has `streams`.
    threads : int, default 1
        Threads for each model.
    gpus : int, default 0
        Cards, among which the workers are divided evenly.
    pin : bool, default True
        Whether each worker gets CPUs of its own, where there are enough.
    env : tuple of (str, str), default ()
        Environment variables for the workers, sorted by name.
    streams : int, default 1
        Models that each worker of a GPU trains at once, each on a thread of its own.

    Attributes
    ----------
    id : str
        Its name in tables and options, which `Layout.parse` reads.
    procs_per_gpu : int
        The workers on each card, or 0 if there is no card.

    Examples
    --------
    >>> from throughput import Layout
    >>> Layout(workers=8, threads=2).id
    '8x2'
    >>> Layout.parse("8x1@2gpu").procs_per_gpu
    4
    >>> Layout(gpus=1, streams=4).id
    '1x1@1gpu,streams=4'
    """

    workers: int = 1
    threads: int = 1
    gpus: int = 0
    pin: bool = True
    env: tuple[tuple[str, str], ...] = ()
    streams: int = 1

    def __post_init__(self) -> None:
        if self.workers < 1 or self.threads < 1 or self.gpus < 0:
            raise InputError(f"{self.shape}: workers and threads must each be at least 1")
        if self.gpus and self.workers % self.gpus:
            raise InputError(f"{self.shape}: the workers must divide evenly among the GPUs")
        if self.streams < 1:
            raise InputError(f"{self.shape}: streams must be at least 1")
        if self.streams > 1 and not self.gpus:
            raise InputError(f'{self.id}: streams need a GPU, as in "1x1@1gpu,streams=4"')

    @classmethod
    def parse(cls, text: str) -> Self:
        """Read an id such as `8x2`, `1x1@1gpu,streams=4` or `2x2,pin=false,OMP_PROC_BIND=true`."""
        shape_text, *names_and_values = _SETTING.split(text.strip())
        settings = dict(zip(names_and_values[::2], names_and_values[1::2], strict=True))
        pin = settings.pop("pin", "true").lower()
        streams = _COUNT.fullmatch(settings.pop("streams", "1"))
        shape = _SHAPE.fullmatch(shape_text)
        if not shape or not streams or pin not in ("true", "false"):
            raise InputError(
                f'"{text}" is not a layout; write one like "8x2", "8x1@2gpu", '
                '"1x1@1gpu,streams=4" or "2x2,pin=false"'
            )

        workers, threads, gpus = (int(number or 0) for number in shape.groups())
        env = tuple(sorted(settings.items()))  # All other settings are environment variables.
        return cls(workers, threads, gpus, pin == "true", env, int(streams[1]))

    @property
    def models_at_once(self) -> int:
        """The models that all workers together train at the same time."""
        return self.workers * self.streams

    @property
    def cpus_per_worker(self) -> int:
        """The CPUs that a worker can keep busy. A stream keeps one busy even while it waits."""
        return self.threads * self.streams

    @property
    def cpus(self) -> int:
        """The CPUs that all workers together can keep busy."""
        return self.workers * self.cpus_per_worker

    @property
    def procs_per_gpu(self) -> int:
        return self.workers // self.gpus if self.gpus else 0

    @property
    def device(self) -> str:
        """What a model's `device` parameter is set to."""
        return "cuda" if self.gpus else "cpu"

    @property
    def shape(self) -> str:
        """The id without its settings, such as `8x2` or `8x1@2gpu`."""
        gpus = f"@{self.gpus}gpu" if self.gpus else ""
        return f"{self.workers}x{self.threads}{gpus}"

    @property
    def settings(self) -> str:
        """The id without its shape; empty for a pinned layout with one stream and no `env`."""
        pairs = [("streams", str(self.streams))] if self.streams > 1 else []
        if not self.pin:
            pairs.append(("pin", "false"))
        return ",".join(f"{name}={value}" for name, value in (*pairs, *self.env))

    @property
    def id(self) -> str:
        return f"{self.shape},{self.settings}" if self.settings else self.shape

    @property
    def table_order(self) -> tuple[int, int, int, int, str]:
        """The key by which layouts are sorted in a table."""
        return self.gpus, self.threads, self.streams, self.workers, self.settings

    def __str__(self) -> str:
        return self.id


ONE_GPU = Layout(gpus=1)


class Variant(Struct, frozen=True, omit_defaults=True):
    """One combination of `rows` and `params`, the axes of a grid that change the work itself."""

    rows: int | None = None
    params: dict[str, Any] = {}

    def __str__(self) -> str:
        parts = [f"rows={self.rows}"] if self.rows else []
        parts += [f"{name}={value}" for name, value in self.params.items()]
        return ", ".join(parts)

    def title(self, name: str) -> str:
        """Return a layout's id or a heading, with this variant after it unless that is empty."""
        return f"{name} ({self})" if str(self) else name


class OfLayout(Struct, frozen=True):
    """The base of a result that is for one layout, by its id, and one variant.

    `title` is its name in reports.
    """

    id: str
    variant: Variant

    @property
    def title(self) -> str:
        return self.variant.title(self.id)


class Cell(Struct, frozen=True):
    """A row of the table: a layout, and the position of its variant in the run's list."""

    layout: Layout
    variant: int = 0


class Slot(Struct, frozen=True):
    """Where one worker runs: its CPU ids, and its GPU as CUDA_VISIBLE_DEVICES names it."""

    cpus: tuple[int, ...]
    gpu: str | None = None
