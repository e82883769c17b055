"""Finds and reads the files that users give to a task, by path or URI. Needs no torch, Ray or pydantic."""

from raywake.files.class_labels import read_class_names
from raywake.files.finding import IMAGE_SUFFIXES, cache_directory, find_files
from raywake.files.images import read_image
from raywake.files.rows import read_rows
from raywake.files.streams import open_bytes
from raywake.files.text import read_lines, read_pieces, read_text
from raywake.storage.path import StoragePath

__all__ = [
    "IMAGE_SUFFIXES",
    "StoragePath",
    "cache_directory",
    "find_files",
    "open_bytes",
    "read_class_names",
    "read_image",
    "read_lines",
    "read_pieces",
    "read_rows",
    "read_text",
]
