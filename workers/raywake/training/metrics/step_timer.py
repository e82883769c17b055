"""Where the time of a step goes. On a GPU it is the GPU's time, which is noted without waiting for it."""

import time
from collections import deque
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any, Literal, get_args

import torch
from torch import Tensor

Phase = Literal["data", "forward_backward", "exchange", "update", "saving"]


class _HostEvent:
    """What the timer uses of `torch.cuda.Event`, for a CPU."""

    def record(self) -> None:
        self._seconds = time.perf_counter()

    def query(self) -> bool:
        return True

    def synchronize(self) -> None:
        pass

    def elapsed_time(self, later: "_HostEvent") -> float:
        return 1000 * (later._seconds - self._seconds)


class StepTimer:
    def __init__(self, device: torch.device) -> None:
        self._on_gpu = device.type == "cuda"
        self._marks: deque[tuple[Phase | None, Any]] = deque()  # each with the phase that ends at it
        self._milliseconds: dict[Phase | None, float] = dict.fromkeys([None, *get_args(Phase)], 0.0)
        self._steps = 0

    def start_step(self) -> None:
        self._steps += 1
        self._add_up_past_marks()
        self.end(None)

    def end(self, phase: Phase | None) -> None:
        """The time since the last call counts for this phase."""
        event: Any = torch.cuda.Event(enable_timing=True) if self._on_gpu else _HostEvent()
        event.record()
        self._marks.append((phase, event))

    def end_after_backward(self, loss: Tensor, phase: Phase) -> None:
        """End a phase once the loss's gradients are computed, before `backward` waits for their exchange."""
        engine = torch.autograd.Variable._execution_engine
        # Callbacks run in the order in which they were queued, and DDP and FSDP queue theirs later.
        loss.register_hook(lambda _: engine.queue_callback(lambda: self.end(phase)))

    @contextmanager
    def measuring(self, phase: Phase) -> Iterator[None]:
        self.end(None)
        yield
        self.end(phase)

    def read(self) -> dict[str, float]:
        """Each phase's mean for a step since the last call. This waits for a GPU."""
        self._marks[-1][1].synchronize()
        self._add_up_past_marks()
        means = {f"{phase}_ms": self._milliseconds[phase] / self._steps for phase in get_args(Phase)}
        self._milliseconds, self._steps = dict.fromkeys(self._milliseconds, 0.0), 0
        return means

    def _add_up_past_marks(self) -> None:
        while len(self._marks) > 1 and self._marks[1][1].query():
            _, start = self._marks.popleft()
            phase, end = self._marks[0]
            self._milliseconds[phase] += start.elapsed_time(end)
