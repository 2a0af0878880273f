"""`throughput compare`."""

from pathlib import Path

import click

from throughput.cli.options import json_option
from throughput.cli.output import DONE, FAILED, SLOWER, UNPROVEN, show, tell

_PATH = click.Path(path_type=Path)


@click.command()
@click.argument("a", type=_PATH)
@click.argument("b", type=_PATH)
@click.option(
    "--fail-if-slower",
    metavar="5%",
    help="Exit with status 3 if B is surely slower by more than this at any layout, and "
    "with 4 if that is not ruled out.",
)
@click.option(
    "--out",
    metavar="DIR",
    type=_PATH,
    help="Where two experiments' runs go, as a and b.  [default: new ones under reports/]",
)
@json_option
def compare(a: Path, b: Path, fail_if_slower: str | None, out: Path | None, as_json: bool) -> int:
    """Say what changed in speed from A to B, and in the environment.

    A and B are two runs, or two experiment files. Files are measured first, in turn, which shows
    far smaller changes than two separate runs can.
    """
    from throughput.analysis.comparison import USUAL_THRESHOLD, unproven
    from throughput.api import changes
    from throughput.cli.progress import watching
    from throughput.reporting.comparison_report import comparison_report
    from throughput.units import listing

    is_gate = fail_if_slower is not None
    threshold = changes.parse_threshold(fail_if_slower or "") if is_gate else USUAL_THRESHOLD
    with watching(None, as_json) as observer:
        result = changes.compare(a, b, threshold, out, observer)
    show(result, comparison_report(result), as_json)
    if is_gate and any(row.verdict == "slower" for row in result.layouts):
        return SLOWER
    # A gate must not pass for want of anything to look at.
    failed = any({row.a, row.b} & {"failed", "timeout"} for row in result.unmatched)
    measured = not a.is_dir()
    if (is_gate or measured) and (failed or not result.layouts):
        return FAILED
    if is_gate and (doubtful := unproven(result)):
        tell(f"A slowdown of over {fail_if_slower} is not ruled out at {listing(doubtful)}.")
        return UNPROVEN
    return DONE
