"""Runs tasks: `driver` has `choice` pick a backend, and `dispatcher` feeds it from a source."""
