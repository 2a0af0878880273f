"""The dashboard's `/throughput` route, and the check of the token on every route.

Dask imports this module for its `routes`. The route serves the live page, which shows a run's
progress. It runs in the supervisor, which is the process of the Dask scheduler. The caller, which
the user started, writes the page to the file `LIVE_PAGE` in a scratch folder that both share. The
token is a secret in the dashboard's link.
"""

import asyncio
import secrets
from pathlib import Path
from typing import Any

from tornado.httputil import HTTPMessageDelegate, HTTPServerRequest
from tornado.routing import Router
from tornado.web import Application, RequestHandler

from throughput.local import dask_internals
from throughput.local.viewers import Viewers
from throughput.observer import LIVE_PAGE

ROUTE = r"/throughput/?"
REFRESH_SECONDS = 0.7
# `throughput.workers` has no page until its workers are up.
_STARTING = (
    '<!doctype html><meta http-equiv="refresh" content="1"><link rel="icon" href="data:,">'
    '<meta name="color-scheme" content="light dark">'
    '<title>throughput</title><p style="font-family: system-ui">Starting the workers…'
)
_NO_TOKEN = (
    "This page needs its token. Open the whole link that throughput printed, with its ?token=. "
    "Each run has a new one."
)


class Sentence(RequestHandler):
    """Answers any request with a status and a plain sentence."""

    def initialize(self, status: int, text: str) -> None:
        self._status = status
        self._text = text

    def prepare(self) -> None:
        self.set_status(self._status)
        self.set_header("Content-Type", "text/plain; charset=utf-8")
        self.finish(self._text)


class TokenCheck(Router):
    """A router that passes a request on to `pages` only if it has the dashboard's token.

    The token may be in the link, or in the cookie that the live page sets. Other requests get 403.
    """

    def __init__(self, pages: Router, token: str) -> None:
        self._pages = pages
        self._token = token.encode()
        self._refusal = Application(
            [(".*", Sentence, {"status": 403, "text": _NO_TOKEN})], log_function=lambda _: None
        )

    def find_handler(
        self, request: HTTPServerRequest, **options: Any
    ) -> HTTPMessageDelegate | None:
        cookie = request.cookies.get(_cookie_name(request))
        from_cookie = cookie.value.encode() if cookie else b""
        from_link = request.query_arguments.get("token", ())
        offered = [*from_link, from_cookie]

        is_allowed = any(secrets.compare_digest(token, self._token) for token in offered)
        router = self._pages if is_allowed else self._refusal
        return router.find_handler(request, **options)


class PagesOnDemand(Router):
    """A router to the scheduler's pages that adds Dask's charts when first asked for one.

    They are put off because Bokeh takes 0.4 s of a CPU to import.
    """

    def __init__(self, scheduler: Any) -> None:
        self._scheduler = scheduler
        self._has_charts = False

    def find_handler(
        self, request: HTTPServerRequest, **options: Any
    ) -> HTTPMessageDelegate | None:
        pages: Application = dask_internals.http_pages(self._scheduler)
        if not self._has_charts and not request.path.startswith("/throughput"):
            dask_internals.add_charts(self._scheduler)
            self._has_charts = True
        return pages.find_handler(request, **options)


def _cookie_name(request: HTTPServerRequest) -> str:
    """Name the token's cookie after the request's port.

    A browser shares cookies between a host's ports, and each run has its own token.
    """
    port = request.host.rpartition(":")[2]
    return f"throughput-{port}"


def note_request(handler: RequestHandler, viewers: Viewers) -> None:
    """Record in `viewers` what a request for the live page says of its browser tab."""
    polling = handler.get_query_argument("wait", None)
    leaving = handler.get_query_argument("leave", None)
    viewers.note_request(polling, leaving)


class _Page(RequestHandler):
    """Serves the live page, after a delay if the query has `wait`.

    An open page polls with `wait` and no pause. So it nearly always has a request in progress,
    and notices at once when the supervisor has gone.
    """

    def initialize(self, **from_dask: Any) -> None:
        """Find the scratch folder. Dask also passes its scheduler, which is not needed here."""
        import dask

        self._scratch = Path(dask.config.get("temporary-directory"))

    async def get(self) -> None:
        """Send the page. A token from the link becomes a cookie, so that Dask's pages open too."""
        viewers = Viewers()
        viewers.load(self._scratch)
        note_request(self, viewers)
        viewers.remove_silent()
        viewers.save(self._scratch)
        if "leave" in self.request.query_arguments:
            return
        if "wait" in self.request.query_arguments:
            await asyncio.sleep(REFRESH_SECONDS)

        token = self.get_query_argument("token", None)
        if token:
            self.set_cookie(_cookie_name(self.request), token, httponly=True, samesite="Strict")
        self.set_header("Cache-Control", "no-store")
        page = self._scratch / LIVE_PAGE
        self.write(page.read_bytes() if page.exists() else _STARTING)


routes: list[tuple[Any, ...]] = [(ROUTE, _Page, {})]
