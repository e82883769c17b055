"""Accumulates a run's metrics, and logs them."""
