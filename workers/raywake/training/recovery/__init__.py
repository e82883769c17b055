"""Saves the last finished step when a worker dies, or an error ends a step. See docs/recovery.md."""
