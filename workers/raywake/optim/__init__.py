"""Optimizers that unscale, clip, step and average in one pass over memory."""

from raywake.optim.optimizers import SGD, Adam, AdamW

__all__ = ["SGD", "Adam", "AdamW"]
