"""Averages of a model's weights over training."""

from raywake.ema.average import EMA
from raywake.ema.posthoc import Snapshot, reconstruct

__all__ = ["EMA", "Snapshot", "reconstruct"]
