"""Reaches a user's scheduler, or says quickly why it can't."""

import asyncio
import json
import os
import re
from collections.abc import Iterator
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager
from pathlib import Path
from typing import TYPE_CHECKING, Any

from throughput.errors import InputError, describe
from throughput.local.dashboard import is_off
from throughput.observer import Observer
from throughput.remote.client import ClusterClient

if TYPE_CHECKING:
    from distributed import Client

CONNECT_SECONDS = 5
_TLS_KEYS = "distributed.comm.tls.ca-file, .client.cert and .client.key in Dask's configuration"


@contextmanager
def connected(scheduler: Any, dashboard: str | None, observer: Observer) -> Iterator[ClusterClient]:
    """Reach a cluster and, unless `dashboard` is "off", tell of the cluster's own."""
    if dashboard is not None and not is_off(dashboard):
        raise InputError("--dashboard: a cluster has its own; leave this out, or write off")
    with _client_of(scheduler) as client:
        if dashboard is None and client.dashboard_link:
            observer.dashboard(client.dashboard_link)
        yield ClusterClient(client)


@contextmanager
def _client_of(scheduler: Any) -> Iterator["Client"]:
    """Connect to an address or through a scheduler file, or borrow a client and leave it open."""
    from distributed import Client

    if isinstance(scheduler, Client):
        if scheduler.asynchronous or scheduler.status != "running":
            raise InputError("scheduler: this client is closed, or asynchronous; give another")
        yield scheduler
    elif isinstance(scheduler, str | os.PathLike):
        client = _connect(_address(os.fspath(scheduler).strip()))
        try:
            yield client
        finally:
            client.close(CONNECT_SECONDS)
    else:
        raise InputError(
            f"scheduler: expected an address, a scheduler file or a Client, not {scheduler!r}"
        )


def _address(text: str) -> str:
    """The file is read here, because Dask would wait for ever for one that is missing."""
    if not os.path.lexists(text) and re.fullmatch(r"\w+://.+|[^/]+:\d+", text):
        return text
    try:
        return str(json.loads(Path(text).expanduser().read_bytes())["address"])
    except (OSError, ValueError, KeyError, TypeError) as error:
        reason = getattr(error, "strerror", "it names no address")
        raise InputError(
            f'--scheduler: "{text}" is neither an address like tcp://10.0.0.1:8786 nor a file '
            f"that `dask scheduler --scheduler-file` wrote ({reason})"
        ) from None


def _connect(address: str) -> "Client":
    from distributed import Client, Security

    if address.startswith("http"):
        raise InputError(f"--scheduler: {address} is a dashboard; give the tcp:// or tls:// one")
    try:
        security: Any = Security()
        if address.startswith("tls://") and not security.tls_client_cert:
            raise InputError(f"--scheduler: {address} needs a certificate; set {_TLS_KEYS}")
        with ThreadPoolExecutor(1) as thread:  # A notebook's own thread already has a loop.
            if (
                found := thread.submit(asyncio.run, _server_type(address, security)).result()
            ) != "Scheduler":
                raise InputError(f"--scheduler: {address} is a {found}; give its scheduler")
        return Client(
            address,
            timeout=CONNECT_SECONDS,
            set_as_default=False,
            name="throughput",
            security=security,
        )
    except InputError:
        raise
    except Exception as error:
        remedy = (
            f"check that it is running, and {_TLS_KEYS}"
            if address.startswith("tls://")
            else "check that it is running, and write tls:// if it uses TLS"
        )
        cause = describe(error.__cause__ or error).rpartition(">: ")[2]
        cause = "no answer" if cause in ("TimeoutError", "CancelledError") else cause
        raise InputError(f"--scheduler: can't reach {address} ({cause}); {remedy}") from None


async def _server_type(address: str, security: Any) -> str:
    """Ask what is there. A client would wait for ever on a port that accepts and says nothing."""
    from distributed.core import rpc

    keys = security.get_connection_args("client")
    async with rpc(address, timeout=CONNECT_SECONDS, connection_args=keys) as server:
        identity = await asyncio.wait_for(server.identity(), CONNECT_SECONDS + 1)
    return str(identity["type"])
