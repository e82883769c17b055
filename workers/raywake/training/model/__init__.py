"""Prepares a task's model for training: device, activation checkpointing and `torch.compile`."""
