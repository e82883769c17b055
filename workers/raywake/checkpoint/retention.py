"""Which checkpoints are best, and which are kept: the rule that Ray's store prunes by."""

import math
from collections.abc import Mapping, Sequence

from raywake.checkpoint.manifest import Checkpoint
from raywake.config.schema import Config


def ranked(checkpoints: Sequence[Checkpoint], config: Config) -> list[Checkpoint]:
    """The checkpoints, best first. Of equal scores the later wins, so with no scores the latest is best."""
    monitor = config.monitor
    sign = 1 if config.mode == "max" else -1

    def rank(checkpoint: Checkpoint) -> tuple[float, int]:
        score = checkpoint.score(monitor)
        return -math.inf if score is None else sign * score, checkpoint.step

    return sorted(checkpoints, key=rank, reverse=True)


def signed_score(scores: Mapping[str, float | None], config: Config) -> float | None:
    """The monitored score, negated where higher is better. None if it is missing or not finite."""
    score = scores.get(config.monitor or "")
    if score is None or not math.isfinite(score):
        return None
    return -score if config.mode == "max" else score


def to_prune(checkpoints: Sequence[Checkpoint], config: Config) -> list[Checkpoint]:
    """Of checkpoints that are listed oldest first, those that are neither the best k nor the latest."""
    keep = config.checkpoint.keep
    if keep is None:
        return []
    return [item for item in ranked(checkpoints, config)[keep:] if item is not checkpoints[-1]]
