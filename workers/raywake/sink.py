"""The class that users write to send a run to an experiment tracker."""

from collections.abc import Mapping
from typing import TYPE_CHECKING, Any, Literal

if TYPE_CHECKING:
    from PIL.Image import Image


class Sink:
    """Takes a run's metrics and images. Name a subclass in `log.sinks`, and override what you need.

    It is made without arguments, in a process of its own beside the driver, so its methods may block. If
    one raises, a new process goes on from the last `flush`.
    """

    def open(self, run_id: str, name: str, config: Mapping[str, Any]) -> None:
        """Create the tracker's run, or continue it.

        Args:
            run_id: the same through every resume.
            name: that of the run's directory.
            config: the run's keys by section, without secrets. A resume may have changed some.
        """

    def log_metrics(self, step: int, metrics: Mapping[str, float]) -> None:
        """The steps of each name only rise. One step's metrics may come in several calls."""

    def log_image(self, step: int, name: str, image: "Image") -> None:
        """The steps of each name only rise. The image is in RGB."""

    def flush(self) -> None:
        """Return once the tracker has all that was logged. Raywake then records it as sent."""

    def last_step(self, kind: Literal["metric", "image"], name: str) -> int | None:
        """The last step of that name which the tracker had at `open`, or -1 if it had none.

        With None, Raywake goes by its own record, and a kill can repeat what came after the last `flush`.
        """
        return None

    def finish(self, status: str, summary: Mapping[str, Any]) -> None:
        """The run has ended, though a resume may open it again.

        Args:
            status: "finished", "stopped" or "failed".
            summary: `best_step`, `stop_reason` and `error`, each of which may be None; and the test scores.
        """
