"""Sends a run's stored history to the sinks of `log.sinks`, each from a process of its own."""
