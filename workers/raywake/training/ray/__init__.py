"""Runs the training loop as a Ray Train worker."""
