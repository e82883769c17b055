"""`raywake tune`: check the sweep, take its lock, start Ray, and run the trials that have not ended."""

from contextlib import ExitStack
from dataclasses import replace

from raywake.errors import counted
from raywake.events import Message
from raywake.storage.path import StoragePath
from raywake.storage.run_layout import RECORD
from raywake_service.cluster.nodes import live_nodes
from raywake_service.cluster.on_demand import ray_on_demand
from raywake_service.cluster.session import Cluster
from raywake_service.console.lost_output import output_expendable
from raywake_service.console.progress import print_message
from raywake_service.console.signals import Interrupted, StopSignals
from raywake_service.launch.run_log import logged
from raywake_service.runs.lock import RunLock
from raywake_service.runs.storage_errors import storage_errors
from raywake_service.runs.sweep_record import SweepRecord
from raywake_service.sweep import placement
from raywake_service.sweep.plan import SweepPlan, resumed
from raywake_service.sweep.search import check_installed


def run_sweep(plan: SweepPlan, address: str | None) -> SweepRecord:
    """On the cluster at `address`, or the one that this process is connected to, or a private Ray."""
    check_installed(plan.search)
    folder = StoragePath.for_runs(plan.folder)
    if folder.is_local:  # the trials may run in another directory
        plan = replace(plan, folder=folder.path)
    with ray_on_demand():
        new = plan.new_record(folder)
    with storage_errors(folder):
        resumed(folder, new)  # a refusal leaves no trace
    with StopSignals() as signals, output_expendable(), storage_errors(folder), RunLock(folder) as lock:
        record = resumed(folder, new)
        if changed := [name for name, digest in record.code.items() if new.code.get(name, digest) != digest]:
            problem = f"The task's code has changed since this sweep began: {', '.join(changed)}"
            fix = "Its earlier and later trials may not be comparable. For a new sweep, give another run.dir"
            print_message(Message(f"{problem}. {fix}.", warning=True))
        if len(record.trials) < plan.trials or not all(trial.has_ended for trial in record.trials):
            _run_the_rest(plan, record, folder, address, signals, lock)
    if record.best and not (folder / record.best.name).has(RECORD):
        print_message(
            Message(f"The run of {record.best.name}, the best trial, has been deleted.", warning=True)
        )
    return record


def _run_the_rest(
    plan: SweepPlan,
    record: SweepRecord,
    folder: StoragePath,
    address: str | None,
    signals: StopSignals,
    lock: RunLock,
) -> None:
    workers = plan.config.workers
    with ExitStack() as stack:
        display = stack.enter_context(logged(folder, in_process=False))
        local = placement.on_this_machine(workers, plan.concurrent) if address is None else None
        cluster = stack.enter_context(Cluster(local.cpus if local else 0, address))
        display.waiting("Starting Ray")
        cluster.start()
        from raywake_service.sweep.progress import SweepProgress  # late: importing Ray Tune takes seconds
        from raywake_service.sweep.tuner import run_trials

        is_here = local is not None and cluster.is_private
        place = local if local and is_here else placement.on_a_cluster(workers, plan.concurrent, live_nodes())
        record.workers = place.overrides
        progress = SweepProgress(plan, record, folder, display.emit)
        best = f"the {'highest' if record.mode == 'max' else 'lowest'} {record.monitor}"
        todo = f"{counted(progress.to_run, 'trial')} to run, {place.concurrent} at a time"
        display.show(Message(f"{todo}, by {record.search} search. The best has {best}."))
        display.waiting("Running the trials")

        def stop_requested() -> bool:
            lock.check()
            return signals.received is not None

        signals.patient = True
        try:
            run_trials(plan, progress, place, stop_requested)
        finally:
            signals.hold()
            lock.check()
            progress.stop()
        if signals.received:
            display.show(Message(f"Stopped. The same command resumes {folder}."))
            raise Interrupted(signals.received)
