"""The one live display of a run. Where there is no terminal, it prints a line now and then."""

import re
import sys
import time
from collections import deque
from contextlib import suppress
from typing import Self, TextIO

from rich.console import Console, Group, RenderableType
from rich.live import Live
from rich.progress_bar import ProgressBar
from rich.spinner import Spinner
from rich.table import Table
from rich.text import Text

from raywake.events import Emit, EvalProgress, Event, LogLine, Message, Progress
from raywake_service.config.redaction import redact

LINE_SECONDS = 10.0


def clock(seconds: float) -> str:
    minutes, seconds = divmod(round(seconds), 60)
    return (
        f"{minutes // 60}:{minutes % 60:02d}:{seconds:02d}" if minutes >= 60 else f"{minutes}:{seconds:02d}"
    )


def print_message(event: Event) -> None:
    """Show a message where there is no display. Other events are dropped."""
    if isinstance(event, Message):
        print(redact(f"Warning: {event.text}" if event.warning else event.text), file=sys.stderr)


class Display:
    """Messages go to `log` too. Unless `live`, no line is redrawn, so prints and a debugger's prompt stay."""

    def __init__(self, terminal: TextIO, log: TextIO | None = None, live: bool = True) -> None:
        interactive = None if live else False
        self._console = Console(file=terminal, soft_wrap=True, highlight=False, force_interactive=interactive)
        self._log = log
        self._live = Live(
            console=self._console,
            refresh_per_second=4,
            transient=True,
            redirect_stdout=False,
            redirect_stderr=False,
        )
        self._metrics: dict[str, float] = {}
        self._marks: deque[tuple[float, int]] = deque(maxlen=200)  # recent (time, step), for the time left
        self._printed = 0.0
        self.listener: Emit = lambda event: None  # hears each message and each step's metrics

    def __enter__(self) -> Self:
        if self._console.is_interactive:
            self._live.start()
        return self

    def __exit__(self, *error: object) -> None:
        self._live.stop()

    def emit(self, event: Event) -> None:
        if isinstance(event, Progress):
            self.progress(event)
        elif isinstance(event, EvalProgress):
            self.counted(*event)
        elif isinstance(event, Message):
            self.show(event)
        else:
            self.log(event.text if isinstance(event, LogLine) else str(event))

    def log(self, text: str) -> None:
        if self._log is not None:
            with suppress(OSError):  # the disk may be full
                print(redact(text), file=self._log, flush=True)

    def waiting(self, text: str) -> None:
        if self._console.is_interactive:
            self._live.update(Spinner("dots", Text(text)))
        else:
            self.show(Message(text))

    def counted(self, what: str, samples: int, share: float | None = None) -> None:
        """Show the progress of work other than training. `share` is the part that is done, if known."""
        text = f"{what}: {samples:,} samples" + (f", {share:.0%}" if share is not None else "")
        now = time.monotonic()
        if self._console.is_interactive:
            line = Table.grid(padding=(0, 2))
            line.add_row(ProgressBar(None if share is None else 1, share or 0, width=40), Text(text))
            self._live.update(line)
        elif now - self._printed > LINE_SECONDS or share == 1:
            self._printed = now
            self._console.print(Text(text))

    def show(self, message: Message) -> None:
        self.log(message.text)
        text = redact(message.text)
        self._console.print(Text(f"Warning: {text}", "yellow") if message.warning else Text(text))
        self.listener(message)

    def progress(self, event: Progress) -> None:
        self.listener(event)
        now = time.monotonic()
        self._metrics |= event.metrics
        if not event.metrics:  # the workers have just started
            self._marks.clear()
            self._live.update(Spinner("dots", Text("Running the first steps")))
            return
        self._marks.append((now, event.step))
        head, tail = f"step {event.step}/{event.steps}", self._figures(event)
        scores = "  ".join(f"{name} {value:.4f}" for name, value in self._scores()[:4])
        if self._console.is_interactive:
            self._live.update(self._panel(event, head, tail, scores))
        elif "train/steps_per_s" in event.metrics and (
            now - self._printed > LINE_SECONDS or event.step == event.steps
        ):
            self._printed = now
            self._console.print(Text(f"{head}  {tail}"))

    def _scores(self) -> list[tuple[str, float]]:
        """The same score of each set of weights side by side, since only the first few are shown."""
        scores = [(name, value) for name, value in self._metrics.items() if not name.startswith("train/")]
        order = list(dict.fromkeys(name.split("/", 2)[-1] for name, _ in scores))
        return sorted(scores, key=lambda item: order.index(item[0].split("/", 2)[-1]))

    def _figures(self, event: Progress) -> str:
        phases = [name.split("/")[1] for name in self._metrics if re.fullmatch(r"train/[\w-]+/loss", name)]
        forms = {
            **{f"train/{phase}/loss": f"{phase} loss {{:.4f}}" for phase in phases},
            "train/loss": "loss {:.4f}",
            "train/lr": "lr {:.2e}",
            "train/samples_per_s": "{:,.0f} samples/s",
            "train/tokens_per_s": "{:,.0f} tokens/s",
        }
        parts = [form.format(self._metrics[name]) for name, form in forms.items() if name in self._metrics]
        (first_time, first_step), (now, _) = self._marks[0], self._marks[-1]
        rate = self._metrics.get("train/steps_per_s")
        if now - first_time > 2 and event.step > first_step:  # this rate includes validation and saving
            rate = (event.step - first_step) / (now - first_time)
        return "  ".join(parts + ([f"{clock(max(0, event.steps - event.step) / rate)} left"] if rate else []))

    @staticmethod
    def _panel(event: Progress, head: str, tail: str, scores: str) -> RenderableType:
        top = Table.grid(padding=(0, 2))
        top.add_row(Text(head, "bold"), ProgressBar(event.steps, event.step, width=40))
        return Group(top, Text(tail), Text(scores, "dim", overflow="ellipsis", no_wrap=True))
