"""Messages between the workers and the driver. It imports little, since a Ray actor holds the channel."""

from collections.abc import Callable
from typing import Literal, NamedTuple

from raywake.errors import RaywakeError

POLL_SECONDS = 0.5  # how often rank 0 posts its events, and the driver collects them


class Progress(NamedTuple):
    step: int
    steps: int
    metrics: dict[str, float]


class EvalProgress(NamedTuple):
    """How far a long evaluation has come."""

    what: str
    samples: int
    share: float


class Message(NamedTuple):
    text: str
    warning: bool = False


class LogLine(NamedTuple):
    """Text for the run's log. The driver redacts secrets in it, which Ray would not do for a print."""

    text: str


# How far a worker has come. It is "building" from when it has reached the others until its loop begins.
Stage = Literal["starting", "connecting", "building", "training"]
FaultKind = Literal["setup", "peer", "gpu", "memory", "stale"]


class Fault(NamedTuple):
    """An error that the run can go on from, or that is not the job's.

    Its kind is "setup" for one in setting up NCCL or gloo, "peer" for a lost process, "gpu" for a failing
    GPU, "memory" for a step that is to be taken in smaller parts, and "stale" for a task that fails when it
    is set up again in the same process.
    """

    kind: FaultKind
    where: str  # the worker and its host
    text: str

    def __str__(self) -> str:
        return f"The error of {self.where}: {self.text}."


Event = Progress | EvalProgress | Message | LogLine | RaywakeError
Emit = Callable[[Event], None]


class Outcome(NamedTuple):
    """What rank 0 returns."""

    finished: bool
    test: dict[str, float] | None = None  # the best checkpoint's test scores, and its "step"
    stop_reason: str | None = None  # if patience or the task has ended the run


class Heartbeat(NamedTuple):
    """A worker's sign of life, from a thread beside its loop."""

    rank: int
    node: str  # Ray's id
    host: str
    collectives: int  # how many it has begun
    where: str  # the line that its loop is on
    stage: Stage = "starting"
    is_saving: bool = False  # whether its loop is writing a checkpoint, or waiting for one
    generation: int = -1  # of the group that it is in


class WorkerStatus(NamedTuple):
    heartbeat: Heartbeat
    silent: float  # seconds since it came
    still: float  # seconds since its stage or its count of collectives changed
