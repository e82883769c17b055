"""Runs in storage: their records, locks and saved weights."""
