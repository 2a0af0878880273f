"""Windows's Python under Wine: the Windows tests, and runs that go from each system to the other.

`make test-windows` builds that Python and runs these.
"""

import json
import os
import subprocess

import pytest
from support import portable
from support.running import ROOT

ON_TWO_CPUS = "workers_are_pinned or each_copy_a_cpu"


def under_wine(*arguments, cwd=ROOT, on_one_cpu=True):
    """Wine asks its server about every file. On a VM, that takes twice as long from another CPU."""
    command = [ROOT / "tests/testbeds/wine.sh", os.environ["WINE_FOLDER"], "python", *arguments]
    if on_one_cpu:
        command = ["taskset", "--cpu-list", str(min(os.sched_getaffinity(0))), *command]
    done = subprocess.run(command, cwd=cwd, capture_output=True, errors="replace", timeout=1800)
    assert done.returncode == 0, done.stdout
    return done.stdout


def test_the_windows_tests():
    arguments = "-m", "pytest", "-q", "--tb=short", "tests/windows", "-k"
    assert " passed" in under_wine(*arguments, f"not ({ON_TWO_CPUS})")
    assert " passed" in under_wine(*arguments, ON_TWO_CPUS, on_one_cpu=False)


def figures(seen):
    """Leave out the commands to type, which each system quotes in its own way."""
    return {
        "layouts": seen["run"]["layouts"],
        "machine": seen["run"]["machine"],
        "candidates": seen["sweep"]["candidates"],
        "plan": [(plan["layout"], plan["seconds"]) for plan in seen["plan"]["plans"]],
        "predictions": seen["predictions"],
    }


def nearly(expected):
    """Allow for the two systems' `exp` and `log`, which differ in the last digit."""
    if isinstance(expected, dict):
        return {name: nearly(value) for name, value in expected.items()}
    if isinstance(expected, list | tuple):
        return type(expected)(map(nearly, expected))
    if isinstance(expected, float):
        return pytest.approx(expected, rel=1e-9, nan_ok=True)
    return expected


def test_each_system_opens_the_others_runs_and_compare_names_their_differences(tmp_path):
    linux, windows = tmp_path / "linux", tmp_path / "windows"
    portable.make_runs(linux)
    code = f"""
import json, pathlib, sys
sys.path.insert(0, {str(ROOT / "tests")!r})
from support import portable
portable.make_runs(pathlib.Path("windows"))
pathlib.Path("on-windows.json").write_text(json.dumps(portable.opened("linux")))
"""
    (tmp_path / "exchange.py").write_text(code)
    under_wine("exchange.py", cwd=tmp_path)

    at_home = {own: json.loads((own / "seen.json").read_text()) for own in (linux, windows)}
    on_windows = json.loads((tmp_path / "on-windows.json").read_text())
    assert figures(on_windows) == nearly(figures(at_home[linux]))
    assert figures(portable.opened(windows)) == nearly(figures(at_home[windows]))
    scores = (seen["sweep"]["best_score"] for seen in at_home.values())
    assert next(scores) == pytest.approx(next(scores), abs=0.01)

    changes = portable.printed(tmp_path, "compare", "linux/run", "windows/run")["environment"]
    after = {change["key"]: change["b"] for change in changes}
    assert after["OS"].startswith("Windows")
    assert "vcomp" in after["OpenMP runtime"].lower()
    assert ".dll" in after["BLAS library"]
