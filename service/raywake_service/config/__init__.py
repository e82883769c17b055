"""Composes a config from files and overrides, and keeps its secrets out of what is stored."""
