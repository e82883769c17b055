"""Tells a file's format from its name."""

import posixpath
import re

from raywake.files.finding import IMAGE_SUFFIXES

COMPRESSED_SUFFIXES = (".gz", ".bz2", ".zst")
FORMATS = {
    "jsonl": (".jsonl", ".ndjson", ".json"),
    "csv": (".csv", ".tsv"),
    "parquet": (".parquet", ".pq"),
    "text": (".txt", ".text"),
    "images": IMAGE_SUFFIXES,
}
# Parquet as pandas' manual names it, with its codec last, and as Hive does, with no suffix.
_OTHER_PARQUET = re.compile(
    r"\.parq$|\.parquet\.(gzip|gz|snappy|zstd|zst|brotli|br|lz4)$|(^|/)\d{6}_\d+(_copy_\d+)?$", re.I
)


def is_compressed(name: str) -> bool:
    return posixpath.splitext(name)[1].lower() in COMPRESSED_SUFFIXES


def suffix_of(name: str) -> str:
    """The suffix in lower case, before any that names a compression."""
    return posixpath.splitext(posixpath.splitext(name)[0] if is_compressed(name) else name)[1].lower()


def format_of(name: str) -> str | None:
    suffix = ".parquet" if _OTHER_PARQUET.search(name) else suffix_of(name)
    return next((format for format, suffixes in FORMATS.items() if suffix in suffixes), None)
