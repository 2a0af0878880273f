"""Serves the live page from the caller, once the supervisor has gone.

The live page shows a run's progress. The caller is the process that the user started, and the
supervisor is its child that runs the Dask scheduler and serves the page until then. An open page
polls with `wait` in its query, and the server sets the pace by delaying each answer.
"""

import asyncio
import socket
from contextlib import suppress
from threading import Thread
from time import monotonic, sleep
from typing import Any

from tornado.httpserver import HTTPServer
from tornado.iostream import StreamClosedError
from tornado.web import Application, RequestHandler

from throughput.local.live_route import REFRESH_SECONDS, ROUTE, Sentence, TokenCheck, note_request
from throughput.local.viewers import UNNAMED, Viewers

_DASK_HAS_GONE = "Dask's pages have closed with its workers. The run's own page is /throughput."
# How often the thread looks whether it should end.
_POLL_SECONDS = 0.02


class PageServer:
    """Serves the HTML in `page` from a thread, which runs from its making until `close`.

    `server` is a listening socket, which stays open afterwards. Only requests with the `token` get
    the page, and they are recorded in `viewers`. `is_last_page` says that the page has the run's
    outcome.
    """

    def __init__(
        self, server: socket.socket, token: str, page: str, viewers: Viewers, is_last_page: bool
    ) -> None:
        self.page = page
        self._viewers = viewers
        self._is_last_page = is_last_page
        self._is_closing = False
        server.setblocking(False)
        serving = self._serve(server.dup(), token)
        self._thread = Thread(target=asyncio.run, args=(serving,), daemon=True)
        self._thread.start()

    def wait_for_viewers(self, seconds: float) -> None:
        """Wait at most `seconds` until every tab has shown the last page, or has been closed."""
        end = monotonic() + seconds
        while self._viewers and monotonic() < end:
            sleep(_POLL_SECONDS)
        sleep(0.1)  # For any other request that was waiting.

    def close(self) -> None:
        self._is_closing = True
        self._thread.join()

    async def _serve(self, server: socket.socket, token: str) -> None:
        """Answer requests on the socket until `close` is called."""
        owner = self

        class Page(RequestHandler):
            async def get(self) -> None:
                note_request(self, owner._viewers)
                if "leave" in self.request.query_arguments:
                    return
                is_polling = "wait" in self.request.query_arguments
                if is_polling and not owner._is_last_page:
                    await owner._hold_request()
                self.set_header("Cache-Control", "no-store")
                with suppress(StreamClosedError):
                    await self.finish(owner.page)
                if owner._is_last_page and not is_polling:
                    owner._viewers.remove(UNNAMED)  # That page has no script to send `leave`.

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
        """Delay the answer to a page that polls, as the supervisor does, or until `close`."""
        end = monotonic() + REFRESH_SECONDS
        while monotonic() < end and not self._is_closing:
            await asyncio.sleep(_POLL_SECONDS)
