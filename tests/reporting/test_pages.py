"""Every kind of stored page, in Chromium: on a desk, on a phone, in the dark and on paper."""

import re

import pytest
from support.browser import chromium, needs_chromium, new_page
from support.pages import write_pages

pytestmark = [needs_chromium, pytest.mark.slow]
SWEEPS = ("sweep", "tied", "with_a_trend", "pruned", "by_store")
NAMES = (
    *("grid", "real", "bandwidth", "sizes", "failed", "fifty"),
    *("plan", "late", "history", "compare", "fifty-compare", "all_failed", *SWEEPS),
)
# A4 less the browser's margins, in CSS pixels.
PAPER_WIDTH = 718
TEXTS_CUT_OFF = """() => [...document.querySelectorAll("figure svg")].flatMap(chart => {
    const frame = chart.getBoundingClientRect();
    return [...chart.querySelectorAll("text")].filter(text => {
        const box = text.getBoundingClientRect();
        return box.left < frame.left - 2 || box.right > frame.right + 2
            || box.top < frame.top - 2 || box.bottom > frame.bottom + 2;
    }).map(text => text.textContent);
})"""
TEXTS_OVERPRINTED = """() => [...document.querySelectorAll("figure svg")].flatMap(chart => {
    const texts = [...chart.querySelectorAll("text")];
    const overlap = (a, b) => Math.min(a.right, b.right) - Math.max(a.left, b.left) > 1
        && Math.min(a.bottom, b.bottom) - Math.max(a.top, b.top) > 0.3 * a.height;
    return texts.flatMap((text, index) => texts.slice(0, index)
        .filter(other => overlap(text.getBoundingClientRect(), other.getBoundingClientRect()))
        .map(other => [text.textContent, other.textContent]));
})"""
COLUMNS_NOT_EXPLAINED = """() => [...document.querySelectorAll(".scroll")].flatMap(table => {
    let next = table.nextElementSibling;
    if (next?.className === "note") next = next.nextElementSibling;
    const explained = [...(next?.querySelectorAll("dt") ?? [])].map(name => name.textContent);
    return [...table.querySelectorAll("th")].map(name => name.textContent)
        .filter(name => !explained.includes(name));
})"""


@pytest.fixture(scope="module")
def opened(tmp_path_factory):
    paths = write_pages(tmp_path_factory.mktemp("pages"))
    with chromium() as browser:
        page = new_page(browser)

        def open_page(name, width=1280, **media):
            page.asked.clear()
            page.emulate_media(**{"media": "screen", "color_scheme": "light"} | media)
            page.set_viewport_size({"width": width, "height": 800})
            page.goto(paths[name].as_uri())
            assert (page.errors, page.asked) == ([], [paths[name].as_uri()])
            return page

        yield open_page


@pytest.mark.parametrize("name", NAMES)
def test_a_page_opens_with_its_answer_and_explains_every_column(opened, name):
    page = opened(name)
    assert "answer" in page.locator("h1 + *").get_attribute("class")
    # Their notes explain these.
    own_names = r"\d+ threads?|\w+ phase|max_depth|eta|rounds|alpha|fit_\w+|seed|subsample|store"
    assert [c for c in page.evaluate(COLUMNS_NOT_EXPLAINED) if not re.fullmatch(own_names, c)] == []


@pytest.mark.parametrize("name", NAMES)
def test_nothing_is_cut_off_on_a_phone_or_on_paper(opened, name):
    page = opened(name, 390)
    page.evaluate("document.querySelectorAll('details').forEach(fold => fold.open = true)")
    assert page.evaluate("document.documentElement.scrollWidth") <= 390
    assert page.evaluate(TEXTS_CUT_OFF) == []
    assert page.evaluate(TEXTS_OVERPRINTED) == []

    page = opened(name, PAPER_WIDTH, media="print")
    for part in page.locator("table, pre").all():
        box = part.bounding_box()
        assert box["height"] > 0
        assert box["x"] + box["width"] <= PAPER_WIDTH


def test_on_a_phone_the_boost_is_in_view_and_the_names_stay_there(opened):
    page = opened("grid", 390)
    table = page.locator(".scroll").first
    boost = table.get_by_role("columnheader", name="boost").bounding_box()
    assert boost["x"] + boost["width"] < 390
    name = table.locator("td").first
    before = name.bounding_box()["x"]
    table.evaluate("table => table.scrollLeft = 300")
    assert name.bounding_box()["x"] == before
    assert "--layout 4x1,pin=false,OMP_WAIT_POLICY=passive" in page.locator("main").inner_text()


@pytest.mark.parametrize(
    ("name", "column"),
    [("plan", "cost"), ("compare", "B÷A"), *((name, "score") for name in SWEEPS)],
)
def test_on_a_phone_the_main_figure_is_in_view(opened, name, column):
    header = opened(name, 390).get_by_role("columnheader", name=column, exact=True).first
    box = header.bounding_box()
    assert box["x"] + box["width"] < 390


@pytest.mark.parametrize("name", ["failed", "all_failed", "late", "history"])
def test_bad_news_has_the_colour_of_bad_news(opened, name):
    assert opened(name).locator("h1 + *").get_attribute("class") == "answer limits"


def test_pages_and_their_charts_follow_dark_mode(opened):
    colours = """() => [getComputedStyle(document.body).backgroundColor,
        ...new Set([...document.querySelectorAll("figure text")]
            .map(t => getComputedStyle(t).fill))]"""
    assert opened("grid").evaluate(colours) == ["rgb(255, 255, 255)", "rgb(31, 41, 51)"]
    dark = opened("grid", color_scheme="dark").evaluate(colours)
    assert dark == ["rgb(20, 24, 29)", "rgb(228, 232, 236)"]


@pytest.mark.parametrize(
    ("name", "words"),
    [
        ("grid", "times as fast as 1x1"),
        ("grid", "But 3x1 failed"),
        ("grid", "The workers of 16x1"),
        ("sizes", "Speed as the data grows"),
        ("failed", "Every layout that was tried failed"),
        ("plan", "an hour for each machine"),
        ("plan", "Does memory bandwidth limit this job?"),
        ("history", "It has become slower at 2x1"),
        ("compare", "times the memory at 2x1"),
        ("sweep", "Score against max_depth"),
    ],
)
def test_a_page_says_it_without_being_unfolded(opened, name, words):
    assert words in opened(name).locator("main").inner_text()
