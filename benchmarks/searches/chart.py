"""Draw docs/searches.svg from the first table of docs/performance.md. Run it when that changes."""

from itertools import dropwhile, takewhile

import click

from benchmarks.common.processes import ROOT

DOCS = ROOT / "docs"
OUR_COLUMN = 2
# For each column of the table: its name in the legend, its colour and its marker.
SERIES = {
    OUR_COLUMN: ("throughput", "#0072b2", "o"),
    3: ("dask-ml", "#d55e00", "s"),
}
TICKS = [0.25, 0.5, 1, 2, 3, 4]


@click.command(help=__doc__)
def command():
    import matplotlib as mpl

    *searches, mean = first_table(DOCS / "performance.md")
    searches.sort(key=lambda row: -speed_in(row[OUR_COLUMN]))
    figure = draw([*searches, mean])

    # With no date and no random ids, the same table gives the same file.
    with mpl.rc_context({"svg.fonttype": "none", "svg.hashsalt": "searches"}):
        figure.savefig(DOCS / "searches.svg", metadata={"Date": None, "Creator": None})


def first_table(page):
    """Return the cells of each row of a page's first table, without its head."""
    lines = dropwhile(lambda line: not line.startswith("|"), page.read_text("utf-8").splitlines())
    _head, _rule, *rows = [line.strip("|").split("|") for line in takewhile(str.strip, lines)]
    return [[cell.strip(" *") for cell in row] for row in rows]


def speed_in(cell):
    return float(cell.split()[0])


def draw(rows):
    from matplotlib.figure import Figure

    names = [row[0].split(":")[0] for row in rows]
    figure = Figure(figsize=(8, 4.4), layout="constrained")
    axes = figure.subplots()
    axes.axvline(1, color="#444444", linewidth=1, label="scikit-learn")
    for column, (label, colour, marker) in SERIES.items():
        speeds = [speed_in(row[column]) for row in rows]
        axes.scatter(speeds, names, color=colour, marker=marker, label=label, zorder=9 - column)

    axes.set_xscale("log")
    axes.set_xticks(TICKS, [f"{tick:g}×" for tick in TICKS])
    axes.set_xlabel("Speed ÷ scikit-learn's, on 2 cores (logarithmic; right is faster)")
    axes.minorticks_off()
    axes.invert_yaxis()
    axes.get_yticklabels()[-1].set_fontweight("bold")
    axes.grid(color="#e5e5e5")
    axes.spines[:].set_visible(False)
    axes.tick_params(length=0)
    figure.legend(loc="outside upper center", ncols=3, frameon=False)
    return figure
