"""What has happened on the shadow GPU, in which step, and at which line."""

from dataclasses import dataclass, field
from typing import NamedTuple


class Event(NamedTuple):
    kind: str  # fault, sync, upload, download, launch, nccl or gloo
    what: str
    where: str
    step: int

    def __str__(self):
        return f"{self.where}: {self.kind}, {self.what}"


@dataclass
class Log:
    events: list[Event] = field(default_factory=list)
    step: int = 0
    ranks: list["Log"] = field(default_factory=list)  # of the other processes that a test has started

    def of(self, kind, step=None):
        return [event for event in self.events if event.kind == kind and step in (None, event.step)]
