"""The live page of real commands, in Chromium."""

import json
import re
import signal
import time
from contextlib import contextmanager

import psutil
import pytest
from support.browser import chromium, needs_chromium, new_page
from support.running import JOBS, eventually, experiment, function, started, write
from support.sweep_cases import table

from throughput.local.viewers import VIEWERS_FILE

pytestmark = [needs_chromium, pytest.mark.slow]


@pytest.fixture(scope="module")
def browser():
    with chromium() as opened:
        yield opened


@pytest.fixture
def page(browser):
    page = new_page(browser)
    yield page
    page.close()
    assert page.errors == []


@contextmanager
def following(page, folder, verb, document, *options, out="run"):
    arguments = [verb, write(folder, document), "--out", out, "--dashboard", "127.0.0.1:0"]
    with started(folder, *arguments, *options) as command:
        command.link = command.process.stdout.readline().split()[1]
        page.goto(command.link)
        try:
            yield command
        except Exception as error:  # A timeout alone does not say which side went wrong.
            error.add_note(f"The command's exit status: {command.process.poll()}")
            error.add_note(f"The page: {page.inner_text('body')}")
            raise


def gated(folder):
    return function("wait_at_gate", gate=str(folder / "gate"))


def test_a_grid_is_followed_through_a_dropped_connection_to_its_answer(tmp_path, page):
    page.set_viewport_size({"width": 390, "height": 800})
    document = experiment(gated(tmp_path), {"workers": 2}, repeats=2)
    with following(page, tmp_path, "grid", document) as command:
        page.get_by_text("Measuring 1x1.").wait_for()
        assert page.locator("table").count() == 0
        clock = page.locator("#clock").inner_text()
        eventually(lambda: page.locator("#clock").inner_text() != clock)

        page.context.set_offline(True)
        page.locator("#offline").wait_for()
        (tmp_path / "gate").write_text("0")
        page.context.set_offline(False)
        page.get_by_text("Measuring 2x1.").wait_for()
        page.locator("#offline").wait_for(state="hidden")

        site = command.link.partition("/throughput")[0]
        asked = {re.sub(r"&wait=[\d-]+$", "&wait=", address) for address in page.asked}
        assert asked == {command.link, f"{command.link}&wait="}
        assert page.request.get(f"{site}/throughput/").ok  # By its cookie.
        link_to_dask = page.get_by_text("Dask's own")
        assert page.request.get(site + link_to_dask.get_attribute("href")).ok
        assert link_to_dask.get_attribute("target") == "_blank"
        stranger = new_page(page.context.browser)
        assert stranger.goto(f"{site}/throughput").status == 403
        assert "link" in stranger.inner_text("body")
        stranger.close()
        workers = eventually(
            lambda: (
                "2x1" in (text := page.request.get(f"{site}/info/main/workers.html").text())
                and text
            )
        )
        assert "proxy/" not in workers

        (tmp_path / "gate").write_text("1")
        page.get_by_text("Finished.").wait_for()
        text = page.locator("main").inner_text()
        assert str(tmp_path / "run/report.html") in text
        assert "The best layout is 2x1" in text
        assert command.process.wait(120) == 0
        assert "So far, and provisional" in command.process.stderr.read()
    assert not page.locator("#offline").is_visible()


def test_a_table_stays_scrolled_and_a_tuning_ends_on_its_answer(tmp_path, page):
    page.set_viewport_size({"width": 390, "height": 800})
    document = experiment(function("nap"), repeats=4)
    with following(page, tmp_path, "tune", document, "--budget", "14s") as command:
        table = page.locator(".scroll").first
        table.evaluate("table => { table.scrollLeft = 40; table.focus(); }")
        page.get_by_text("The best layout is").wait_for()
        assert table.evaluate("t => [t.scrollLeft, t === document.activeElement]") == [40, True]
        assert command.process.wait(120) == 0


@pytest.mark.parametrize(
    ("victim", "number", "words"),
    [
        ("command", signal.SIGINT, "Interrupted."),
        ("supervisor", signal.SIGKILL, "The run failed."),
        ("command", signal.SIGKILL, "There is no answer from the run."),
    ],
)
def test_each_other_ending_is_told(tmp_path, page, victim, number, words):
    document = experiment(gated(tmp_path))
    with following(page, tmp_path, "grid", document, out="my run") as command:
        page.get_by_text("Measuring 1x1.").wait_for()
        target = psutil.Process(command.process.pid)
        (target if victim == "command" else target.children()[0]).send_signal(number)
        page.get_by_text(words).wait_for()
        was_killed = command.process.wait(60) == -9
        assert was_killed or "--out 'my run' --resume" in page.locator("main").inner_text()


def tabs_that_left(command):
    (file,) = command.scratch.glob(f"*/{VIEWERS_FILE}")
    return json.loads(file.read_text())["left"]


