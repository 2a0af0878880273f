"""Readers of the hardware, its limits and its counters. Those of files take a root folder."""
