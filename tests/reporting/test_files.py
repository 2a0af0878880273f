"""The files of a report."""

import csv
from html.parser import HTMLParser

import pytest
from markdown_it import MarkdownIt
from support.machines import machine
from support.simulation import World, stored

import throughput
from throughput.analysis.history import history_of, tracks_of
from throughput.api.changes import timed_runs
from throughput.records.trial import COPIES, MEMORY_LOAD
from throughput.reporting import plots
from throughput.reporting.document import Paragraph
from throughput.reporting.files import render_html, render_markdown, write_files
from throughput.reporting.history_report import history_report
from throughput.reporting.terminal import render

HOSTILE = "<script>alert(1)</script> | [a](http://b) *c* $x^$ `d`\x1b[2J"


class Page(HTMLParser):
    def __init__(self, html):
        super().__init__()
        self.tags, self.text = [], ""
        self.feed(html)

    def handle_starttag(self, tag, attributes):
        self.tags.append(tag)

    def handle_data(self, data):
        self.text += data


def test_users_text_stays_text(tmp_path):
    blocks = [{"workers": [2, 4], "env": {"A": HOSTILE}, "params": {"p": HOSTILE}}]
    world = World(machine(4), beside={COPIES: 1.1})
    run = stored(tmp_path / "$x^$ <b>", world, blocks, label=HOSTILE)
    run._write_reports()
    throughput.plan(run, 100, deadline=20, price=1, out=run.path)
    markdown = MarkdownIt("commonmark").enable("table")
    for stem in ("report", "capacity"):
        pages = [(run.path / f"{stem}.{suffix}").read_text() for suffix in ("html", "md")]
        for page in (Page(pages[0]), Page(markdown.render(pages[1]))):
            assert not {"script", "a", "em", "b"} & set(page.tags)
            assert HOSTILE.replace("\x1b", r"\x1b") in page.text
        assert "svg" in Page(pages[0]).tags
        assert "http://www" not in pages[0]
    assert "\x1b" not in str(run)


def test_a_command_in_a_sentence_is_set_as_code_and_the_rest_is_escaped():
    page = render_html("title", [Paragraph("Run `throughput grid` on <b> & `<i>`.")], {})
    assert "<p>Run <code>throughput grid</code> on &lt;b&gt; &amp; `&lt;i&gt;`.</p>" in page
    blocks = [Paragraph('Run `tune`. Columns "`grid`" and `price` are text.')]
    assert render_html("title", blocks, {}).count("<code>") == 1
    assert 'Run `tune`. Columns "\\`grid\\`" and \\`price\\`' in render_markdown(
        "title", blocks, {}
    )


def test_a_csv_holds_no_formula_but_keeps_negative_numbers(tmp_path):
    row = {"a": "=1+1", "b": " @SUM(A1)", "c": "-x", "d": -1.5, "e": None}
    write_files(tmp_path, "page", "title", [], ("t.csv", [row]))
    assert list(csv.reader((tmp_path / "t.csv").open()))[1] == [
        "'=1+1",
        "' @SUM(A1)",
        "'-x",
        "-1.5",
        "",
    ]


def test_a_report_puts_the_answer_first_and_leaves_out_what_has_no_data(tmp_path):
    beside = {COPIES: 1.6, MEMORY_LOAD: 1.6}
    world = World(machine(8, gpus=1), beside=beside, bandwidth_processes=4)
    full = stored(tmp_path / "full", world, [{"workers": [1, 8], "threads": [1, 2]}, {"gpus": 1}])
    bare = stored(tmp_path / "bare", World(machine(1)), [{}])
    texts = [
        Page(run._write_reports().read_text().partition("<main>")[2]).text for run in (full, bare)
    ]
    sections = [
        "Boost against workers",
        "Boost against threads",
        "procs /GPU",
        "What memory gives",
    ]
    for section in (*sections, "Rate against latency", "Oversubscription"):
        assert section in texts[0]
    assert not any(section in texts[1] for section in sections)
    assert all(text.split()[1:3] == ["Which", "layout"] for text in texts)
    assert not list(bare.path.glob("charts/*"))


def test_impossible_values_are_called_damage(tmp_path):
    trials = stored(tmp_path, World(machine(2)), [{}]).path / "trials.jsonl"
    trials.write_text(trials.read_text().replace('"finished":2', '"finished":0'))
    with pytest.raises(throughput.InputError, match="the run is damaged"):
        throughput.load(tmp_path)


def test_the_best_layout_is_on_its_chart_and_each_setting_has_its_own_label(tmp_path):
    world = World(machine(64), serial_share=0.9, timings={"2x8": 0.01})
    counts = [1, 2, 3, 4, 5, 6, 7, 8]
    blocks = [{"workers": counts, "threads": counts}, {"workers": 2, "env": {"A": ["x", "y"]}}]
    summary = stored(tmp_path, world, blocks, repeats=1)._summary
    by_workers, by_threads = plots.boost_plots(summary, summary.layouts)
    assert "8 threads" in [series.name for series in by_workers.series]
    assert "2 workers" in [series.name for series in by_threads.series]
    (latencies,) = plots.rate_against_latency(summary.layouts)
    assert {"2x1", "2x1,A=x", "2x1,A=y"} <= {point.label for point in latencies.series[0].points}


def test_a_history_says_that_its_newest_run_failed_and_that_the_method_changed(tmp_path):
    worlds = World(machine(2)), World(machine(2)), World(machine(2), fails=("2x1",))
    for number, world in enumerate(worlds):
        stored(tmp_path / str(number), world, [{"workers": 2}], precision="5%" if number else 0)
    runs = timed_runs(sorted(tmp_path.iterdir()))
    text = " ".join(render(history_report(history_of(runs, tracks_of(runs)))).split())
    assert "The newest run failed or was cut short at 2x1" in text
    assert "The method differs" in text