@pytest.mark.parametrize("other_tab", ["closed", "open"])
def test_a_busy_tab_gets_the_ending_whatever_another_does(tmp_path, page, other_tab):
    other = new_page(page.context.browser)
    debugger = page.context.new_cdp_session(page)
    debugger.send("Debugger.enable")
    with following(page, tmp_path, "grid", experiment(gated(tmp_path))) as command:
        page.get_by_text("Measuring 1x1.").wait_for()
        with other.expect_response(re.compile("&wait=")):
            other.goto(command.link)
        if other_tab == "closed":
            other.goto("about:blank")
            eventually(lambda: tabs_that_left(command))

        debugger.send("Debugger.pause")
        command.process.send_signal(signal.SIGINT)
        eventually(lambda: not any(command.scratch.iterdir()))
        if other_tab == "open":
            other.get_by_text("Interrupted.").wait_for()
        time.sleep(4)  # Longer than a command waits for a request that it knows nothing of.
        debugger.detach()
        page.get_by_text("Interrupted.").wait_for()
    other.close()


def test_a_sweep_shows_its_best_and_its_failures_and_counts_resumed_work(tmp_path, page):
    workload = function("store_model", faults={"0": "raise"}, seconds=0.3)
    workload["setup"] = workload["fit"].replace("store_model", "count_setups")
    document = {"workload": workload, "sweep": {"models": 10}}
    (tmp_path / "hang").touch()
    with following(page, tmp_path, "sweep", document, "--layout", "1x1") as command:
        page.get_by_text("Training at 1x1").wait_for()
        page.get_by_text("Which is best so far?").wait_for()
        page.get_by_text("1 failed, such as index=0: ValueError").wait_for()
        assert "no such store" not in page.content()
        page.get_by_text("5 of 10 fits done, and 1 failed").wait_for()
        page.get_by_text("60% done").wait_for()
        charts = new_page(page.context.browser)
        charts.goto(command.link.replace("/throughput", "/throughput/"))
        charts.goto(command.link.partition("/throughput")[0] + "/status")
        charts.locator("canvas").first.wait_for()
        charts.close()
        command.process.send_signal(signal.SIGINT)
        page.get_by_text("Interrupted.").wait_for()
        assert command.process.wait(60) == 130

    (tmp_path / "hang").unlink()
    with following(page, tmp_path, "sweep", document, "--layout", "1x1", "--resume") as command:
        page.get_by_text("Finished, with failures.").wait_for()
        assert "The best score is 9.5, with index=9" in page.locator("main").inner_text()
        assert command.process.wait(60) == 1
        assert command.process.stderr.readline().startswith(" 50%  Training at 1x1: 5 of 10")
    assert "ValueError" in (tmp_path / "run/report.html").read_text()


@pytest.mark.parametrize("verb", ["grid", "sweep"])
def test_a_run_whose_models_all_fail_has_failed(tmp_path, page, verb):
    document = experiment(function("fail_if_told")) | {"sweep": {"models": 2}}
    (tmp_path / "fail").touch()
    with following(page, tmp_path, verb, document) as command:
        page.get_by_text("Every model failed.").wait_for()
        assert page.locator("h1 + *").get_attribute("class") == "answer limits"
        assert (tmp_path / "run/report.html").exists()
        assert command.process.wait(60) == 1


HELD_IMPORT = """
import os, time

if os.path.exists("checked"):
    while not os.path.exists("gate"):
        time.sleep(0.05)
    raise ValueError("a bad parameter")
open("checked", "w").close()

def fit(job):
    return 0
"""


@pytest.mark.parametrize(
    ("verb", "words", "status"),
    [
        ("grid", "Interrupted.", 130),
        ("sweep", "Interrupted.", 130),
        ("grid", "The run failed.", 2),
        ("sweep", "The run failed.", 1),
    ],
)
def test_an_ending_before_the_workers_have_started_is_told(tmp_path, page, verb, words, status):
    (tmp_path / "held.py").write_text(HELD_IMPORT)
    if verb == "grid":  # A sweep checks its workload before it prints its link.
        (tmp_path / "checked").touch()
    document = experiment({"kind": "function", "fit": "held.py:fit"}) | {"sweep": {"models": 2}}
    with following(page, tmp_path, verb, document) as command:
        page.get_by_text("0% done.").wait_for()
        if status == 130:
            command.process.send_signal(signal.SIGINT)
        else:
            (tmp_path / "gate").touch()
        page.get_by_text(words).wait_for()
        assert command.process.wait(60) == status
    assert not page.locator("#offline").is_visible()


def test_a_pruned_search_is_followed_through_its_refit(tmp_path, page):
    table().to_csv(tmp_path / "train.csv", index=False)
    document = {
        "data": {"path": "train.csv", "target": "y"},
        "workload": {"kind": "sklearn", "estimator": f"{JOBS.with_name('gated.py')}:GatedTree"},
        "sweep": {"params": {"max_depth": [*range(1, 25)]}, "prune": True},
    }
    with following(page, tmp_path, "sweep", document, "--layout", "1x1") as command:
        page.get_by_text(re.compile(r"[1-9]\d* of 24 candidates pruned")).wait_for()
        assert not page.get_by_text("0% done.", exact=True).count()
        (tmp_path / "last fold").touch()
        page.get_by_text("Training the best candidate on all rows").wait_for()
        later = new_page(page.context.browser)
        later.goto(command.link)
        later.get_by_text("Training the best candidate on all rows").wait_for()
        later.close()
        (tmp_path / "refit").touch()
        page.get_by_text("Finished.").wait_for()
        page.get_by_text("What did sharing and pruning save?").wait_for()
        assert command.process.wait(60) == 0
