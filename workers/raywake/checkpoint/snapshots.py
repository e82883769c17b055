"""A run's snapshots for post-hoc averages. They are apart from its checkpoints, and are never pruned.

A snapshot holds each profile's trainable parameters and averaged buffers in 16 bits: their distance from
their starting values, as a share of the tensor's largest. Rounding is then small beside how far training
has moved them, which in fine-tuning is a tiny part of their size. The snapshot of step 0 is that start.
"""

from collections.abc import Mapping
from functools import partial
from typing import Any

import torch
from torch import Tensor, nn

from raywake.checkpoint import directories, files
from raywake.checkpoint.manifest import Checkpoint, list_checkpoints, step_name
from raywake.config import PROFILE
from raywake.ema import EMA
from raywake.ema.posthoc import Snapshot, reconstruct
from raywake.errors import InputError
from raywake.layout import SNAPSHOTS
from raywake.modules import plain_state
from raywake.storage import Folder


def moving_keys(model: nn.Module, buffers: bool) -> dict[str, str]:
    """The keys of the floats that averaging changes, each with its key in snapshots: tied ones share one."""
    first: dict[int, str] = {}
    return {
        key: first.setdefault(id(item), key)
        for key, item in plain_state(model).items()
        if isinstance(item, Tensor) and item.is_floating_point()
        if (item.requires_grad if isinstance(item, nn.Parameter) else buffers)
    }


def begin(run: Folder, model: nn.Module, resumed_from: int | None, buffers: bool) -> None:
    """Drop the snapshots of steps that were lost with an earlier attempt. A new run stores its weights."""
    for snapshot in list_checkpoints(run, SNAPSHOTS):
        if resumed_from is None or snapshot.step > resumed_from:
            directories.remove(snapshot)
    if resumed_from is None:
        state, keys = plain_state(model), moving_keys(model, buffers)
        contents = files.Contents({"base": {key: state[key] for key in keys.values()}}, {"keys": keys})
        files.save(_folder(run, 0), 0, {}, contents)


def save(run: Folder, step: int, averages: Mapping[str, EMA]) -> None:
    origin = files.load_weights(_origin(run), "base")
    states = {name: average.state_dict() for name, average in averages.items() if name.startswith(PROFILE)}
    packed = {name: _pack(state.pop("weights"), origin) for name, state in states.items()}
    files.save(_folder(run, step), step, {}, files.Contents(packed, {"averages": states}))


def rebuild(run: Folder, checkpoint: Checkpoint, sigma_rel: float) -> dict[str, Any]:
    """The average of that width at the checkpoint's step. Its own profiles are the last snapshots."""
    if not (widths := _profiles(checkpoint)):
        raise InputError(
            f"--sigma-rel: {run} has no post-hoc snapshots. They need ema.posthoc=true in training."
        )
    start = files.load(_origin(run))
    nearest = files.load_weights(checkpoint, min(widths, key=lambda name: abs(widths[name] - sigma_rel)))
    origin = {key: item for key, item in start.weights["base"].items() if item.shape == nearest[key].shape}

    def load(source: Checkpoint, name: str) -> dict[str, Any]:
        state = files.load_weights(source, name)
        if source is checkpoint:
            return {key: state[key] for key in origin}
        return {
            key: item + state[f"delta/{key}"].float() * state[f"scale/{key}"] for key, item in origin.items()
        }

    snapshots = []
    earlier = [item for item in list_checkpoints(run, SNAPSHOTS) if item.step < checkpoint.step]
    for source in [*earlier, checkpoint]:
        for name, width in _profiles(source).items():
            steps = files.describe_components(source)["averages"][name]["step"]  # not the skipped ones
            snapshots.append(Snapshot(steps, width, partial(load, source, name)))
    rebuilt = reconstruct(snapshots, sigma_rel)
    return nearest | {
        key: rebuilt[first] for key, first in start.components["keys"].items() if first in origin
    }


def _profiles(checkpoint: Checkpoint) -> dict[str, float]:
    return {
        name: float(name.removeprefix(PROFILE)) for name in checkpoint.weights if name.startswith(PROFILE)
    }


def _folder(run: Folder, step: int) -> Folder:
    return run / SNAPSHOTS / step_name(step)


def _origin(run: Folder) -> Checkpoint:
    folder = _folder(run, 0)
    try:
        return Checkpoint.read(folder)
    except FileNotFoundError:
        raise InputError(f"{folder} is missing, and post-hoc averages need it. Restore it.") from None


def _pack(weights: Mapping[str, Tensor], origin: Mapping[str, Tensor]) -> dict[str, Tensor]:
    packed = {}
    for key, start in origin.items():
        resized = weights[key].shape != start.shape  # a buffer can be; NaN keeps it out of the sum
        delta = start * torch.nan if resized else weights[key].cpu() - start
        scale = delta.abs().max().clamp(min=1e-30) if delta.numel() else torch.ones(())
        packed[f"delta/{key}"], packed[f"scale/{key}"] = (delta / scale).half(), scale
    return packed
