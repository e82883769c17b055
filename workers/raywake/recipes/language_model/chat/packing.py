"""Deals sequences into rows, by their lengths alone. Stored runs rely on these rows, so they must stay."""

from bisect import bisect_left, insort

import numpy as np

CONTEXTS = (512, 1024, 2048, 4096)  # from which the default is chosen
FULL = 0.95


def pack(lengths: np.ndarray, context: int) -> list[list[int]]:
    """Best-fit decreasing: the longest goes first, each into the fullest row that has room for it.

    No length may exceed `context`. The rows come in the order of their first sequences.
    """
    rows: list[list[int]] = []
    with_room: dict[int, list[list[int]]] = {}
    rooms: list[int] = []  # its keys, in order
    order = np.argsort(-lengths, kind="stable")
    for number, length in zip(order.tolist(), lengths[order].tolist(), strict=True):
        if (at := bisect_left(rooms, length)) == len(rooms):
            room = context
            rows.append(row := [])
        else:
            row = with_room[room := rooms[at]].pop()
            if not with_room[room]:
                del with_room[room], rooms[at]
        row.append(number)
        if room - length not in with_room:
            insort(rooms, room - length)
        with_room.setdefault(room - length, []).append(row)
    return sorted(map(sorted, rows))


def fill(lengths: np.ndarray, context: int) -> float:
    """The share of the rows that is used. The emptiest takes what is left over, so it does not count."""
    sizes = lengths.tolist()
    used = sorted(sum(sizes[number] for number in row) for row in pack(lengths, context))[1:]
    return sum(used) / (len(used) * context) if used else 1.0


def default_context(lengths: np.ndarray, needed: int, limit: int, is_packed: bool) -> int:
    """The shortest that is as long as `needed` and gives full rows, or else the longest."""
    *shorter, longest = sorted({min(context, limit) for context in CONTEXTS})
    for context in shorter:
        if needed <= context and (not is_packed or fill(lengths, context) >= FULL):
            return context
    return longest
