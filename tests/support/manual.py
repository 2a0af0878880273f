"""Reads the code blocks of the manual's pages, and runs them as a reader would."""

import os
import re
import signal
import subprocess
import sys
from contextlib import redirect_stdout, suppress
from io import StringIO
from pathlib import Path
from tempfile import TemporaryFile
from typing import NamedTuple

_BLOCK = re.compile(r"(?ms)^(?:<!-- needs: ([^\n]+) -->\n)?```(\w*)\n(.*?)^```$")


class Block(NamedTuple):
    needs: str
    language: str
    code: str

    @property
    def file_name(self):
        match = re.match(r"# ([\w-]+\.(py|toml))\n", self.code)
        return match and match[1]


def blocks_of(text):
    """Leave out the blocks of text, which show what was printed."""
    return [block for block in map(Block._make, _BLOCK.findall(text)) if block.language != "text"]


class Reader:
    """Works in the current folder. Its Python blocks share their variables, as in a notebook."""

    def __init__(self, programs):
        folders = [*programs, Path(sys.executable).parent, os.environ["PATH"]]
        self._env = os.environ | {"PATH": os.pathsep.join(map(str, folders))}
        self._variables, self._groups = {"__name__": "__main__"}, []

    def run(self, block):
        """Return what it printed on stdout."""
        if block.file_name:
            Path(block.file_name).write_text(block.code)
            return ""
        if block.language == "python":
            with redirect_stdout(StringIO()) as printed:
                exec(block.code, self._variables)
            return printed.getvalue()
        assert block.language == "sh", f"a test can't run this block:\n{block.code}"
        # A pipe would stay open for as long as a job in the background runs.
        with TemporaryFile("w+") as output, TemporaryFile("w+") as errors:
            streams = {"stdout": output, "stderr": errors, "start_new_session": True}
            shell = subprocess.Popen(["bash", "-ec", block.code], env=self._env, **streams)
            self._groups.append(shell.pid)
            status = shell.wait(600)
            output.seek(0), errors.seek(0)
            assert status == 0, f"{block.code}\nended with {status}: {errors.read()}"
            return output.read()

    def close(self):
        for group in self._groups:
            with suppress(ProcessLookupError):
                os.killpg(group, signal.SIGKILL)
