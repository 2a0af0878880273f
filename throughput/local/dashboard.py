"""The caller's side of the dashboard: its port, and the live page that the supervisor serves.

The caller is the process that the user started. The supervisor is its child, which runs the Dask
scheduler and serves Dask's pages too. The live page shows a run's progress. The caller writes it to
the file `LIVE_PAGE` in a temporary scratch folder, and the supervisor records there which browser
tabs have it open.
"""

import re
import secrets
import select
import socket
from collections.abc import Callable, Iterator
from contextlib import closing, contextmanager, suppress
from pathlib import Path
from typing import TYPE_CHECKING

from throughput.errors import InputError
from throughput.local.viewers import MAX_SILENT_SECONDS, UNNAMED, Viewers
from throughput.observer import LIVE_PAGE
from throughput.store import replacing

if TYPE_CHECKING:
    from throughput.local.page_server import PageServer

LOOPBACK = "127.0.0.1"
USUAL_PORT = 8787
_MAX_PORT = 65535
# Its groups are the host, which may be missing or in IPv6's brackets, and the port.
_ADDRESS = r"(?:\[?(.*?)\]?:)?(\d{1,5})"
# A request that is already waiting may be for something other than the live page.
_WAITING_REQUEST_SECONDS = 3


class Dashboard:
    """The dashboard's socket. Only requests that carry the token are answered.

    The caller binds it, so that the link can be shown before the scheduler is up, and so that it
    can serve the page itself when the supervisor has gone.
    """

    def __init__(self, server: socket.socket, token: str) -> None:
        self.server = server
        self.token = token
        self._scratch: Path | None = None
        self._page = ""
        self._viewers = Viewers()
        self._own_server: PageServer | None = None

    def publish(self, page: str) -> None:
        """Replace the page in one step, so that the supervisor never serves half of it."""
        self._page = page
        if self._own_server:
            self._own_server.page = page
        if self._scratch:
            # Windows refuses while the supervisor is reading the last one, and more will follow.
            with suppress(PermissionError), replacing(self._scratch / LIVE_PAGE) as file:
                file.write(page.encode())

    @contextmanager
    def served_from(self, scratch: Path) -> Iterator[None]:
        """Let a supervisor serve the page from its scratch folder, and take over afterwards.

        The list of open tabs changes hands too, so that `end` knows whom to wait for.
        """
        self.close()
        self._scratch = scratch
        try:
            self._viewers.save(scratch)
            if self._page:
                self.publish(self._page)
            yield
        finally:
            self._scratch = None
            if self._page:
                self._viewers.load(scratch)
                self._serve_here()

    def end(self, draw_last_page: Callable[[], str]) -> None:
        """Send the run's final page to each tab that is watching. If none is, return at once.

        A tab is watching if it asked for the page lately, or has a request waiting on the socket.
        """
        self.close()  # From now on, a request is either on record or still on the socket.
        self._viewers.remove_silent()
        wait_seconds = MAX_SILENT_SECONDS
        if not self._viewers:
            readable, _, _ = select.select([self.server], [], [], 0)
            if not readable:
                return
            self._viewers.add(UNNAMED)
            wait_seconds = _WAITING_REQUEST_SECONDS

        self._page = draw_last_page()
        self._serve_here(is_last_page=True).wait_for_viewers(wait_seconds)

    def close(self) -> None:
        """Stop serving from this process. The socket stays open."""
        if self._own_server:
            self._own_server.close()
            self._own_server = None

    def _serve_here(self, is_last_page: bool = False) -> "PageServer":
        """Start to serve the page from a thread of this process."""
        from throughput.local.page_server import PageServer

        self._own_server = PageServer(
            self.server, self.token, self._page, self._viewers, is_last_page
        )
        return self._own_server

    @property
    def link(self) -> str:
        """The live page's URL, with its token."""
        host, port = self.server.getsockname()[:2]
        if host in ("0.0.0.0", "::"):
            host = socket.gethostname()
        if ":" in host:  # An IPv6 address.
            host = f"[{host}]"
        return f"http://{host}:{port}/throughput?token={self.token}"


@contextmanager
def listening(address: str | None) -> Iterator[Dashboard | None]:
    """Yield a dashboard that listens on "HOST:PORT", or None for "off".

    With no host, it listens on loopback.
    """
    if is_off(address):
        yield None
        return
    with _bind(address) as server, closing(Dashboard(server, secrets.token_hex(16))) as dashboard:
        yield dashboard


def _bind(address: str | None) -> socket.socket:
    """Open a listening socket. With no address, it is on the usual port or else any free one."""
    if address is None:
        with suppress(OSError):
            return socket.create_server((LOOPBACK, USUAL_PORT))
        return socket.create_server((LOOPBACK, 0))

    parts = re.fullmatch(_ADDRESS, address.strip())
    if not parts or int(parts[2]) > _MAX_PORT:
        raise InputError(f'dashboard: "{address}" is not HOST:PORT or off; try 127.0.0.1:8787')
    host = parts[1] or LOOPBACK
    port = int(parts[2])
    try:
        family = socket.AF_INET6 if ":" in host else socket.AF_INET
        return socket.create_server((host, port), family=family)
    except OSError as error:
        raise InputError(
            f"dashboard: can't listen on {address} ({error.strerror}); choose another, or off"
        ) from None


def is_off(address: str | None) -> bool:
    """Whether a `dashboard` option turns the dashboard off. None means the usual address."""
    return address is not None and address.strip().lower() == "off"
