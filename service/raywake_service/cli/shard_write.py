"""`raywake shard write`: runs a conversion on Ray, and shows its progress."""

import os
from contextlib import ExitStack
from functools import partial
from itertools import islice
from pathlib import Path

from raywake.data.ingest.discovery import Inputs
from raywake.data.ingest.ray_read import map_parts
from raywake.data.ingest.ray_write import write_records
from raywake.data.ingest.readers import FIRST_ROWS
from raywake.data.ingest.schema import Conversion
from raywake.events import Message
from raywake.storage.path import StoragePath
from raywake.streaming.mds.packing import ShardEncoder
from raywake.tracebacks import as_raywake_error
from raywake_service.console.capture import output_to
from raywake_service.console.progress import Display
from raywake_service.console.signals import StopSignals


def convert(
    inputs: Inputs, conversion: Conversion, encoder: ShardEncoder, folder: StoragePath, address: str | None
) -> None:
    parts, classes = inputs.parts(), conversion.reader.classes
    total = max(1, sum(source.size for part in parts for source in part))
    # What is wrong with the first rows shows before Ray starts.
    list(islice(conversion.records(encoder, inputs.sources), 1 if inputs.format == "images" else FIRST_ROWS))
    from raywake_service.cluster.session import Cluster  # late: it imports torch and Ray

    with ExitStack() as stack:
        signals = stack.enter_context(StopSignals())
        display = stack.enter_context(Display(stack.enter_context(output_to(Path(os.devnull)))))
        cluster = stack.enter_context(Cluster(0, address))
        stack.callback(signals.hold)
        display.show(
            Message("Columns: " + ", ".join(f"{name}={how}" for name, how in conversion.columns.items()))
        )
        display.waiting("Starting Ray")
        cluster.start()
        try:
            write_records(
                map_parts(parts, partial(conversion.batches, encoder)),
                encoder,
                folder,
                {"classes": classes} if classes else {},
                lambda samples, work: display.counted("Writing shards", samples, work / total),
            )
        except Exception as error:
            raise as_raywake_error(error, "to write shards") from None
