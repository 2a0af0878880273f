"""What the benchmarks share: options, pairs, processes, and this machine."""
