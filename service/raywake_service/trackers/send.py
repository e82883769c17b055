"""`raywake send`: brings trackers up to date with a run that is not training."""

from collections.abc import Sequence

from raywake.errors import InputError, RaywakeError
from raywake.storage.path import StoragePath
from raywake_service.console.progress import print_message
from raywake_service.runs.lock import RunLock
from raywake_service.runs.run import StoredRun
from raywake_service.runs.storage_errors import storage_errors
from raywake_service.trackers.feeds import Feeds
from raywake_service.trackers.sinks import check_sinks


def send_run(location: str, sinks: Sequence[str]) -> list[str]:
    """Returns the names of the sinks, which by default are the run's own."""
    folder = StoragePath.at(location)
    with storage_errors(folder, "RUN"):
        run = StoredRun(folder)
        if run.status == "running":
            raise InputError(f"{run.path} is being trained. Send it once that has ended.")
        names = list(dict.fromkeys(sinks or run.config.log.sinks))
        if not names:
            raise InputError(f"{run.path} has no log.sinks. Name one: mlflow, wandb or my_module:MySink.")
        check_sinks(names, run.record.directory, "SINK" if sinks else "log.sinks")
        with RunLock(folder):
            record = StoredRun(folder).record
            record.refuse_unfinished_rollback(folder)
            with Feeds(folder, names, record.config, record.rollbacks, print_message) as feeds:
                feeds.finish(lambda: True)
    if problems := feeds.problems():
        raise RaywakeError("\n".join(problems))
    return names
