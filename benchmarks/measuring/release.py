"""Time this checkout's HEAD against another COMMIT, in pairs. Below 1, HEAD is quicker.

Each side runs in a fresh clone, with the packages of this interpreter, so install whatever the
other commit needs too. By default that is the last release, and the jobs are grid and sweep.

\b
grid      the main job, `grid experiments/xgb.toml`
sweep     `sweep experiments/sweep.toml`
searches  the eleven everyday searches, and their geometric mean
overhead  each side's own overhead benchmark, on the shortest models

A job may also be any one case of `searches everyday`. Both sides run this checkout's definition of
a search, each with its own classes.
"""

import compileall
import os
import pickle
import re
import sys
from functools import partial
from pathlib import Path
from statistics import geometric_mean
from tempfile import TemporaryDirectory

import click

from benchmarks.common.options import BenchmarkCommand, names_argument, pairs_option
from benchmarks.common.pairs import in_pairs, ratios_of, with_interval
from benchmarks.common.processes import (
    ROOT,
    THROUGHPUT,
    child_command,
    git,
    has_uncommitted_changes,
    run_timed,
)
from benchmarks.common.skipping import skip_benchmark, without_missing
from benchmarks.searches import everyday_cases
from benchmarks.searches.everyday_child import WAYS

EXPERIMENTS = {"grid": "experiments/xgb.toml", "sweep": "experiments/sweep.toml"}
OVERHEAD_PAIRS = 4
# Version 0.2.
LAST_RELEASE = "630ed82"


@click.command(cls=BenchmarkCommand, help=__doc__)
@click.argument("commit", default=LAST_RELEASE)
@names_argument("jobs", [*EXPERIMENTS, "searches", "overhead", *everyday_cases.CASES])
@pairs_option(5)
@click.option(
    "--way",
    type=click.Choice(list(WAYS)),
    default="ours",
    show_default=True,
    help="How both sides run a search, as in `searches everyday`.",
)
def command(commit, jobs, pairs, way):
    head_hash = hash_of("HEAD")
    other_hash = hash_of(commit)
    print(f"HEAD ({head_hash}) against {commit} ({other_hash})")
    if has_uncommitted_changes():
        print("This checkout has uncommitted changes, which are not in the clone of HEAD.")

    with TemporaryDirectory() as folder:
        new = clone(head_hash, Path(folder, "new"))
        old = clone(other_hash, Path(folder, "old"))
        comparison = Comparison(new, old, commit, pairs, Path(folder))
        for job in jobs or EXPERIMENTS:
            if job in EXPERIMENTS:
                comparison.compare(job, partial(experiment_seconds, job))
            elif job == "overhead":
                comparison.compare(job, overhead_ratio, unit="of bare processes' time")
            elif job == "searches":
                comparison.compare_suite(way)
            else:
                comparison.compare_search(job, way)


class Comparison:
    """Measures jobs in two clones, `new` and `old`. It keeps its own files in `folder`."""

    def __init__(self, new, old, commit, pairs, folder):
        self._new = new
        self._old = old
        self._commit = commit
        self._pairs = pairs
        self._data_file = folder / "data.pickle"

        # On the import path, this folder gives our benchmarks without our `throughput`.
        self._benchmarks_only = folder / "benchmarks-only"
        self._benchmarks_only.mkdir()
        (self._benchmarks_only / "benchmarks").symlink_to(ROOT / "benchmarks")

    def compare(self, job, measure, unit="s"):
        """Call `measure(clone)` in pairs. Print new ÷ old, and return each pair's ratio."""
        values = in_pairs(measure, [self._old, self._new], self._pairs)
        ratios = ratios_of(values[self._new], values[self._old])

        new_mean = geometric_mean(values[self._new])
        old_mean = geometric_mean(values[self._old])
        print(
            f"{job}: {new_mean:.3f} against {old_mean:.3f} {unit}; "
            f"÷ {self._commit}: {with_interval(ratios)}"
        )
        return ratios

    def compare_search(self, case, way):
        self._data_file.write_bytes(pickle.dumps(everyday_cases.data_for(case)))
        child = child_command("searches/everyday_child.py", case, way, self._data_file)
        return self.compare(case, lambda clone: run_in(clone, child, self._benchmarks_only).seconds)

    def compare_suite(self, way):
        """The mean's interval is over the pairs: the first pairs of all searches are one value."""
        cases = without_missing(everyday_cases.SUITE_NAMES, everyday_cases.PACKAGES_NEEDED)
        ratios_by_case = [self.compare_search(case, way) for case in cases]
        mean_by_pair = [geometric_mean(ratios) for ratios in zip(*ratios_by_case, strict=True)]
        print(
            f"Geometric mean of {len(cases)} searches, time ÷ {self._commit}: "
            f"{with_interval(mean_by_pair)}"
        )


def hash_of(commit):
    """Resolve a commit here, since a clone has other names for the branches."""
    commit_hash = git("rev-parse", "--short", "--verify", f"{commit}^{{commit}}")
    if commit_hash:
        return commit_hash
    if git("rev-parse", "--is-shallow-repository") == "false":
        raise click.BadParameter(f"there is no commit {commit}", param_hint="COMMIT")
    return skip_benchmark(f"this checkout has no history that reaches {commit}")


def clone(commit_hash, folder):
    """Check a commit out into a new folder, and compile it as installing would."""
    run_timed(["git", "clone", "--quiet", ROOT, folder])
    run_timed(["git", "checkout", "--quiet", "--detach", commit_hash], cwd=folder)
    compileall.compile_dir(folder / "throughput", quiet=1)
    return folder


def run_in(clone, command, *earlier_paths):
    """Time a command in a clone, and have it import that clone's `throughput`."""
    import_path = os.pathsep.join(map(str, [*earlier_paths, clone]))
    return run_timed(command, cwd=clone, env=os.environ | {"PYTHONPATH": import_path})


def experiment_seconds(name, clone):
    return run_in(clone, [*THROUGHPUT, name, EXPERIMENTS[name]]).seconds


def overhead_ratio(clone):
    """Return a clone's seconds per model ÷ bare processes', from its own benchmark."""
    script = clone / "benchmarks/overhead.py"
    if script.exists():  # In commits from before the runner, it is a script with no options.
        text = script.read_text().replace("in SIZES:", "in SIZES[:1]:")
        text = re.sub(r"(?m)^SECONDS, PAIRS = .*", f"SECONDS, PAIRS = 1, {OVERHEAD_PAIRS}", text)
        script.write_text(text)
        arguments = [script]
    else:
        arguments = ["-m", "benchmarks", "measuring", "overhead", "short"]
        arguments += ["--pairs", str(OVERHEAD_PAIRS)]

    output = run_in(clone, [sys.executable, *arguments]).output
    return float(re.search(rb"processes': ([\d.]+)", output)[1])
