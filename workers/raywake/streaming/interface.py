"""What a format of shards must provide. MDS, Parquet and WebDataset each have a package that does.

A format lists a location's shards in a `Catalog`. Its `Fetcher` (in `cache.download`) makes a shard readable
on this machine, as an `OpenShard`, and its `Decoder` turns that shard's records into samples. The order, the
cache, prefetching and mixing know no more of a format than that.
"""

from collections.abc import Callable, Hashable, Iterable, Iterator, Mapping, Sequence
from typing import TYPE_CHECKING, Any, NamedTuple, Protocol

if TYPE_CHECKING:
    from raywake.streaming.cache.download import Fetcher

Map = Callable[[Callable[[Any], Any], Iterable[Any]], Iterator[Any]]


class Shard(Protocol):
    """A stored position depends on these three, so they must not depend on where the data lies."""

    @property
    def samples(self) -> int: ...

    @property
    def size(self) -> int:
        """Its bytes, uncompressed."""

    @property
    def digest(self) -> str | None:
        """A hash of its contents, as far as they are known without reading it."""


class OpenShard(Protocol):
    @property
    def path(self) -> str:
        """The local file that is mapped."""

    def record(self, row: int) -> Any:
        """A sample, in the form that the format's decoder takes."""


class Decoder(Protocol):
    """Decodes records that have the same columns. Bad ones raise one of `values.UNDECODABLE`.

    Attributes:
        layout: equal for the decoders of one dataset that can stand in for each other.
        has_images: whether any column that it reads is decoded as an image.
    """

    layout: Hashable
    has_images: bool

    def sample(self, record: Any) -> dict[str, Any]:
        """Decode one record. A ValueError names the column."""

    def batch(self, records: Sequence[Any], map_images: Map = map) -> dict[str, Any]:
        """Decode by column: to one array where the values stack, and else to a list."""

    def samples(self, records: Sequence[Any], map_images: Map = map) -> list[dict[str, Any]]:
        """What `sample` gives for each record."""


class Catalog(NamedTuple):
    """The shards of one location that have samples, with a decoder for each.

    Attributes:
        columns: how each stored column is encoded, or its type.
    """

    shards: Sequence[Shard]
    decoders: Sequence[Decoder]
    fetcher: "Fetcher[Any]"
    columns: Mapping[str, str]
    metadata: dict[str, Any]
