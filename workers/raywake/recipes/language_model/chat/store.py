"""The tokenized chats of some files: as shards in the run, or in memory."""

from array import array
from collections.abc import Callable, Iterable
from dataclasses import dataclass
from typing import Any

import numpy as np
import xxhash
from safetensors import SafetensorError
from safetensors.numpy import load, save

from raywake import InputError
from raywake.files import StoragePath
from raywake.recipes.common import holdout
from raywake.recipes.language_model.chat.answers import Marked, marked
from raywake.recipes.language_model.chat.reading import Chat
from raywake.recipes.language_model.store import SHARD_BYTES
from raywake.streaming import ShardWriter, StreamingDataset

RECORD, FORMAT, VERSION = "chats.json", "raywake.chats", 1
INDEX = "sequences.safetensors"
COLUMNS = {"tokens": "ndarray:uint32", "learned": "ndarray:uint8"}


@dataclass(frozen=True)
class Tokenized:
    """The arrays have an entry for each sequence."""

    samples: Any  # by number, each with `COLUMNS`
    lengths: np.ndarray  # the model's inputs: all tokens but the last
    starts: np.ndarray  # the position of the first token that is learned
    hashes: np.ndarray  # of the chat's identity
    digest: str  # of the tokens and their marks
    chats: int
    longest: str  # where that chat is

    def __getitem__(self, number: int) -> Marked:
        sample = self.samples[number]
        return Marked(sample["tokens"], sample["learned"].astype(bool))


def in_memory(chats: Iterable[Chat], tokenizer: Any) -> Tokenized:
    samples: list[dict[str, np.ndarray]] = []
    index, fields = _tokenize(chats, tokenizer, samples.append)
    return Tokenized(samples, **index, **fields)


def store(location: str, chats: Iterable[Chat], tokenizer: Any) -> Tokenized:
    """Write the shards and their index, and then the record."""
    with ShardWriter(location, COLUMNS, size_limit=SHARD_BYTES) as writer:
        index, fields = _tokenize(chats, tokenizer, writer.write)
    folder = StoragePath.at(location)
    folder.write(INDEX, save(index))
    folder.write_record(RECORD, FORMAT, VERSION, fields)
    return Tokenized(StreamingDataset(location), **index, **fields)


def open_stored(location: str, digest: str) -> Tokenized | None:
    """None if these chats have gone, as when an export's run was deleted or started anew."""
    folder = StoragePath.at(location)
    if not (folder.has(RECORD) and folder.has(INDEX)):
        return None
    record = folder.read_record(RECORD, FORMAT, VERSION)
    if record.get("digest") != digest:
        return None
    try:
        index: dict[str, Any] = load(bytes(folder.read(INDEX)))
    except SafetensorError:
        raise InputError(
            f"{folder / INDEX} is damaged. Delete it, and the chats are tokenized anew."
        ) from None
    fields = {name: record[name] for name in ("digest", "chats", "longest")}
    return Tokenized(StreamingDataset(location), **index, **fields)


def _tokenize(
    chats: Iterable[Chat], tokenizer: Any, write: Callable[[dict[str, np.ndarray]], Any]
) -> tuple[dict[str, Any], dict[str, Any]]:
    """The arrays of a `Tokenized`, and its plain values. Each sample goes to `write`."""
    lengths, starts, hashes = array("q"), array("q"), array("Q")
    digest, count, longest = xxhash.xxh3_128(), 0, (0, "")
    for chat in chats:
        count += 1
        for tokens, learned in marked(chat, tokenizer):
            write({"tokens": tokens, "learned": learned.astype(np.uint8)})
            digest.update(tokens.tobytes() + learned.tobytes())
            lengths.append(len(tokens) - 1)
            starts.append(int(learned.argmax()))
            hashes.append(holdout.hash_of(chat.identity()))
            longest = max(longest, (len(tokens), chat.where), key=lambda pair: pair[0])
    index = {"lengths": np.array(lengths), "starts": np.array(starts), "hashes": np.array(hashes)}
    return index, {"digest": digest.hexdigest(), "chats": count, "longest": longest[1]}
