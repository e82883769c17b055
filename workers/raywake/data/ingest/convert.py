"""Converts input files to shards: `plan_conversion` checks all that it can without Ray, and `write` runs."""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from functools import partial
from itertools import islice

from raywake.data.ingest.discovery import InputFile, Inputs
from raywake.data.ingest.ray_read import map_parts
from raywake.data.ingest.ray_write import write_records
from raywake.data.ingest.schema import Conversion
from raywake.storage.path import StoragePath
from raywake.streaming.destination import open_destination
from raywake.streaming.mds.packing import ShardEncoder
from raywake.tracebacks import as_raywake_error


@dataclass(frozen=True)
class ConversionPlan:
    """What is read, in which parts, how it is encoded, and where the shards go."""

    parts: Sequence[Sequence[InputFile]]
    conversion: Conversion
    encoder: ShardEncoder
    folder: StoragePath

    @property
    def columns(self) -> Mapping[str, str]:
        """The encoding of each column."""
        return self.conversion.columns

    def write(self, progress: Callable[[int, float], None]) -> None:
        """Write the shards on a Ray that is running. `progress` gets the samples and the share done."""
        input_bytes = max(1, sum(source.size for part in self.parts for source in part))
        classes = self.conversion.reader.classes
        try:
            write_records(
                map_parts(self.parts, partial(self.conversion.batches, self.encoder)),
                self.encoder,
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
    conversion = Conversion.of(inputs, columns)
    encoder = ShardEncoder.of(conversion.columns, compression, hashes, size_limit)
    parts = inputs.parts()
    # The first rows are encoded now, so that their errors show before Ray starts.
    list(islice(conversion.records(encoder, inputs.sources), conversion.reader.first_count))
    return ConversionPlan(parts, conversion, encoder, folder)
