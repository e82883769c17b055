"""What the driver and a sink's process say to each other. Each message is one line."""

from dataclasses import dataclass
from typing import Any

PROBLEM = "raywake-sink-problem: "  # begins the line that a failing process prints last


@dataclass(frozen=True)
class Order:
    """The first line on the process's standard input."""

    sink: str  # as in `log.sinks`
    sink_class: str  # as module:Class
    run: str  # its URI, which may hold a secret
    config: dict[str, Any]
    rollback: str | None  # stands for the run's last one
    old_attempt: int  # until the history has a later attempt, it may end in steps that were lost
    driver: int  # its process id
    import_path: list[str]


@dataclass(frozen=True)
class Ending:
    """The second line, which comes once the history is complete."""

    status: str
    summary: dict[str, Any]
    test: dict[str, Any] | None  # a row, with its step
