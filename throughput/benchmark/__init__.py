"""Decides which trial comes next, and runs them all."""
