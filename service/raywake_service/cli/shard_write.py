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
        display.waiting("Starting Ray")
        cluster.start()
        display.waiting("Finding the columns")
        conversion = plan.survey(partial(display.counted, "Finding the columns"))
        columns = ", ".join(f"{name}={encoding}" for name, encoding in conversion.columns.items())
        display.show(Message(f"Columns: {columns}"))
        for note in conversion.notes:
            display.show(Message(note, warning=True))
        plan.write(conversion, partial(display.counted, "Writing shards"))
