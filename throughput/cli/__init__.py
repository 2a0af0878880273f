"""The command line: the only place that prints or exits.

Each command imports what it needs when it runs, so that `--help` answers at once.
"""

import os
import sys
from io import TextIOWrapper
from typing import NoReturn, cast

import click

from throughput import garbage
from throughput.cli import experiments, reading
from throughput.cli.interrupts import handle_interrupts
from throughput.cli.output import BAD_INPUT, FAILED, INTERRUPTED, tell
from throughput.errors import InputError, MeasurementError, is_out_of_space, working_folder
from throughput.version import __version__

_COMMANDS = (
    experiments.init,
    experiments.grid,
    experiments.tune,
    experiments.probe,
    experiments.sweep,
    experiments.predict,
    experiments.run,
    reading.report,
    reading.plan,
    reading.import_table,
    reading.compare,
    reading.history,
)


@click.group(commands=_COMMANDS, context_settings={"help_option_names": ["-h", "--help"]})
@click.version_option(__version__, prog_name="throughput")
def commands() -> None:
    """Find how many workers, threads and GPUs train your models fastest."""
    working_folder()  # This raises a plain error if the folder has been deleted.


def main() -> NoReturn:
    """Run the command line and exit. An expected error becomes a message and an exit status."""
    # At its usual rate, garbage collection would slow the large imports.
    garbage.collect_rarely()
    handle_interrupts()
    for stream in (sys.stdout, sys.stderr):  # Windows would give a pipe an encoding without "≤".
        cast(TextIOWrapper, stream).reconfigure(encoding="utf-8", errors=stream.errors)

    try:
        status = commands.main(prog_name="throughput", standalone_mode=False)
        sys.stdout.flush()
        sys.exit(status)
    except OSError as error:
        if not is_out_of_space(error):
            raise
        # Stdout is discarded, or Python would try to write the rest of it again as it ends.
        os.dup2(os.open(os.devnull, os.O_WRONLY), sys.stdout.fileno())
        tell(f"Error: can't write {error.filename or 'the output'}: {error.strerror}")
        sys.exit(FAILED)
    except click.ClickException as error:
        error.show()
        sys.exit(error.exit_code)
    except (InputError, MeasurementError) as error:
        tell(f"Error: {error}", *getattr(error, "__notes__", ()))
        sys.exit(BAD_INPUT if isinstance(error, InputError) else FAILED)
    except (click.Abort, KeyboardInterrupt) as error:
        interrupt = error.__cause__ or error  # Click raises its Abort from the KeyboardInterrupt.
        tell("Interrupted.", *getattr(interrupt, "__notes__", ()))
        sys.exit(INTERRUPTED)
