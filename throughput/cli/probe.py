"""`throughput probe`."""

import click

from throughput.cli.options import json_option
from throughput.cli.output import show
from throughput.errors import located


@click.command()
@click.option("--sizes", metavar="1MiB,64MiB", default="", help="Each process's working sets.")
@click.option(
    "--processes", metavar="1,2", default="", help="Process counts; cores and cpus work too."
)
@json_option
def probe(sizes: str, processes: str, as_json: bool) -> None:
    """Describe this machine, and measure its memory bandwidth.

    By default the sizes run from inside the caches to far beyond them, and the counts from one
    process to one for each CPU.
    """
    from throughput.cli.progress import ProgressBar
    from throughput.experiment.counts import resolve_count
    from throughput.machine.topology import this_machine
    from throughput.measurement.probe import run_probe
    from throughput.reporting.probe_report import probe_report
    from throughput.units import parse_bytes

    machine = this_machine()
    with located("--sizes"):
        size_list = [parse_bytes(each) for each in sizes.split(",") if each.strip()]
    with located("--processes"):
        counts = [resolve_count(each, machine) for each in processes.split(",") if each.strip()]
    with ProgressBar() as bar:
        result = run_probe(machine, size_list, counts, bar.advance)
    show(result, probe_report(result), as_json)
