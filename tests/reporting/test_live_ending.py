"""Which tabs a command waits for at its end. Plain HTTP requests stand for the tabs."""

import time
from concurrent.futures import ThreadPoolExecutor
from http.client import HTTPConnection
from threading import Event
from unittest.mock import Mock

import pytest

from throughput.local import dashboard as dashboard_module
from throughput.local import viewers
from throughput.local.dashboard import listening


@pytest.fixture
def dashboard(tmp_path, monkeypatch):
    """A dashboard whose supervisor has gone, and which no slow machine makes give up on a tab."""
    monkeypatch.setattr(viewers, "MAX_SILENT_SECONDS", 120)
    monkeypatch.setattr(dashboard_module, "MAX_SILENT_SECONDS", 120)
    with listening("127.0.0.1:0") as dashboard:
        dashboard.publish("running")
        with dashboard.served_from(tmp_path):
            pass
        yield dashboard


def send(dashboard, query):
    connection = HTTPConnection(*dashboard.server.getsockname(), timeout=60)
    connection.request("GET", f"/throughput?token={dashboard.token}{query}")
    return connection


def ask(dashboard, query=""):
    connection = send(dashboard, query)
    text = connection.getresponse().read().decode()
    connection.close()
    return text


def start_ending(dashboard, pool):
    """Start to end the dashboard, and return once it has found a tab to draw the last page for."""
    drawn = Event()

    def draw():
        drawn.set()
        return "ended"

    ending = pool.submit(dashboard.end, draw)
    assert drawn.wait(60)
    return ending


def test_each_tab_is_waited_for_until_it_leaves(dashboard):
    for query in ["", "&wait=first", "", "&wait=second", "", "&wait=closed", "&leave=closed"]:
        ask(dashboard, query)
    send(dashboard, "&wait=second").close()  # Its connection drops.

    with ThreadPoolExecutor(1) as pool:
        ending = start_ending(dashboard, pool)
        assert ask(dashboard, "&wait=first") == "ended"
        ask(dashboard, "&leave=first")
        assert ask(dashboard, "&wait=second") == "ended"
        time.sleep(0.3)
        assert not ending.done()  # That answer may have been lost on its way.
        ask(dashboard, "&leave=second")
        ending.result(60)


def test_a_tab_that_has_only_loaded_the_page_is_waited_for(dashboard):
    assert ask(dashboard) == "running"
    with ThreadPoolExecutor(1) as pool:
        ending = start_ending(dashboard, pool)
        assert ask(dashboard) == "ended"
        ending.result(60)


def test_a_tab_is_remembered_across_a_supervisor(dashboard, tmp_path):
    ask(dashboard, "&wait=tab")
    with dashboard.served_from(tmp_path):
        pass
    with ThreadPoolExecutor(1) as pool:
        ending = start_ending(dashboard, pool)
        assert ask(dashboard, "&wait=tab") == "ended"
        ask(dashboard, "&leave=tab")
        ending.result(60)


def test_no_last_page_is_drawn_for_a_tab_that_has_left(dashboard):
    for query in ["", "&wait=tab", "&leave=tab", "&wait=tab"]:  # The last was sent as it closed.
        ask(dashboard, query)
    draw = Mock(return_value="ended")
    dashboard.end(draw)
    assert not draw.called


def test_no_last_page_is_drawn_for_a_tab_that_has_long_been_silent(dashboard, monkeypatch):
    ask(dashboard, "&wait=tab")
    monkeypatch.setattr(viewers, "MAX_SILENT_SECONDS", 0)
    draw = Mock(return_value="ended")
    dashboard.end(draw)
    assert not draw.called
