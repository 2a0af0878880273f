"""Takes possible secrets out of what goes into pages and tables, which people send on.

Those are a command's arguments, the text parameters of the user's own code, and whatever that code
prints or puts in an error. The terminal and the run's raw files keep them all.
"""

import re
from pathlib import PurePath
from typing import Any

from msgspec.structs import replace

from throughput.analysis.conditions import Difference
from throughput.analysis.history import History
from throughput.analysis.results import Summary
from throughput.records.experiment import CommandSpec, SklearnSpec, WorkloadSpec, XgboostSpec

HIDDEN = "(hidden)"
_LIBRARY_CLASS = re.compile(r"(sklearn|xgboost|lightgbm|catboost)(\.\w+)+")
_OUTPUT = re.compile(r"(?s)(; its output ends|(?<=matches nothing) in): .*")


def shareable(summary: Summary) -> Summary:
    if not (workload := summary.workload):
        return summary
    layouts = (replace(r, reason=shareable_reason(r.reason, workload)) for r in summary.layouts)
    return replace(
        summary,
        workload=_shareable_workload(workload),
        layouts=tuple(layouts),
        warnings=tuple(map(shareable_warning, summary.warnings)),
    )


def shareable_reason(reason: str | None, workload: WorkloadSpec) -> str | None:
    """Keep how a process ended, or an exception's type and place."""
    if reason is None:
        return None
    error = re.fullmatch(r"(?s)(\w+): .*?( \([^\s(]+, line \d+\))?", reason)
    if error and not _is_library(workload) and not isinstance(workload, CommandSpec):
        return f"{error[1]}{error[2] or ''}; `throughput report` shows its message"
    return _OUTPUT.sub("", reason)


def shareable_warning(warning: str) -> str:
    """Of the warnings, only why a host stopped can hold an error of the user's code."""
    return re.sub(
        r"(?s)(Measuring stopped on \S+): .*", r"\1; `throughput report` says why.", warning
    )


def shareable_history(history: History) -> History:
    def hidden(change: Difference) -> Difference:
        if change.key == "workload.argv" or change.key.startswith("workload.params."):
            return replace(change, a=_unless_text(change.a), b=_unless_text(change.b))
        return change

    steps = (replace(step, changes=tuple(map(hidden, step.changes))) for step in history.steps)
    return replace(history, steps=tuple(steps))


def _shareable_workload(spec: WorkloadSpec) -> WorkloadSpec:
    if _is_library(spec):
        return spec
    spec = replace(spec, params={name: _unless_text(value) for name, value in spec.params.items()})
    if isinstance(spec, CommandSpec):
        program = PurePath(str(spec.argv[0])).name
        return replace(spec, argv=(program, HIDDEN) if spec.argv[1:] else (program,))
    return spec


def _is_library(spec: WorkloadSpec) -> bool:
    if isinstance(spec, SklearnSpec):
        return bool(_LIBRARY_CLASS.fullmatch(spec.estimator))
    return isinstance(spec, XgboostSpec)


def _unless_text(value: Any) -> Any:
    return value if isinstance(value, int | float | None) else HIDDEN
