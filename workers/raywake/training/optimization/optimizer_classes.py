"""Finds and checks the classes of the optimizers that a config names, other than the fused ones."""

import inspect

import torch
from torch.optim import Optimizer

from raywake.config.optimizers import MUON, OptimizerSpec, section_of
from raywake.errors import InputError
from raywake.job import Job, import_object

# These treat each element apart from the others, so they give the same on slices of a parameter.
ELEMENTWISE = (
    "Adadelta",
    "Adagrad",
    "Adam",
    "AdamW",
    "Adamax",
    "ASGD",
    "NAdam",
    "RAdam",
    "RMSprop",
    "Rprop",
    "SGD",
)


def optimizer_classes(job: Job) -> dict[str, type[Optimizer]]:
    """Each class by the name that the config gives it."""
    classes = {}
    for phase, update in job.config.optim.updates.items():
        numbers = {key: number for number, key in enumerate(update.group_keys())}
        for key, spec in update.optimizers().items():
            section = section_of(phase) + (f".groups.{numbers[key]}" if key in numbers else "")
            if not spec.is_fused:
                classes[spec.name] = _checked_class(job, spec, section)
    return classes


def _checked_class(job: Job, spec: OptimizerSpec, section: str) -> type[Optimizer]:
    name, strategy = spec.name, job.config.workers.strategy
    path = "torch.optim:Muon" if name == MUON else name if ":" in name else ":".join(name.rsplit(".", 1))
    kind = import_object(path, f"{section}.name", job.paths.directory)
    if not (isinstance(kind, type) and issubclass(kind, Optimizer)):
        raise InputError(f"{section}.name: {name} is not a subclass of torch.optim.Optimizer.")
    if strategy != "ddp" and kind not in (getattr(torch.optim, known) for known in ELEMENTWISE):
        raise InputError(
            f"{section}.name: {strategy} gives the optimizer flat slices of the parameters, which may not "
            f"suit {name}. Set workers.strategy=ddp, or use one of torch's {', '.join(ELEMENTWISE)}."
        )
    closure = inspect.signature(kind.step).parameters.get("closure")
    if closure is not None and closure.default is closure.empty:
        raise InputError(f"{section}.name: {name} needs a closure, which the loop does not give.")
    try:
        inspect.signature(kind).bind([], **spec.arguments)
    except TypeError as error:
        raise InputError(
            f"{section}: {name} {error}. Check the keys under {section} and {section}.args."
        ) from None
    return kind
