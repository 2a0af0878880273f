"""Every block of the README and the guides, and the notebook, on small data.

The README's installs the package, so this needs a registry. `make test-manual` runs it.
"""

import json
import shutil
import subprocess
import sys
from contextlib import closing
from pathlib import Path

import pandas as pd
import pytest
from support.manual import Block, Reader, blocks_of
from support.running import ROOT

SHRINK = Path(__file__).with_name("shrink.py")
SMALLER = {
    "20_000": "3_000",
    "500_000": "20_000",
    "--budget 30s": "--budget 5s",
    "--fail-if-slower 5%": "--fail-if-slower 200%",
    "n_trials=30": "n_trials=8",
    "make test": "make --dry-run test",
}
PAGES = ["README.md", *(str(page.relative_to(ROOT)) for page in ROOT.glob("docs/guides/*.md"))]


@pytest.fixture
def reader(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    for name in ("throughput", "experiments", "reports/example-xgb"):
        shutil.copytree(ROOT / name, tmp_path / "checkout" / name)
    for name in ("Makefile", "pyproject.toml", "README.md"):
        shutil.copy(ROOT / name, "checkout")
    # uv is quicker than pip. Unless it is told where, it installs into the tests' own environment.
    monkeypatch.setenv("PIP", f"{sys.executable} -m uv pip")
    monkeypatch.setenv("UV_PYTHON", str(tmp_path / "checkout/.venv/bin/python"))
    monkeypatch.setenv("MLFLOW_TRACKING_URI", (tmp_path / "mlruns").as_uri())
    monkeypatch.setenv("MLFLOW_ALLOW_FILE_STORE", "true")
    monkeypatch.setenv("MLFLOW_DISABLE_TELEMETRY", "true")
    (programs := tmp_path / "bin").mkdir()
    (programs / "throughput").write_text(f'#!/bin/sh\nexec {sys.executable} {SHRINK} "$@"\n')
    (programs / "throughput").chmod(0o700)
    monkeypatch.chdir("checkout")
    flights = pd.read_csv(ROOT / "throughput/data/flights.csv.xz", nrows=3000)
    flights.to_csv("few.csv", index=False)
    subprocess.run([sys.executable, SHRINK], check=True)
    with closing(Reader([programs, Path(".venv/bin").absolute()])) as reader:
        yield reader


def smaller(text):
    for old, new in SMALLER.items():
        text = text.replace(old, new)
    return text


@pytest.mark.parametrize("page", sorted(PAGES))
def test_a_page_can_be_followed(page, reader):
    if page != "README.md":
        shutil.rmtree("throughput")
    blocks = blocks_of(smaller((ROOT / page).read_text()))
    assert "".join(reader.run(block) for block in blocks if not block.needs)
    for block in blocks:
        if block.needs and block.language == "python":
            compile(block.code, page, "exec")


def test_the_notebook_saves_a_model_that_predicts(reader):
    shutil.rmtree("throughput")
    cells = json.loads(Path("experiments/tune-and-save.ipynb").read_text())["cells"]
    sources = ["".join(cell["source"]) for cell in cells if cell["cell_type"] == "code"]
    printed = [reader.run(Block("", "python", smaller(source))) for source in sources]
    assert float(printed[-1].split()[-1]) > 0.55
