"""The table that the check prints."""

from collections.abc import Iterable
from typing import NamedTuple


class Figure(NamedTuple):
    what: str
    ours: str
    peer: str
    speed: float  # Raywake's, as a multiple of the peer's
    target: float


def table(figures: Iterable[Figure]) -> str:
    lines = ["| | Raywake | Peer | Speed against the peer | Target |", "|---|---|---|---|---|"]
    for what, ours, peer, speed, target in figures:
        verdict = "" if speed >= target else ", missed"
        lines.append(f"| {what} | {ours} | {peer} | {speed:.3f}x | {target:.2f}x{verdict} |")
    return "\n".join(lines)
