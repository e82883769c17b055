"""The backend of `workers.count=0`: the loop runs in the calling process, and Ray is not imported."""

import signal
import sys
from bdb import BdbQuit
from contextlib import AbstractContextManager

from raywake.events import Event, Outcome, Progress
from raywake.job import Job
from raywake.training.in_process import train_in_process
from raywake_service.cluster.on_demand import ray_on_demand
from raywake_service.cluster.scaling_policy import OneMachine
from raywake_service.console.progress import Display
from raywake_service.console.signals import Interrupted
from raywake_service.launch import task_code
from raywake_service.launch.backend import Driver


class InProcess:
    in_process = True

    def scope(self) -> AbstractContextManager[object]:
        return ray_on_demand()

    def check(self, job: Job) -> None:
        OneMachine(job.config.workers)  # refuses a GPU that is not there

    def start(self, job: Job, display: Display) -> None:
        OneMachine(job.config.workers).advise(display.emit)

    def fit(self, job: Job, driver: Driver) -> Outcome:
        def emit(event: Event) -> None:
            if isinstance(event, Progress):
                driver.signals.patient = True  # from here on there are steps to lose
            driver.display.emit(event)

        def stop_requested() -> bool:
            driver.lock.check()
            return driver.stop_requested()

        plan = OneMachine(job.config.workers).chosen
        try:
            return train_in_process(job, bool(plan.bundle["GPU"]), plan.threads, emit, stop_requested)
        except BdbQuit:  # the user has left the debugger
            raise Interrupted(signal.SIGINT) from None
        finally:
            if "ray.data" in sys.modules:
                task_code.note_use_by_ray_data(job)

    def close(self) -> None:
        pass
