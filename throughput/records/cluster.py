"""What a measurement of a cluster stores, besides an ordinary run for each host."""

from msgspec import Struct


class ClusterManifest(Struct, frozen=True, tag_field="kind", tag="cluster"):
    format: int
    created: str


class Remark(Struct, frozen=True):
    """A warning about the cluster or, with a `host`, why that one's measurement stopped."""

    text: str
    host: str | None = None


class Transfer(Struct, frozen=True):
    """Messages between pairs of workers. With `both_ways`, a rate counts both directions."""

    pairs: int
    message_bytes: int
    both_ways: bool
    between_hosts: bool
    total_bytes_per_second: float
    pair_bytes_per_second: float
