"""Takes possible secrets out of what goes into pages and tables, which people send on.

Those are a command's arguments, the text parameters of the user's own code, and whatever that code
prints or puts in an error. The terminal and the run's raw files keep them all.

Of a failure, `reason` is the whole message, and `cause` is the part of it that can hold no secret.
A workload is what is trained: a library's model, or the user's own function or command.
"""

import re
from pathlib import PureWindowsPath
from typing import Any

from msgspec.structs import replace

from throughput.analysis.comparison import Comparison, Unmatched
from throughput.analysis.groups import Group
from throughput.analysis.history import History, Step
from throughput.analysis.hosts import stopped_warnings
from throughput.analysis.results import Row, Summary
from throughput.analysis.sweep import Candidate, SweepSummary
from throughput.analysis.timings import Difference
from throughput.records.experiment import CommandSpec, SklearnSpec, WorkloadSpec, XgboostSpec

HIDDEN = "(hidden)"
_LIBRARY_CLASS = re.compile(r"(sklearn|xgboost|lightgbm|catboost)(\.\w+)+")


def shareable(summary: Summary) -> Summary:
    """Return a run's summary without the arguments and error messages that may hold secrets."""
    workload = summary.workload
    if not workload:
        return summary
    layouts = (replace(row, reason=shareable_reason(row, workload)) for row in summary.layouts)

    # Of the warnings, only why a host stopped can hold an error of the user's code.
    full_warnings = stopped_warnings(summary.stopped_hosts)
    safe_reasons = dict.fromkeys(summary.stopped_hosts, "`throughput report` says why")
    substitutes = dict(zip(full_warnings, stopped_warnings(safe_reasons), strict=True))
    return replace(
        summary,
        workload=shareable_workload(workload),
        layouts=tuple(layouts),
        warnings=tuple(substitutes.get(warning, warning) for warning in summary.warnings),
        stopped_hosts={},
    )


def shareable_reason(row: Row | Candidate | Group, workload: WorkloadSpec) -> str | None:
    """Return why a row has no result, without any message from the user's code.

    Of a failure in that code, only how its process ended or its exception's type is kept.
    """
    if row.status != "failed" or row.cause == row.reason or _is_library(workload):
        return row.reason
    return f"{row.cause or 'It failed'}; `throughput report` shows its message"


def shareable_sweep(sweep: SweepSummary, workload: WorkloadSpec) -> SweepSummary:
    """Return a sweep's summary without tracebacks, or any message from the user's code."""
    candidates = tuple(
        replace(row, reason=shareable_reason(row, workload)) for row in sweep.candidates
    )
    warnings = sweep.warnings
    if not _is_library(workload):
        # Only the example that ends a warning about the fits can hold such a message.
        warnings = tuple(warning.partition(", such as: ")[0] for warning in warnings)

    groups = tuple(_shareable_group(group, workload) for group in sweep.groups)
    by = sweep.by
    if by and by.all_rows:
        by = replace(by, all_rows=_shareable_group(by.all_rows, workload))
    return replace(sweep, candidates=candidates, warnings=warnings, groups=groups, by=by)


def _shareable_group(group: Group, workload: WorkloadSpec) -> Group:
    """Return a group with a one-line reason in place of its traceback.

    A traceback holds lines of code, and the paths of the machine that it ran on.
    """
    if not group.error:
        return group
    reason = shareable_reason(group, workload)
    return replace(group, error=reason, reason=reason)


def shareable_history(history: History) -> History:
    """Return a history whose steps and suspects hide the workload's arguments and text parameters.

    A step is a sudden change in time between two runs, and a suspect is a jump that may be noise.
    """
    steps = tuple(_shareable_step(step) for step in history.steps)
    suspects = tuple(_shareable_step(step) for step in history.suspects)
    return replace(history, steps=steps, suspects=suspects)


def _shareable_step(step: Step) -> Step:
    """Hide the secrets in a step's `changes`, which are what else differed between its two runs."""
    changes = tuple(_shareable_difference(change) for change in step.changes)
    return replace(step, changes=changes)


def shareable_comparison(comparison: Comparison) -> Comparison:
    """Return a comparison without the workloads' arguments, text parameters and error messages."""
    work = tuple(_shareable_difference(change) for change in comparison.work)
    unmatched = tuple(_shareable_unmatched(row) for row in comparison.unmatched)
    return replace(comparison, work=work, unmatched=unmatched)


def _shareable_unmatched(row: Unmatched) -> Unmatched:
    """Say only which side failed at a layout, since the reason may come from the user's code."""
    failed = [side for side, status in (("A", row.a), ("B", row.b)) if status == "failed"]
    if not failed:
        return row
    return replace(row, reason=f"{' and '.join(failed)} failed; `throughput report` says why")


def _shareable_difference(change: Difference) -> Difference:
    """Hide both values of a changed command line or parameter, unless they are numbers."""
    if change.key == "workload.argv" or change.key.startswith("workload.params."):
        return replace(change, a=_hidden_unless_number(change.a), b=_hidden_unless_number(change.b))
    return change


def shareable_workload(spec: WorkloadSpec) -> WorkloadSpec:
    """Return a workload with its text parameters and arguments hidden, unless it is a library's."""
    if _is_library(spec):
        return spec
    params = {name: _hidden_unless_number(value) for name, value in spec.params.items()}
    spec = replace(spec, params=params)
    if isinstance(spec, CommandSpec):
        # A run may be from another system, and a Windows path takes both kinds of slash.
        program = PureWindowsPath(str(spec.argv[0])).name
        has_arguments = len(spec.argv) > 1
        return replace(spec, argv=(program, HIDDEN) if has_arguments else (program,))
    return spec


def _is_library(spec: WorkloadSpec) -> bool:
    """Whether a workload is a known library's model, and so runs none of the user's code."""
    if isinstance(spec, SklearnSpec):
        return bool(_LIBRARY_CLASS.fullmatch(spec.estimator))
    return isinstance(spec, XgboostSpec)


def _hidden_unless_number(value: Any) -> Any:
    """Hide a value that could be a secret. A number, a boolean or None is taken to be safe."""
    return value if isinstance(value, int | float | None) else HIDDEN
