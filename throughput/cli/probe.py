"""`throughput probe`."""

import click

from throughput.cli.options import json_option, scheduler_option
from throughput.cli.output import DONE, FAILED, show
from throughput.errors import located


@click.command()
@click.option("--sizes", metavar="1MiB,64MiB", default="", help="Each process's working sets.")
@click.option(
    "--processes", metavar="1,2", default="", help="Process counts; cores and cpus work too."
)
@scheduler_option
@json_option
def probe(sizes: str, processes: str, scheduler: str | None, as_json: bool) -> int:
    """Describe this machine, and measure its memory bandwidth.

    By default the sizes run from inside the caches to far beyond them, and the counts from one
    process to one for each CPU. On a cluster it does so for every host, and also measures
    transfers between workers.
    """
    from throughput.api.measure import probe_machines
    from throughput.cli.progress import watching
    from throughput.reporting.probe_report import probe_report
    from throughput.units import parse_bytes

    with located("--sizes"):
        size_list = [parse_bytes(each) for each in sizes.split(",") if each.strip()]
    counts = [each for each in processes.split(",") if each.strip()]
    with watching(None, as_json) as observer:
        result = probe_machines(size_list, counts, scheduler, observer)
    show(result, probe_report(result), as_json)
    return FAILED if result.lost_hosts else DONE
