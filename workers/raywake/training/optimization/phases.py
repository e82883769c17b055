"""Which parameters belong to each of `optim.phases`, and which get gradients in its backward pass."""

from collections.abc import Mapping
from typing import NamedTuple

import torch
from torch import Tensor, nn

from raywake.config.optimizers import PhaseConfig, section_of
from raywake.errors import InputError
from raywake.training.optimization.groups import check_patterns, matches, trainable


class BackwardSet(NamedTuple):
    """The parameters of a phase and of all that overlap it. DDP can exchange a parameter in one set only."""

    name: str  # of the first of those phases
    params: dict[str, nn.Parameter]
    anchor: nn.Parameter  # part of each loss, so that there is a backward pass even if no other one is


class PhaseParameters(NamedTuple):
    own: set[Tensor]
    backward: BackwardSet


def phase_parameters(
    model: nn.Module, phases: Mapping[str, PhaseConfig], device: torch.device
) -> dict[str, PhaseParameters]:
    if not phases:
        return {}
    names = trainable(model)
    own: dict[str, set[Tensor]] = {}
    for phase, config in phases.items():
        check_patterns(config.match, names, f"{section_of(phase)}.match")
        own[phase] = {param for param in names if matches(names[param], config.match)}
    covered = set().union(*own.values())
    if left := [aliases[0] for param, aliases in names.items() if param not in covered]:
        raise InputError(
            f"optim.phases: no phase matches {left[0]}, so nothing would train it. Add it to a phase's "
            "`match`, or freeze it in build_model()."
        )
    found: dict[str, PhaseParameters] = {}
    for phase in phases:
        if phase in found:
            continue
        joined = _with_overlapping(own[phase], own)
        params = {name: param for name, param in model.named_parameters() if param in joined}
        backward = BackwardSet(phase, params, nn.Parameter(torch.zeros((), device=device)))
        found |= {other: PhaseParameters(own[other], backward) for other in phases if own[other] <= joined}
    return found


def _with_overlapping(params: set[Tensor], phases: Mapping[str, set[Tensor]]) -> set[Tensor]:
    joined = params.union(*(other for other in phases.values() if not other.isdisjoint(params)))
    return joined if len(joined) == len(params) else _with_overlapping(joined, phases)
