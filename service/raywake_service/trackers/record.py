"""What a run keeps for each sink: which run it is in the tracker, and how far it has been sent."""

import re
import uuid
from dataclasses import asdict, dataclass, field
from typing import Literal

from pydantic import TypeAdapter, ValidationError

from raywake.errors import DamageError
from raywake.storage.path import StoragePath
from raywake.storage.run_layout import FILE_PATTERNS, TRACKERS

FORMAT, VERSION = "raywake.sink", 1
Kind = Literal["metric", "image"]


@dataclass
class SinkRecord:
    run_id: str
    rollback: str | None
    sent: dict[Kind, dict[str, int]] = field(default_factory=dict)  # the last step of each name

    @classmethod
    def open(cls, run: StoragePath, sink: str, rollback: str | None) -> "SinkRecord":
        """A tracker cannot take steps back, so after a rollback the run is a new one there."""
        folder, name = run / TRACKERS, _file_name(sink)
        if folder.has(name):
            try:
                record = TypeAdapter(cls).validate_python(folder.read_record(name, FORMAT, VERSION))
            except (DamageError, ValidationError):
                raise DamageError(f"{folder / name} is damaged. Delete it to send the run anew.") from None
            if record.rollback == rollback:
                return record
        record = cls(uuid.uuid4().hex, rollback)
        record.write(run, sink)  # before the tracker hears of it, so that no kill leaves two runs there
        return record

    def write(self, run: StoragePath, sink: str) -> None:
        (run / TRACKERS).write_record(_file_name(sink), FORMAT, VERSION, asdict(self))


def forget_trackers(run: StoragePath) -> None:
    """From now on, the run is a new one in every tracker."""
    folder = run / TRACKERS
    for name in folder.entries():
        if re.fullmatch(FILE_PATTERNS[TRACKERS], name):
            folder.delete(name)


def _file_name(sink: str) -> str:
    return f"{sink.replace(':', '-')}.sink.json"
