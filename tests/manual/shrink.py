"""Makes each experiment in the current folder quick, and runs `throughput` with any arguments."""

import os
import sys
import tomllib
from pathlib import Path

import tomli_w

QUICK = {"repeats": 1, "seconds": 0.05, "models_per_worker": 1, "bandwidth": False}

for path in [*Path().glob("*.toml"), *Path().glob("experiments/*.toml")]:
    document = tomllib.loads(path.read_text())
    if "workload" in document:
        if document.get("data", {}).get("builtin"):
            document["data"] = {"path": str(Path("few.csv").resolve()), "target": "delayed"}
        path.write_text(tomli_w.dumps(document | {"measure": QUICK}))
if sys.argv[1:]:
    # The README's own installation, once it has made one.
    python = ".venv/bin/python" if Path(".venv").exists() else sys.executable
    os.execv(python, [python, "-P", "-m", "throughput", *sys.argv[1:]])
