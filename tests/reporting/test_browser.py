"""The live page and the report of a real run, in Chromium."""

import shutil

import pytest
from support.running import experiment, function, started, write

CHROMIUM = shutil.which("chromium") or shutil.which("chromium-browser")
pytestmark = pytest.mark.skipif(not CHROMIUM, reason="needs Chromium")
QUIET = ["--disable-background-networking", "--disable-component-update", "--disable-quic"]


@pytest.fixture
def page():
    from playwright.sync_api import sync_playwright

    with sync_playwright() as playwright:
        browser = playwright.chromium.launch(executable_path=CHROMIUM, args=QUIET)
        page = browser.new_page()
        page.errors, page.asked = [], []
        page.on(
            "console", lambda message: message.type == "error" and page.errors.append(message.text)
        )
        page.on("pageerror", lambda error: page.errors.append(str(error)))
        page.on("request", lambda request: page.asked.append(request.url))
        yield page
        browser.close()


def test_the_live_page_updates_itself_and_the_report_needs_no_network(tmp_path, page):
    gate = tmp_path / "gate"
    document = experiment(function("wait_at_gate", gate=str(gate)), {"workers": 2}, repeats=3)
    arguments = ["grid", write(tmp_path, document), "--out", "run", "--dashboard", "127.0.0.1:0"]
    with started(tmp_path, *arguments) as command:
        link = command.process.stdout.readline().split()[1]
        page.goto(link)
        page.get_by_text("Measuring 1x1.").wait_for()
        assert page.locator("table").count() == 0
        gate.write_text("0")
        page.get_by_role("cell", name="1x1").wait_for()
        page.get_by_text("Measuring 2x1.").wait_for()
        assert page.request.get(link.partition("/throughput")[0] + "/status").ok  # By its cookie.
        assert all(url == link for url in page.asked)
        page.goto("about:blank")
        gate.write_text("1")
        assert command.process.wait(120) == 0

    page.asked.clear()
    report = (tmp_path / "run/report.html").as_uri()
    page.goto(report)
    assert page.locator(".answer").inner_text().startswith("The best layout is 2x1")
    assert page.locator("figure svg").count() >= 2
    for width in (1200, 360):
        page.set_viewport_size({"width": width, "height": 800})
        assert page.evaluate("document.documentElement.scrollWidth") <= width
    assert (page.errors, page.asked) == ([], [report])


def test_dasks_charts_open_from_a_sweeps_link(tmp_path, page):
    gate = tmp_path / "gate"
    document = {"workload": function("wait_at_gate", gate=str(gate)), "sweep": {"models": 2}}
    arguments = ["sweep", write(tmp_path, document), "--dashboard", "127.0.0.1:0"]
    with started(tmp_path, *arguments) as command:
        link = command.process.stdout.readline().split()[1]
        page.goto(link)
        page.goto(link.partition("/throughput")[0] + "/status")
        page.locator("canvas").first.wait_for()
        page.goto("about:blank")
        gate.write_text("1")
        assert command.process.wait(120) == 0
