"""A trial as Ray Tune runs it: an ordinary run, in an actor that goes on to the next trial."""

import math
import os
import signal
import threading
from contextlib import AbstractContextManager, suppress
from functools import partial
from queue import Empty, SimpleQueue
from typing import Any, NamedTuple

from ray import tune

from raywake.config.schema import Config
from raywake.errors import RaywakeError
from raywake.events import Event, Message, Outcome, Progress
from raywake.job import Job
from raywake.tracebacks import as_raywake_error
from raywake_service.config.redaction import redact
from raywake_service.console.progress import Display
from raywake_service.launch.backend import Backend, Driver
from raywake_service.launch.train import choose_backend, launch
from raywake_service.runs.run import Run
from raywake_service.runs.sweep_record import Trial, Validation
from raywake_service.sweep.plan import SweepPlan

NEWS = "news"  # in a result for Tune: a `Validation`, a warning or an `Ending`
ANSWER_SECONDS = 1.0  # Tune can stop a trial only between two calls of `step`


class Ending(NamedTuple):
    score: float | None
    error: str | None = None


class TrialRun(tune.Trainable):
    """The run trains on a thread. After each validation it waits, until Tune asks for more or stops it."""

    def setup(self, config: dict[str, Any], **shared: Any) -> None:
        self._plan: SweepPlan = shared["plan"]
        self._overrides: list[str] = shared["overrides"]
        if os.path.isdir(shared["directory"]):  # else this node has its own copy of a submitted job's files
            os.chdir(shared["directory"])
        self._watch: _Watch | None = None

    def step(self) -> dict[str, Any]:
        if self._watch is None:
            trial = Trial(self.config["number"], dict(self.config["settings"]))
            self._watch = _Watch(self._plan, trial, self._overrides)
        news = self._watch.next()
        return {NEWS: news, "done": isinstance(news, Ending)}

    def reset_config(self, new_config: dict[str, Any]) -> bool:
        self.cleanup()
        return True

    def cleanup(self) -> None:
        if self._watch is not None:
            self._watch.stop()
            self._watch = None


class _Watch:
    """Follows one run."""

    def __init__(self, plan: SweepPlan, trial: Trial, overrides: list[str]) -> None:
        self._news: SimpleQueue[Validation | Message | Ending] = SimpleQueue()
        self._may_go_on, self._is_paused = threading.Semaphore(0), False
        self._driver: Driver | None = None
        self._is_stopping = False
        self._thread = threading.Thread(target=self._run, args=(plan, trial, overrides), daemon=True)
        self._thread.start()

    def next(self) -> Validation | Message | Ending | None:
        if self._is_paused:
            self._may_go_on.release()
        news = None
        with suppress(Empty):
            news = self._news.get(timeout=ANSWER_SECONDS)
        self._is_paused = isinstance(news, Validation)
        return news

    def stop(self) -> None:
        """The run stops as at a signal, with a checkpoint."""
        self._is_stopping = True
        self._pass_on_stop()
        self._may_go_on.release()
        self._thread.join()

    def attach(self, driver: Driver) -> None:
        self._driver = driver
        self._pass_on_stop()

    def _pass_on_stop(self) -> None:
        if self._is_stopping and self._driver is not None:
            self._driver.signals.received = signal.SIGTERM

    def hear(self, monitor: str, event: Event) -> None:
        if isinstance(event, Message) and event.warning:
            self._news.put(event)
        elif isinstance(event, Progress) and monitor in event.metrics and not self._is_stopping:
            score = event.metrics[monitor]
            self._news.put(Validation(event.step, event.steps, score if math.isfinite(score) else None))
            self._may_go_on.acquire()

    def _run(self, plan: SweepPlan, trial: Trial, overrides: list[str]) -> None:
        try:
            config = plan.config_for([*trial.overrides, *overrides], trial.name)
            launch(config, backend=_Watched(choose_backend(config, None), self))
            self._news.put(_ending(config))
        except KeyboardInterrupt:  # which is how a run that was stopped ends
            self._news.put(Ending(None, "It was stopped."))
        except BaseException as error:  # a task may call sys.exit()
            report = error if isinstance(error, RaywakeError) else as_raywake_error(error, "in a trial")
            self._news.put(Ending(None, redact(str(report))))


def _ending(config: Config) -> Ending:
    run = Run(config.run.dir)
    score = run.checkpoint("best").score(config.monitor)
    if score is None and not any(config.monitor in row for row in run.metrics):
        return Ending(None, f"It has no {config.monitor}. A sweep needs a validation split, and eval.every.")
    return Ending(score)


class _Watched:
    """A backend whose validations and warnings go to a `_Watch`."""

    def __init__(self, backend: Backend, watch: _Watch) -> None:
        self._backend, self._watch, self.in_process = backend, watch, backend.in_process

    def scope(self) -> AbstractContextManager[object]:
        return self._backend.scope()

    def check(self, job: Job) -> None:
        self._backend.check(job)

    def start(self, job: Job, display: Display) -> None:
        display.listener = partial(self._watch.hear, job.config.monitor or "")
        self._backend.start(job, display)

    def fit(self, job: Job, driver: Driver) -> Outcome:
        self._watch.attach(driver)
        return self._backend.fit(job, driver)

    def close(self) -> None:
        self._backend.close()
