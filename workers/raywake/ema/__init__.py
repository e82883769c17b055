"""Averages of a model's weights over training."""

from raywake.ema.average import EMA

__all__ = ["EMA"]
