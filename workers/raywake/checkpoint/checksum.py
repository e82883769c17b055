"""Tells whether a tensor's values have changed, on its own device and without keeping a copy of it.

torch's version counter cannot tell, since a write through `.data` leaves no mark in it.
"""

import hashlib

import torch
from torch import Tensor

WORD_BYTES = 8
ROW_WORDS = 4093  # a prime, so that these rows line up with no tensor's own


def checksum(tensor: Tensor) -> bytes:
    """A hash of its type and shape, and of the sums of each row and column of its bits, read as a table.

    A change goes unseen only if it cancels out in every row and in every column that it touches.
    """
    data = tensor.detach().resolve_conj().contiguous()
    data = data.as_strided([data.numel()], [1]).view(torch.uint8)
    if data.storage_offset() % WORD_BYTES:
        data = data.clone()
    in_rows = len(data) - len(data) % (ROW_WORDS * WORD_BYTES)
    parts = [data[in_rows:]]
    if in_rows:
        table = data[:in_rows].view(torch.int64).view(-1, ROW_WORDS)
        parts += [table.sum(axis).view(torch.uint8) for axis in (0, 1)]
    described = f"{tensor.dtype}{list(tensor.shape)}".encode()
    return hashlib.sha256(described + torch.cat(parts).cpu().numpy().tobytes()).digest()
