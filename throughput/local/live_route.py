"""The dashboard's `/throughput` route, and the check of the token on every route.

Dask imports this module for its `routes`.
"""

import asyncio
import secrets
import socket
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress
from pathlib import Path
from typing import Any

from tornado.httpserver import HTTPServer
from tornado.httputil import HTTPMessageDelegate, HTTPServerRequest
from tornado.routing import Router
from tornado.web import Application, ErrorHandler, RequestHandler

from throughput.local import dask_internals
from throughput.observer import LAST_VIEW, LIVE_PAGE

# This is shown until the caller has drawn a page of its own.
_STARTING = (
    '<!doctype html><meta http-equiv="refresh" content="1"><link rel="icon" href="data:,">'
    '<meta name="color-scheme" content="light dark">'
    '<title>throughput</title><p style="font-family: system-ui">Starting the workers…'
)
_ROUTE = r"/throughput/?"
_REFRESH_SECONDS = 0.7


class TokenCheck(Router):
    """Passes a request on if its link has the token, or the cookie that the live page has set."""

    def __init__(self, pages: Router, token: str) -> None:
        self._pages, self._token = pages, token.encode()
        self._refusal = Application([(".*", ErrorHandler, {"status_code": 403})])

    def find_handler(
        self, request: HTTPServerRequest, **options: Any
    ) -> HTTPMessageDelegate | None:
        cookie = request.cookies.get(_cookie_name(request))
        offered = [
            *request.query_arguments.get("token", ()),
            cookie.value.encode() if cookie else b"",
        ]
        is_allowed = any(secrets.compare_digest(token, self._token) for token in offered)
        return (self._pages if is_allowed else self._refusal).find_handler(request, **options)


class PagesOnDemand(Router):
    """Adds Dask's charts when one is first asked for, as Bokeh takes 0.4 s of a CPU to import."""

    def __init__(self, scheduler: Any) -> None:
        self._scheduler, self._has_charts = scheduler, False

    def find_handler(
        self, request: HTTPServerRequest, **options: Any
    ) -> HTTPMessageDelegate | None:
        pages: Application = dask_internals.http_pages(self._scheduler)
        if not self._has_charts and not request.path.startswith("/throughput"):
            dask_internals.add_charts(self._scheduler)
            self._has_charts = True
        return pages.find_handler(request, **options)


def _cookie_name(request: HTTPServerRequest) -> str:
    """A browser shares cookies between a host's ports, and each run has its own token."""
    return f"throughput-{request.host.rpartition(':')[2]}"


class _Page(RequestHandler):
    """Serves the live page, after a delay if the query has `wait`.

    An open page polls with `wait` and no pause. So it nearly always has a request in progress,
    and the browser and the supervisor each notice at once when the other has gone.
    """

    def initialize(self, **from_dask: Any) -> None:
        """Dask gives each route its scheduler, which this one does not need."""
        import dask

        self._scratch = Path(dask.config.get("temporary-directory"))

    async def get(self) -> None:
        (self._scratch / LAST_VIEW).touch()
        if "wait" in self.request.query_arguments:
            await asyncio.sleep(_REFRESH_SECONDS)
        if token := self.get_query_argument("token", None):
            self.set_cookie(_cookie_name(self.request), token, httponly=True, samesite="Strict")
        self.set_header("Cache-Control", "no-store")
        page = self._scratch / LIVE_PAGE
        self.write(page.read_bytes() if page.exists() else _STARTING)

    def on_connection_close(self) -> None:
        super().on_connection_close()
        with suppress(OSError):
            (self._scratch / LAST_VIEW).unlink()


routes: list[tuple[Any, ...]] = [(_ROUTE, _Page, {})]


def serve_last_page(server: socket.socket, token: str, page: str, seconds: float) -> None:
    """Serve a page from the caller until it has been fetched, for these seconds at most."""

    async def serve() -> None:
        fetched = asyncio.Event()

        class LastPage(RequestHandler):
            async def get(self) -> None:
                self.set_header("Cache-Control", "no-store")
                await self.finish(page)
                fetched.set()

        pages = Application([(_ROUTE, LastPage)], log_function=lambda handler: None)
        http = HTTPServer(TokenCheck(pages, token))
        server.setblocking(False)
        http.add_socket(server.dup())
        with suppress(TimeoutError):
            await asyncio.wait_for(fetched.wait(), seconds)
        await asyncio.sleep(0.1)  # For any other request that was waiting.
        http.stop()
        await http.close_all_connections()

    with ThreadPoolExecutor(1) as thread:  # A notebook's own thread already has a loop.
        thread.submit(asyncio.run, serve()).result()
