"""Claims the dashboard's port, so that its link can be shown before the scheduler is up."""

import re
import secrets
import socket
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import NamedTuple

from throughput.errors import InputError
from throughput.store import replacing

LOOPBACK = "127.0.0.1"
USUAL_PORT = 8787
# The caller keeps this file of the scratch folder up to date, and the supervisor serves it.
LIVE_PAGE = "live.html"


class Listener(NamedTuple):
    """The dashboard's socket. Only requests that carry the token are answered."""

    server: socket.socket
    token: str

    @property
    def link(self) -> str:
        host, port = self.server.getsockname()[:2]
        if host in ("0.0.0.0", "::"):
            host = socket.gethostname()
        host = f"[{host}]" if ":" in host else host
        return f"http://{host}:{port}/throughput?token={self.token}"


@contextmanager
def listening(address: str | None) -> Iterator[Listener | None]:
    """Listen on "HOST:PORT". With no host it is loopback, and "off" listens nowhere."""
    if is_off(address):
        yield None
        return
    with _bind(address) as server:
        yield Listener(server, secrets.token_hex(16))


def _bind(address: str | None) -> socket.socket:
    if address is None:
        with suppress(OSError):
            return socket.create_server((LOOPBACK, USUAL_PORT))
        return socket.create_server((LOOPBACK, 0))
    parts = re.fullmatch(r"(?:\[?(.*?)\]?:)?(\d{1,5})", address.strip())
    if not parts or int(parts[2]) > 65535:
        raise InputError(f'dashboard: "{address}" is not HOST:PORT or off; try 127.0.0.1:8787')
    host = parts[1] or LOOPBACK
    try:
        family = socket.AF_INET6 if ":" in host else socket.AF_INET
        return socket.create_server((host, int(parts[2])), family=family)
    except OSError as error:
        raise InputError(
            f"dashboard: can't listen on {address} ({error.strerror}); choose another, or off"
        ) from None


def is_off(address: str | None) -> bool:
    return address is not None and address.strip().lower() == "off"


def publish(scratch: Path, page: str) -> None:
    """Replace the page in one step, so that the supervisor never serves half of it."""
    with replacing(scratch / LIVE_PAGE) as file:
        file.write(page.encode())
