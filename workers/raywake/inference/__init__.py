"""Puts saved weights to use in one process: evaluation, prediction and export."""
