"""Draws docs/searches.svg from the first table of docs/performance.md. Run it when that changes."""

from itertools import dropwhile, takewhile
from pathlib import Path

import matplotlib as mpl
from matplotlib.figure import Figure

DOCS = Path(__file__).parents[1] / "docs"
# For each column of the table: its name in the legend, its colour and its marker.
SERIES = {
    2: ("throughput", "#0072b2", "o"),
    3: ("dask-ml", "#d55e00", "s"),
}


def first_table(page):
    lines = dropwhile(lambda line: not line.startswith("|"), page.read_text("utf-8").splitlines())
    rows = [line.strip("|").split("|") for line in takewhile(str.strip, lines)][2:]
    return [[cell.strip(" *") for cell in row] for row in rows]


*searches, mean = first_table(DOCS / "performance.md")
rows = [*sorted(searches, key=lambda row: -float(row[2].split()[0])), mean]
names = [row[0].split(":")[0] for row in rows]

figure = Figure(figsize=(8, 4.4), layout="constrained")
axes = figure.subplots()
axes.axvline(1, color="#444444", linewidth=1, label="scikit-learn")
for column, (label, colour, marker) in SERIES.items():
    speeds = [float(row[column].split()[0]) for row in rows]
    axes.scatter(speeds, names, color=colour, marker=marker, label=label, zorder=9 - column)
axes.set_xscale("log")
axes.set_xticks(ticks := [0.25, 0.5, 1, 2, 3, 4], [f"{tick:g}×" for tick in ticks])
axes.set_xlabel("Speed ÷ scikit-learn's, on 2 cores (logarithmic; right is faster)")
axes.minorticks_off()
axes.invert_yaxis()
axes.get_yticklabels()[-1].set_fontweight("bold")
axes.grid(color="#e5e5e5")
axes.spines[:].set_visible(False)
axes.tick_params(length=0)
figure.legend(loc="outside upper center", ncols=3, frameon=False)
with mpl.rc_context({"svg.fonttype": "none", "svg.hashsalt": "searches"}):
    figure.savefig(DOCS / "searches.svg", metadata={"Date": None, "Creator": None})
