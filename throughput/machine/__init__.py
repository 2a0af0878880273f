"""This machine's CPUs, memory, GPUs and software."""
