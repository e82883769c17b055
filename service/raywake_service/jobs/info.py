"""What is known of a job."""

import re
from dataclasses import dataclass
from datetime import datetime
from typing import Literal

NAME = re.compile(r"[A-Za-z0-9][A-Za-z0-9_.-]{0,99}")  # of a job, and of a run that the service starts
Status = Literal["pending", "running", "finished", "stopped", "failed"]


@dataclass(frozen=True)
class JobInfo:
    """A job as it stood when this was fetched.

    Attributes:
        run: its `run.dir`, which `Run` opens.
        exit_status: None until it has ended; then as for `raywake train`, and 143 if it was stopped.
        message: why it failed, if its log does not say.
    """

    id: str
    status: Status
    run: str | None
    started: datetime | None
    ended: datetime | None
    exit_status: int | None
    message: str | None
