"""Takes possible secrets out of what goes into pages and tables, which people send on.

Those are a command's arguments, the text parameters of the user's own code, and whatever that code
prints or puts in an error. The terminal and the run's raw files keep them all.
"""

import re
from pathlib import PureWindowsPath
from typing import Any

from msgspec.structs import replace

from throughput.analysis.comparison import Comparison, Unmatched
from throughput.analysis.groups import Group
from throughput.analysis.history import History
from throughput.analysis.hosts import stopped_warnings
from throughput.analysis.results import Row, Summary
from throughput.analysis.sweep import Candidate, SweepSummary
from throughput.analysis.timings import Difference
from throughput.records.experiment import CommandSpec, SklearnSpec, WorkloadSpec, XgboostSpec

HIDDEN = "(hidden)"
_LIBRARY_CLASS = re.compile(r"(sklearn|xgboost|lightgbm|catboost)(\.\w+)+")


def shareable(summary: Summary) -> Summary:
    if not (workload := summary.workload):
        return summary
    layouts = (replace(row, reason=shareable_reason(row, workload)) for row in summary.layouts)
    # Of the warnings, only why a host stopped can hold an error of the user's code.
    stopped = summary.stopped_hosts
    vague = stopped_warnings(dict.fromkeys(stopped, "`throughput report` says why"))
    substitutes = dict(zip(stopped_warnings(stopped), vague, strict=True))
    return replace(
        summary,
        workload=shareable_workload(workload),
        layouts=tuple(layouts),
        warnings=tuple(substitutes.get(warning, warning) for warning in summary.warnings),
        stopped_hosts={},
    )


def shareable_reason(row: Row | Candidate | Group, workload: WorkloadSpec) -> str | None:
    """Of a failure in the user's code, keep how its process ended, or its exception's type."""
    if row.status != "failed" or row.cause == row.reason or _is_library(workload):
        return row.reason
    return f"{row.cause or 'It failed'}; `throughput report` shows its message"


def shareable_sweep(sweep: SweepSummary, workload: WorkloadSpec) -> SweepSummary:
    rows = (replace(row, reason=shareable_reason(row, workload)) for row in sweep.candidates)
    # Of the warnings, only the example of a fit's own can hold a message of the user's code.
    warnings = [text.partition(", such as: ")[0] for text in sweep.warnings]
    shown = sweep.warnings if _is_library(workload) else tuple(warnings)
    groups = tuple(_shareable_group(group, workload) for group in sweep.groups)
    by = sweep.by
    if by and by.all_rows:
        by = replace(by, all_rows=_shareable_group(by.all_rows, workload))
    return replace(sweep, candidates=tuple(rows), warnings=shown, groups=groups, by=by)


def _shareable_group(group: Group, workload: WorkloadSpec) -> Group:
    """A traceback holds lines of code, and the paths of the machine that it ran on."""
    if not group.error:
        return group
    reason = shareable_reason(group, workload)
    return replace(group, error=reason, reason=reason)


def shareable_history(history: History) -> History:
    steps = (replace(step, changes=tuple(map(_hidden, step.changes))) for step in history.steps)
    return replace(history, steps=tuple(steps))


def shareable_comparison(comparison: Comparison) -> Comparison:
    unmatched = map(_shareable_unmatched, comparison.unmatched)
    return replace(
        comparison, work=tuple(map(_hidden, comparison.work)), unmatched=tuple(unmatched)
    )


def _shareable_unmatched(row: Unmatched) -> Unmatched:
    """The reason for a failure may hold a message of the user's code."""
    failed = [side for side, status in (("A", row.a), ("B", row.b)) if status == "failed"]
    if not failed:
        return row
    return replace(row, reason=f"{' and '.join(failed)} failed; `throughput report` says why")


def _hidden(change: Difference) -> Difference:
    if change.key == "workload.argv" or change.key.startswith("workload.params."):
        return replace(change, a=_unless_text(change.a), b=_unless_text(change.b))
    return change


def shareable_workload(spec: WorkloadSpec) -> WorkloadSpec:
    if _is_library(spec):
        return spec
    spec = replace(spec, params={name: _unless_text(value) for name, value in spec.params.items()})
    if isinstance(spec, CommandSpec):
        # A run may be from another system, and a Windows path takes both kinds of slash.
        program = PureWindowsPath(str(spec.argv[0])).name
        return replace(spec, argv=(program, HIDDEN) if spec.argv[1:] else (program,))
    return spec


def _is_library(spec: WorkloadSpec) -> bool:
    if isinstance(spec, SklearnSpec):
        return bool(_LIBRARY_CLASS.fullmatch(spec.estimator))
    return isinstance(spec, XgboostSpec)


def _unless_text(value: Any) -> Any:
    return value if isinstance(value, int | float | None) else HIDDEN
