"""Records a few training steps with torch's profiler, for `log.profile_step`."""

from collections.abc import Callable
from pathlib import Path
from tempfile import TemporaryDirectory

import torch

from raywake.events import Message
from raywake.storage.path import StoragePath
from raywake.storage.run_layout import TRACES

TRACED_STEPS = 3


class StepProfiler:
    def __init__(self, run: StoragePath, first_step: int | None, emit: Callable[[Message], None]) -> None:
        self._folder, self._first_step, self._emit = run / TRACES, first_step, emit
        self._profile: torch.profiler.profile | None = None

    def before_step(self, step: int) -> None:
        if step == self._first_step:
            self._profile = torch.profiler.profile(record_shapes=True)
            self._profile.start()
        elif self._first_step is not None and step == self._first_step + TRACED_STEPS:
            self.close()

    def close(self) -> None:
        """Store the trace, if one is being recorded."""
        profile, self._profile = self._profile, None
        if profile is None:
            return
        profile.stop()
        name = f"step-{self._first_step:08d}.json"
        with TemporaryDirectory(prefix="raywake-") as staging:
            profile.export_chrome_trace(str(Path(staging, name)))
            self._folder.upload(Path(staging, name), name)
        self._emit(Message(f"The profiler's trace is in {self._folder / name}."))
