"""Ray Train's controller, changed so that one worker's death does not end the others."""

import asyncio
from collections.abc import Callable, Sequence
from dataclasses import replace
from typing import Any

from ray.train.v2._internal.exceptions import WorkerHealthCheckFailedError, WorkerHealthCheckTimeoutError
from ray.train.v2._internal.execution.controller import TrainController
from ray.train.v2._internal.execution.training_report import _TrainingReport

HEALTH_CHECK_ERRORS = WorkerHealthCheckFailedError, WorkerHealthCheckTimeoutError


def controller_class(on_loss: Callable[[list[int]], None], replaces: bool) -> type:
    """`on_loss` gets the ranks that have died. With `replaces`, new workers then take their places.

    The class is local, and so is pickled whole: the controller then imports nothing of Raywake's for it.
    """

    class Controller(TrainController):
        async def _poll_workers(self) -> Any:
            status = await super()._poll_workers()
            workers = status.worker_statuses
            dead = [rank for rank, error in status.errors.items() if isinstance(error, HEALTH_CHECK_ERRORS)]
            if not dead or any(not workers[rank].running for rank in workers.keys() - dead):
                return status  # once a worker has returned, there is no group to mend
            on_loss(dead)
            if replaces:
                await asyncio.to_thread(self._replace, dead)  # it waits for good if the node has gone
            masked = {rank: replace(workers[rank], running=True, error=None) for rank in dead}
            return replace(status, worker_statuses=workers | masked)

        def _replace(self, ranks: list[int]) -> None:
            """If this fails, the next poll finds the ranks dead again."""
            group = self._worker_group
            create, old = group._create_workers, group.get_workers()
            for rank in ranks:  # or Ray would call on one of them while it replaces another
                group._replica_groups[rank].shutdown()

            def create_in_place(**arguments: Any) -> Any:
                (worker,) = create(**arguments)  # Ray takes it for the only worker on its node
                worker.distributed_context = old[arguments["starting_world_rank"]].distributed_context
                return [worker]

            group._create_workers = create_in_place
            try:
                for rank in ranks:
                    group.replace_replica_group(rank)
            except Exception:
                return
            finally:
                del group._create_workers

        async def register_checkpoints(self, reports: Sequence[tuple[Any, Any]]) -> Exception | None:
            """Add to the checkpoint store those that it lacks, with their metrics. It then prunes once."""
            store = self._checkpoint_manager
            known = {result.checkpoint.path for result in store.best_checkpoint_results}
            store._save_state_and_delete_old_checkpoints = lambda: None
            for checkpoint, metrics in reports:
                if checkpoint.path not in known:
                    store.register_checkpoint(_TrainingReport(checkpoint, metrics, False))
            del store._save_state_and_delete_old_checkpoints
            try:
                if reports:
                    store._save_state_and_delete_old_checkpoints()
            except Exception as error:  # returned, so that it keeps its type
                return error
            return None

    Controller.__name__ = Controller.__qualname__ = (
        TrainController.__name__
    )  # as `ps` and Ray's tools show it
    return Controller
