"""Starts a run, restarts its workers after a failure, and records how it ended."""
