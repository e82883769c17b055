"""The `raywake` command. Each subcommand imports what it needs, so that `--help` answers at once."""

from raywake_service.cli.app import main

__all__ = ["main"]
