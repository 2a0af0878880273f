"""Frozen records: what a run stores, and what the layers hand to each other."""
