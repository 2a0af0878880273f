"""The dashboard's `/throughput` route, and the check of the token on every route.

Dask imports this module for its `routes`.
"""

import secrets
from pathlib import Path
from typing import Any

import dask
from distributed.http.utils import RequestHandler
from tornado.httputil import HTTPMessageDelegate, HTTPServerRequest
from tornado.routing import Router
from tornado.web import Application, ErrorHandler

from throughput.local.dashboard import LIVE_PAGE

_STARTING = (
    '<!doctype html><meta http-equiv="refresh" content="1"><link rel="icon" href="data:,">'
    '<title>throughput</title><p style="font-family: system-ui">Starting the workers…'
)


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
        pages: Application = self._scheduler.http_application
        if not self._has_charts and request.path != "/throughput":
            from distributed.dashboard.scheduler import connect

            connect(pages, self._scheduler.http_server, self._scheduler)
            self._has_charts = True
        return pages.find_handler(request, **options)


def _cookie_name(request: HTTPServerRequest) -> str:
    """A browser shares cookies between a host's ports, and each run has its own token."""
    return f"throughput-{request.host.rpartition(':')[2]}"


class _Page(RequestHandler):
    def get(self) -> None:
        page = Path(dask.config.get("temporary-directory"), LIVE_PAGE)
        if token := self.get_query_argument("token", None):
            self.set_cookie(_cookie_name(self.request), token, httponly=True, samesite="Strict")
        self.set_header("Cache-Control", "no-store")
        self.write(page.read_bytes() if page.exists() else _STARTING)


routes: list[tuple[Any, ...]] = [(r"/throughput/?", _Page, {})]
