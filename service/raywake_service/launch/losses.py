"""Says why workers were lost, and counts the losses against `workers.max_failures`."""

from collections.abc import Sequence
from dataclasses import dataclass

from raywake.errors import RaywakeError
from raywake.events import Fault


@dataclass
class WorkersLost(Exception):
    """The workers have ended through no fault of the job's.

    Attributes:
        advice: for when that keeps happening.
        is_failure: whether it counts against `workers.max_failures`.
        spares_workers: whether the processes that are left can go on.
        saved_step: the step that they have saved since.
    """

    what: str
    advice: str = ""
    is_failure: bool = True
    spares_workers: bool = False
    saved_step: int | None = None

    def with_sequel(self, in_place: bool) -> str:
        origin = f"step {self.saved_step}, which is saved" if self.saved_step else "the last checkpoint"
        return f"{self.what} {'Going on' if in_place else 'Restarting'} from {origin}."


def describe_loss(gone: Sequence[int], faults: Sequence[Fault]) -> WorkersLost:
    """`gone` has the ranks whose processes are known to have ended."""
    first_of = {fault.kind: fault for fault in reversed(faults)}
    if broken := first_of.get("gpu"):
        advice = "Check that node's GPUs with nvidia-smi and dmesg, or take it out of the cluster. "
        return WorkersLost(f"A worker was lost, since its GPU failed. {broken}", advice)
    if stale := first_of.get("stale"):
        return WorkersLost(
            f"The task cannot be set up a second time in one process. {stale}", is_failure=False
        )
    if (halved := first_of.get("memory")) and not gone:
        return WorkersLost(f"{halved.text}.", is_failure=False, spares_workers=True)
    # If a process has ended, the others' errors only follow from that.
    which, first = f" (rank {min(gone)})" if gone else "", f" {faults[0]}" if faults and not gone else ""
    cause = "Workers may be" if gone else "The network may be failing, or processes may be"
    advice = f"{cause} running out of memory. "
    return WorkersLost(f"A worker was lost{which}.{first}", advice, spares_workers=True)


class FailureBudget:
    def __init__(self, limit: int) -> None:
        self._limit, self._failures, self._furthest = limit, 0, 0

    def count(self, loss: WorkersLost, step: int) -> None:
        """Raises if this loss, with the run at that step, is one too many."""
        if step > self._furthest:  # a fault that comes back at the same step is no progress
            self._failures, self._furthest = 0, step
        self._failures += loss.is_failure
        if 0 <= self._limit < self._failures:
            saved = f"Step {loss.saved_step} is saved. " if loss.saved_step else ""
            raise RaywakeError(
                f"{loss.what} That is more failures without progress than workers.max_failures "
                f"({self._limit}) allows. {loss.advice}{saved}The same command resumes."
            ) from None


def last_line(error: BaseException) -> str:
    return (str(error).strip() or type(error).__name__).splitlines()[-1]
