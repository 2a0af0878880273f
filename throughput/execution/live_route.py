"""The dashboard's `/throughput` route. Dask imports this module for its `routes`."""

from pathlib import Path
from typing import Any

import dask
from distributed.http.utils import RequestHandler

from throughput.execution.dashboard import LIVE_PAGE

_STARTING = (
    '<!doctype html><meta http-equiv="refresh" content="1"><link rel="icon" href="data:,">'
    '<title>throughput</title><p style="font-family: system-ui">Starting the workers…'
)


class _Page(RequestHandler):
    def get(self) -> None:
        page = Path(dask.config.get("temporary-directory"), LIVE_PAGE)
        self.set_header("Cache-Control", "no-store")
        self.write(page.read_bytes() if page.exists() else _STARTING)


routes: list[tuple[Any, ...]] = [(r"/throughput/?", _Page, {})]
