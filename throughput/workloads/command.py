"""The `command` workload: a program in any language, run without a shell."""

import re
import shutil
import subprocess
from collections.abc import Sequence
from pathlib import Path
from tempfile import TemporaryFile
from typing import IO, TYPE_CHECKING, Any

from throughput.errors import (
    Failure,
    InputError,
    ParameterError,
    ProcessError,
    describe_exit,
    tail,
)
from throughput.records.experiment import CommandSpec
from throughput.workloads.base import (
    NO_THREADS,
    Fit,
    GpuProblems,
    Job,
    Outcome,
    Workload,
    kept_output,
)
from throughput.workloads.placeholders import filled

if TYPE_CHECKING:
    from throughput.data.arrays import Form
    from throughput.data.dataset import Dataset

_BUILT_IN = ("index", "threads", "device")


def names_a_file(program: str) -> bool:
    """Whether a program is given by its path, and is not to be looked for in the PATH."""
    return Path(program).name != program


class Command(Workload):
    def __init__(self, spec: CommandSpec, folder: Path) -> None:
        self._argv, self._folder = [str(argument) for argument in spec.argv], folder
        try:
            self._pattern = re.compile(spec.seconds_pattern) if spec.seconds_pattern else None
        except re.error as error:
            raise InputError(f"seconds_pattern: {error}") from None
        if self._pattern and self._pattern.groups != 1:
            raise InputError("seconds_pattern: it needs one group, as in 'took ([0-9.]+) s'")

    def gpu_problems(self) -> GpuProblems:
        return GpuProblems(streams=NO_THREADS)

    def check(self, jobs: Sequence[Job], sample: "Dataset | None") -> "list[Form]":
        for job in jobs:
            if reserved := next((key for key in _BUILT_IN if key in job.params), None):
                raise ParameterError(reserved, "the layout sets this; remove it")
            program = self._arguments(job, 0)[0]
            if not self._find(program):
                raise InputError(
                    f'argv: "{program}" is not a program that can be run; there is no shell, so '
                    'give each argument on its own, as in ["python", "train.py"]'
                )
        return []

    def prepare(self, job: Job, data: "Dataset | None") -> Fit:
        def fit(index: int) -> Outcome:
            # Files, because a pipe would stay open for as long as any background child lived.
            with TemporaryFile() as out, TemporaryFile() as err:
                try:
                    return self._run(self._arguments(job, index), out, err)
                finally:
                    if (printed := kept_output.get()) is not None:
                        for file in (out, err):
                            file.seek(0)
                            printed.append(file.read())

        return fit

    def _run(self, argv: list[str], out: IO[bytes], err: IO[bytes]) -> Outcome:
        streams: dict[str, Any] = {"stdin": subprocess.DEVNULL, "stdout": out, "stderr": err}
        if status := subprocess.call(
            [self._find(argv[0]) or argv[0], *argv[1:]], cwd=self._folder, **streams
        ):
            cause = f"{argv[0]} {describe_exit(status)}"
            raise ProcessError(Failure.with_output(cause, tail(err) or tail(out)))
        outcome = Outcome()
        if self._pattern:
            found = self._pattern.findall(f"{tail(err, 2**20)}\n{tail(out, 2**20)}")
            try:
                outcome.phases["reported"] = float(found[-1])
            except (IndexError, ValueError):
                problem = f"seconds_pattern matches {'no number' if found else 'nothing'}"
                raise ProcessError(Failure.with_output(problem, tail(out))) from None
        return outcome

    def _find(self, program: str) -> str | None:
        """Windows itself would look beside the real python.exe, and not in this folder."""
        return shutil.which(self._folder.absolute() / program if names_a_file(program) else program)

    def _arguments(self, job: Job, index: int) -> list[str]:
        built_in = {"index": index, "threads": job.threads, "device": job.device}
        return filled(self._argv, built_in | job.params)
