"""The `command` workload: a program in any language, run without a shell.

A workload gives each worker process a function to time, which trains the model with a given index.
A `Job` has the parameters, threads and device, which fill placeholders such as {threads} in the
arguments. `seconds_pattern` is the user's regular expression for a time that the program prints.
"""

import re
import shutil
import subprocess
from collections.abc import Sequence
from pathlib import Path
from tempfile import TemporaryFile
from typing import IO, TYPE_CHECKING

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
from throughput.workloads.placeholders import fill_placeholders

if TYPE_CHECKING:
    from throughput.data.arrays import Form
    from throughput.data.dataset import Dataset

# The placeholders that every command has, besides its parameters.
_BUILT_IN = ("index", "threads", "device")
# `seconds_pattern` is looked for in this much of the end of each output.
_SEARCHED_LENGTH = 2**20


def names_a_file(program: str) -> bool:
    """Whether a program is given by its path, and is not to be looked for in the PATH."""
    return Path(program).name != program


class Command(Workload):
    """The workload whose model is one run of a program, started in the experiment's `folder`."""

    def __init__(self, spec: CommandSpec, folder: Path) -> None:
        self._argv = [str(argument) for argument in spec.argv]
        self._folder = folder
        try:
            self._pattern = re.compile(spec.seconds_pattern) if spec.seconds_pattern else None
        except re.error as error:
            raise InputError(f"seconds_pattern: {error}") from None
        if self._pattern and self._pattern.groups != 1:
            raise InputError("seconds_pattern: it needs one group, as in 'took ([0-9.]+) s'")

    def gpu_problems(self) -> GpuProblems:
        """Rule out streams, which are several models on one GPU as threads of one process."""
        return GpuProblems(streams=NO_THREADS)

    def check(self, jobs: Sequence[Job], sample: "Dataset | None") -> "list[Form]":
        """Refuse a program that can't be found, and a parameter named as a built-in placeholder.

        A program reads its own data, so `sample` is unused, and no conversion of it is returned.
        """
        for job in jobs:
            for reserved in _BUILT_IN:
                if reserved in job.params:
                    raise ParameterError(reserved, "the layout sets this; remove it")
            program = self._arguments(job, 0)[0]
            if not self._find_program(program):
                raise InputError(
                    f'argv: "{program}" is not a program that can be run; there is no shell, so '
                    'give each argument on its own, as in ["python", "train.py"]'
                )
        return []

    def prepare(self, job: Job, data: "Dataset | None") -> Fit:
        """Return a function that runs the program once, and keeps its output if that is wanted."""

        def fit(index: int) -> Outcome:
            # Files, because a pipe would stay open for as long as any background child lived.
            with TemporaryFile() as out, TemporaryFile() as err:
                try:
                    return self._run(self._arguments(job, index), out, err)
                finally:
                    # A list if the caller wants the output, and None if the run is only timed.
                    printed = kept_output.get()
                    if printed is not None:
                        for file in (out, err):
                            file.seek(0)
                            printed.append(file.read())

        return fit

    def _run(self, argv: list[str], out: IO[bytes], err: IO[bytes]) -> Outcome:
        """Run the program with its output going to two files, and raise if it fails.

        With a `seconds_pattern`, the last time that it printed becomes the phase "reported".
        """
        program = self._find_program(argv[0]) or argv[0]
        status = subprocess.call(
            [program, *argv[1:]], cwd=self._folder, stdin=subprocess.DEVNULL, stdout=out, stderr=err
        )
        if status:
            cause = f"{argv[0]} {describe_exit(status)}"
            raise ProcessError(Failure.with_output(cause, tail(err) or tail(out)))

        outcome = Outcome()
        if self._pattern:
            printed = f"{tail(err, _SEARCHED_LENGTH)}\n{tail(out, _SEARCHED_LENGTH)}"
            matches = self._pattern.findall(printed)
            try:
                outcome.phases["reported"] = float(matches[-1])
            except (IndexError, ValueError):
                problem = f"seconds_pattern matches {'no number' if matches else 'nothing'}"
                raise ProcessError(Failure.with_output(problem, tail(out))) from None
        return outcome

    def _find_program(self, program: str) -> str | None:
        """Return a program's path, from the experiment's folder or the PATH, or else None.

        Windows itself would look beside the real python.exe, and not in this folder.
        """
        if names_a_file(program):
            return shutil.which(self._folder.absolute() / program)
        return shutil.which(program)

    def _arguments(self, job: Job, index: int) -> list[str]:
        """Return the command for the model with this index, with its placeholders filled in."""
        built_in = {"index": index, "threads": job.threads, "device": job.device}
        return fill_placeholders(self._argv, built_in | job.params)
