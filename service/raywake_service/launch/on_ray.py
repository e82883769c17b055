"""The backend of Ray Train's workers: on a private Ray on this machine, or on a cluster."""

from contextlib import AbstractContextManager, closing
from importlib import metadata
from pathlib import Path
from tempfile import TemporaryDirectory

from raywake.errors import InputError
from raywake.events import Message, Outcome
from raywake.job import Job
from raywake.training import preflight
from raywake_service.cluster.scaling_policy import OneMachine, ScalingPolicy
from raywake_service.cluster.session import Cluster
from raywake_service.cluster.shared_cluster import SharedCluster
from raywake_service.console.progress import Display
from raywake_service.launch import task_code
from raywake_service.launch.backend import Driver
from raywake_service.ray_internals.versions import untested_warning


class OnRay:
    in_process = False

    def __init__(self, most_workers: int, address: str | None) -> None:
        self._cluster = Cluster(most_workers, address)
        self._scaling_policy: ScalingPolicy
        self._local_workers: int | None = None  # their number, if all are on this machine
        self._pickled_task: bytes | None = None

    def scope(self) -> AbstractContextManager[object]:
        return self._cluster

    def check(self, job: Job) -> None:
        if self._cluster.is_private:
            OneMachine(job.config.workers)  # refuses GPUs that are not there
        if job.given_task is not None:
            self._pickled_task = _pickled(job.given_task)

    def start(self, job: Job, display: Display) -> None:
        if warning := untested_warning(metadata.version("ray")):
            display.show(Message(warning, warning=True))
        if self._cluster.is_private:
            self._cluster.warm_up()
            self._scaling_policy = machine = OneMachine(job.config.workers)
            machine.advise(display.emit)
            self._local_workers = machine.chosen.count
        else:
            self._cluster.start()
            self._scaling_policy = SharedCluster(
                job.config.workers, job.config.data.loader_workers, display.emit
            )

    def fit(self, job: Job, driver: Driver) -> Outcome:
        with TemporaryDirectory(prefix="raywake-") as assets, closing(self._scaling_policy):
            datasets = preflight.ray_datasets(job, Path(assets), self._local_workers, driver.display.counted)
            if datasets or job.config.data.ray_data == "shards":
                task_code.note_use_by_ray_data(job)
            self._cluster.start()
            from raywake_service.launch.supervisor import (
                Supervisor,
            )  # late: importing Ray Train takes seconds

            scratch = self._cluster.scratch
            return Supervisor(job, self._pickled_task, datasets, scratch, self._scaling_policy, driver).fit()

    def close(self) -> None:
        self._cluster.close()


def _pickled(task: type) -> bytes:
    """A class that workers cannot import, with the definitions and variables that it uses."""
    from ray import cloudpickle

    try:
        return cloudpickle.dumps(task)
    except Exception as error:  # pickling runs the code of whatever it meets
        raise InputError(
            f"task: {task.__name__} cannot be sent to the workers, since it uses a variable that cannot be "
            f"pickled: {error}. Make that value in the task's setup(), or set workers.count=0."
        ) from None
