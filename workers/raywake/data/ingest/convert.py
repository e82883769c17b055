"""Converts input files to shards: `plan_conversion` checks all that it can without Ray, and `write` runs."""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from functools import partial
from itertools import islice

from raywake.data.ingest.discovery import Inputs
from raywake.data.ingest.ray_read import map_parts
from raywake.data.ingest.ray_write import write_records
from raywake.data.ingest.schema import Conversion
from raywake.data.ingest.survey import OnProgress
from raywake.storage.path import StoragePath
from raywake.streaming.destination import open_destination
from raywake.streaming.mds.packing import ShardEncoder
from raywake.tracebacks import as_raywake_error

FIRST_ROWS = 1000  # which are converted before Ray starts


@dataclass(frozen=True)
class ConversionPlan:
    """What is read, how it is encoded, and where the shards go. `columns` are those of the first rows."""

    inputs: Inputs
    options: Sequence[str]
    columns: Mapping[str, str]
    encoder_of: Callable[[Mapping[str, str]], ShardEncoder]
    folder: StoragePath

    def survey(self, progress: OnProgress) -> Conversion:
        """Read all of the input, on Ray if it is running, to choose the columns' encodings."""
        return Conversion.of(self.inputs, self.options, progress)

    def write(self, conversion: Conversion, progress: OnProgress) -> None:
        """Write the shards on a Ray that is running. `progress` gets the samples and the share done."""
        parts = self.inputs.parts()
        input_bytes = max(1, sum(source.size for part in parts for source in part))
        classes = conversion.reader.classes
        encoder = self.encoder_of(conversion.columns)
        try:
            write_records(
                map_parts(parts, partial(conversion.batches, encoder)),
                encoder,
                self.folder,
                {"classes": classes} if classes else {},
                lambda samples, bytes_read: progress(samples, bytes_read / input_bytes),
            )
        except Exception as error:
            raise as_raywake_error(error, "to write shards") from None


def plan_conversion(
    locations: Sequence[str],
    output: str,
    *,
    format: str | None = None,
    columns: Sequence[str] = (),
    compression: str | None = None,
    hashes: Sequence[str] | None = None,
    size_limit: str = "64MB",
    overwrite: bool = False,
) -> ConversionPlan:
    """Find and check the input, and write nothing yet. The arguments are those of `raywake shard write`."""
    folder = open_destination(output, overwrite)
    inputs = Inputs.find(locations, format)
    encoder_of = partial(ShardEncoder.of, compression=compression, hashes=hashes, size_limit=size_limit)
    rows = 1 if inputs.format == "images" else FIRST_ROWS
    start = Conversion.of_start(inputs, columns, rows)
    list(islice(start.records(encoder_of(start.columns), inputs.sources), rows))
    return ConversionPlan(inputs, columns, start.columns, encoder_of, folder)
