"""`python -m throughput`."""

from throughput.cli import main

main()
