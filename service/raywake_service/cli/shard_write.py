"""`raywake shard write`: starts Ray for a conversion, and shows its progress."""

import os
from contextlib import ExitStack
from functools import partial
from pathlib import Path

from raywake.data.ingest.convert import ConversionPlan
from raywake.events import Message
from raywake_service.console.capture import output_to
from raywake_service.console.progress import Display
from raywake_service.console.signals import StopSignals


def write_shards(plan: ConversionPlan, address: str | None) -> None:
    """Run the plan on the Ray cluster at `address`, or on a local one."""
    from raywake_service.cluster.session import Cluster  # late: it imports torch and Ray

    with ExitStack() as stack:
        signals = stack.enter_context(StopSignals())
        terminal = stack.enter_context(output_to(Path(os.devnull)))
        display = stack.enter_context(Display(terminal))
        cluster = stack.enter_context(Cluster(0, address))
        stack.callback(signals.hold)
        columns = ", ".join(f"{name}={encoding}" for name, encoding in plan.columns.items())
        display.show(Message(f"Columns: {columns}"))
        display.waiting("Starting Ray")
        cluster.start()
        plan.write(partial(display.counted, "Writing shards"))
