"""A run's snapshots for post-hoc averages. They are apart from its checkpoints, and are never pruned.

A snapshot holds each profile's trainable parameters and averaged buffers in 16 bits: their distance from
their starting values, as a fraction of the largest distance in the tensor. Rounding is then small beside how
far training has moved them, which in fine-tuning is a tiny part of their size. The snapshot of step 0 holds
the starting values.
"""

from collections.abc import Container
from functools import partial
from typing import Any

import torch
from torch import Tensor, nn

from raywake.checkpoint import atomic, save_load
from raywake.checkpoint.manifest import Checkpoint, list_checkpoints, step_name
from raywake.config.averages import POSTHOC_PREFIX
from raywake.ema.posthoc import Snapshot, reconstruct
from raywake.errors import InputError
from raywake.modules import plain_state
from raywake.storage.path import StoragePath
from raywake.storage.run_layout import SNAPSHOTS


def moving_keys(model: nn.Module, averaged: Container[str]) -> dict[str, str]:
    """The keys of the tensors that averaging changes, each with its key in snapshots: tied ones share one."""
    first: dict[int, str] = {}
    return {
        key: first.setdefault(id(item), key) for key, item in plain_state(model).items() if key in averaged
    }


def drop_after(run: StoragePath, step: int | None) -> None:
    """Remove the snapshots after `step`, or all of them if it is None."""
    for snapshot in list_checkpoints(run, SNAPSHOTS):
        if step is None or snapshot.step > step:
            atomic.remove(snapshot)


def distance(value: Tensor, start: Tensor) -> Tensor:
    """`value - start`. For a buffer that has been resized it is NaN, which keeps that out of the sum."""
    if value.shape != start.shape:
        return start * torch.nan
    return value.cpu() - start


def scale_of(delta: Tensor) -> Tensor:
    largest = delta.abs().max() if delta.numel() else delta.new_zeros(())
    return largest.clamp(min=1e-30)


def rebuild(run: StoragePath, checkpoint: Checkpoint, sigma_rel: float) -> dict[str, Any]:
    """The average of that width at the checkpoint's step. The checkpoint serves as the last snapshot."""
    widths = _profiles(checkpoint)
    if not widths:
        raise InputError(
            f"--sigma-rel: {run} has no post-hoc snapshots. They need ema.posthoc=true in training."
        )
    start = save_load.load(origin(run))
    nearest = save_load.load_weights(checkpoint, min(widths, key=lambda name: abs(widths[name] - sigma_rel)))
    initial = {key: item for key, item in start.weights["base"].items() if item.shape == nearest[key].shape}

    def load(source: Checkpoint, name: str) -> dict[str, Any]:
        state = save_load.load_weights(source, name)
        if source is checkpoint:
            return {key: state[key] for key in initial}
        return {
            key: item + state[f"delta/{key}"].float() * state[f"scale/{key}"] for key, item in initial.items()
        }

    snapshots = []
    earlier = [item for item in list_checkpoints(run, SNAPSHOTS) if item.step < checkpoint.step]
    for source in [*earlier, checkpoint]:
        for name, width in _profiles(source).items():
            steps = save_load.describe_components(source)["averages"][name]["step"]  # not the skipped ones
            snapshots.append(Snapshot(steps, width, partial(load, source, name)))
    rebuilt = reconstruct(snapshots, sigma_rel)
    return nearest | {
        key: rebuilt[first] for key, first in start.components["keys"].items() if first in initial
    }


def _profiles(checkpoint: Checkpoint) -> dict[str, float]:
    """The `sigma_rel` of each of the checkpoint's post-hoc averages, by name."""
    return {
        name: float(name.removeprefix(POSTHOC_PREFIX))
        for name in checkpoint.weights
        if name.startswith(POSTHOC_PREFIX)
    }


def origin(run: StoragePath) -> Checkpoint:
    """The snapshot of step 0, which the later ones are measured from."""
    folder = run / SNAPSHOTS / step_name(0)
    try:
        return Checkpoint.read(folder)
    except FileNotFoundError:
        raise InputError(f"{folder} is missing, and post-hoc averages need it. Restore it.") from None
