"""Builds an average that was never tracked, from snapshots of power-function averages.

After Karras et al. 2024, "Analyzing and Improving the Training Dynamics of Diffusion Models"
(arXiv:2312.02696). An average is a profile of weights over time, so a sum of averages is one too: find
the sum of the stored profiles that is nearest to the wanted one.
"""

from collections.abc import Callable, Mapping, Sequence
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor

from raywake.ema.decay import gamma_of
from raywake.errors import InputError

NEGLIGIBLE = 1e-9  # a snapshot with a smaller coefficient is not read


class Snapshot(NamedTuple):
    """`EMA(model, sigma_rel=sigma_rel)` after `step` steps. `load` returns its `weights()`."""

    step: int
    sigma_rel: float
    load: Callable[[], Mapping[str, Any]]


def overlap(step_a: Any, gamma_a: Any, step_b: Any, gamma_b: Any) -> Any:
    """The integral of the product of two profiles. Powers are of ratios, which cannot overflow."""
    shorter = np.minimum(step_a, step_b)
    ratios = (shorter / step_a) ** gamma_a * (shorter / step_b) ** gamma_b
    return (gamma_a + 1) * (gamma_b + 1) * ratios / ((gamma_a + gamma_b + 1) * np.maximum(step_a, step_b))


def coefficients(profiles: Sequence[tuple[float, float]], step: float, sigma_rel: float) -> np.ndarray:
    """The least-squares weights of distinct (step, sigma_rel) profiles, scaled to add up to 1."""
    steps = np.array([profile[0] for profile in profiles], np.float64)
    gammas = np.array([gamma_of(profile[1]) for profile in profiles])
    among = overlap(steps[:, None], gammas[:, None], steps, gammas)
    solution = np.linalg.solve(among, overlap(steps, gammas, step, gamma_of(sigma_rel)))
    return solution / solution.sum()


@torch.no_grad()
def reconstruct(snapshots: Sequence[Snapshot], sigma_rel: float) -> dict[str, Any]:
    """The average of width `sigma_rel` at the last snapshot's step, reading one snapshot at a time.

    What cannot be summed comes from the last snapshot of the nearest width: entries that are not floats,
    infinities, and a variance that the negative coefficients would take below 0.
    """
    usable = list({(item.step, item.sigma_rel): item for item in snapshots if item.step > 0}.values())
    if not usable:
        raise InputError("A post-hoc average needs a snapshot from after the first step.")
    usable.sort(key=lambda item: (item.step, -abs(item.sigma_rel - sigma_rel)))
    *earlier, last = usable
    profiles = [(item.step, item.sigma_rel) for item in usable]
    factors = coefficients(profiles, last.step, sigma_rel).tolist()
    sums: dict[str, Tensor] = {}
    for snapshot, factor in zip(earlier, factors, strict=False):
        if abs(factor) > NEGLIGIBLE:
            _add(sums, snapshot.load(), factor)
    result = dict(last.load())
    _add(sums, result, factors[-1])
    for key, total in sums.items():
        unusable = ~total.isfinite()
        if key.endswith("running_var"):
            unusable |= total < 0
        result[key] = torch.where(unusable, result[key], total.to(result[key].dtype))
    return result


def _add(sums: dict[str, Tensor], weights: Mapping[str, Any], factor: float) -> None:
    for key, item in weights.items():
        if isinstance(item, Tensor) and item.is_floating_point():
            if key not in sums:
                sums[key] = torch.zeros_like(item, dtype=torch.float64)
            sums[key].add_(item, alpha=factor)
