"""Serves the live page from the caller, once the supervisor has gone.

The live page shows a run's progress. The caller is the process that the user started, and the
supervisor is its child that runs the Dask scheduler and serves the page until then. An open page
polls with `wait` in its query, and the server sets the pace by delaying each answer.
"""

import asyncio
import socket
from contextlib import suppress
from threading import Event, Thread
from time import monotonic, sleep
from typing import Any

from tornado.httpserver import HTTPServer
from tornado.iostream import StreamClosedError
from tornado.web import Application, RequestHandler

from throughput.local.live_route import REFRESH_SECONDS, ROUTE, Sentence, TokenCheck

_DASK_HAS_GONE = "Dask's pages have closed with its workers. The run's own page is /throughput."
# How often the thread looks whether it should end.
_POLL_SECONDS = 0.02


class PageServer:
    """Serves the HTML in `page` from a thread, which runs from its making until `close`.

    `server` is a listening socket, which stays open afterwards. Only requests with the `token` get
    the page.
    """

    def __init__(self, server: socket.socket, token: str, page: str) -> None:
        self.page = page
        # When the page was last asked for, or None if its tab has been closed since.
        self.viewed_at: float | None = None
        self._has_last_page = False
        self._last_page_sent = Event()
        self._is_closing = False
        server.setblocking(False)
        serving = self._serve(server.dup(), token)
        self._thread = Thread(target=asyncio.run, args=(serving,), daemon=True)
        self._thread.start()

    def deliver(self, last_page: str, seconds: float) -> None:
        """Serve the run's final page, and wait at most `seconds` for a browser to fetch it."""
        self.page = last_page
        self._has_last_page = True
        if self._last_page_sent.wait(seconds):
            sleep(0.1)  # For any other request that was waiting.

    def close(self) -> None:
        self._is_closing = True
        self._thread.join()

    async def _serve(self, server: socket.socket, token: str) -> None:
        """Answer requests on the socket until `close` is called."""
        owner = self

        class Page(RequestHandler):
            async def get(self) -> None:
                owner.viewed_at = monotonic()
                if "wait" in self.request.query_arguments:
                    await owner._hold_request()
                is_last = owner._has_last_page
                self.set_header("Cache-Control", "no-store")
                with suppress(StreamClosedError):
                    await self.finish(owner.page)
                if is_last:
                    owner._last_page_sent.set()

            def on_connection_close(self) -> None:
                super().on_connection_close()
                owner.viewed_at = None

        routes: list[Any] = [
            (ROUTE, Page),
            (".*", Sentence, {"status": 404, "text": _DASK_HAS_GONE}),
        ]
        pages = Application(routes, log_function=lambda _: None)
        http = HTTPServer(TokenCheck(pages, token))
        http.add_socket(server)
        while not self._is_closing:
            await asyncio.sleep(_POLL_SECONDS)

        http.stop()
        await asyncio.sleep(2 * _POLL_SECONDS)  # Or a request in its pause would be cancelled.
        await http.close_all_connections()

    async def _hold_request(self) -> None:
        """Delay the answer to a page that polls, as the supervisor does, unless the run is over."""
        end = monotonic() + REFRESH_SECONDS
        while monotonic() < end and not self._has_last_page and not self._is_closing:
            await asyncio.sleep(_POLL_SECONDS)
