"""What a user writes: a task says what to learn, and the loop does the rest."""

from collections.abc import Callable, Iterable, Mapping, Sequence
from dataclasses import dataclass, field
from functools import partial
from pathlib import Path
from types import MappingProxyType
from typing import Any, Literal, NamedTuple

import torch
from pydantic import BaseModel
from torch import Tensor, nn
from torch.optim import Optimizer
from torch.optim.lr_scheduler import LRScheduler

from raywake.data.collate import collate
from raywake.data.sampling.skips import NO_SKIPS, Skips
from raywake.errors import InputError
from raywake.events import Message
from raywake.source_code import stamp_imported_files


class Loss(NamedTuple):
    """A sum and the number of units in it, such as tokens. The loop divides once, over the global batch."""

    total: Tensor
    count: Tensor | int | float  # type: ignore[assignment]


class Sum(NamedTuple):
    """A number or array from `Task.evaluate` that is added up over the split, and not divided."""

    value: Any


class Recorded:
    """What a task has logged through its `Context`. Each method returns it, and forgets it."""

    def __init__(self) -> None:
        self.prefix = "train"  # of images' names, outside evaluation
        self.stop_reason: str | None = None
        self.values: list[tuple[str, Any]] = []
        self.images: dict[str, Any] = {}
        self.messages: list[Message] = []

    def take_values(self) -> list[tuple[str, Any]]:
        values, self.values = self.values, []
        return values

    def take_images(self) -> dict[str, Any]:
        images, self.images = self.images, {}
        return images

    def take_messages(self) -> list[Message]:
        """A message that was repeated is returned once."""
        messages, self.messages = self.messages, []
        return list(dict.fromkeys(messages))


@dataclass
class Context:
    """Where a hook is running.

    Attributes:
        step: optimizer steps finished; in `evaluate`, the step that the weights are from.
        work_dir: a path or URI in the run that all workers can read, for large files that `prepare` makes.
        restoring: true outside training, where saved weights will replace those from `build_model`.
        split, weights: during evaluation, what is being scored, such as "val" and "ema"; else None.
        total_steps: the run's length. If `train.epochs` decides it, it is None until the datasets are made.
        phase: the one of `optim.phases` whose loss is wanted; None without them, and in evaluation.
        metrics: in `evaluate`, the objects from `Task.build_metrics`, by name.
    """

    step: int = 0
    rank: int = 0
    world_size: int = 1
    device: torch.device = field(default_factory=lambda: torch.device("cpu"))
    work_dir: str = ""
    restoring: bool = False
    split: str | None = None
    weights: str | None = None
    _recorded: Recorded = field(default_factory=Recorded, repr=False, compare=False)
    total_steps: int | None = None
    phase: str | None = None
    metrics: Mapping[str, Any] = field(default_factory=dict, repr=False, compare=False)
    _averages: Callable[[str], nn.Module] | None = field(default=None, repr=False, compare=False)
    _skips: Skips = field(default=NO_SKIPS, repr=False, compare=False)

    def __getstate__(self) -> dict[str, Any]:
        """A task that is sent to a loader worker or to Ray Data goes without the run's models and metrics."""
        return vars(self) | {"_averages": None, "metrics": {}}

    def average(self, name: str = "ema") -> Any:
        """A module of the model's class that holds this average. Its parameters take no gradients.

        It starts in eval mode, and keeps the mode that you give it. What it writes to its buffers is dropped.
        """
        if self._averages is None:
            raise InputError(
                "context.average() needs the model, so it works in loss(), evaluate() and the other hooks "
                "that are given the model, and not before them or in the data's code."
            )
        return self._averages(name)

    def stop(self, reason: str) -> None:
        """End the run as finished, at this step. It is enough that one worker calls it."""
        self._recorded.stop_reason = str(reason)

    def note(self, text: str, warning: bool = False) -> None:
        """Tell the user something, in the terminal and the log. Of the workers, only rank 0 is heard."""
        if self.rank == 0:
            self._recorded.messages.append(Message(text, warning))

    def log(self, name: str, value: Tensor | float) -> None:
        """Record a mean over the present batch, as `train/NAME` or `SPLIT/WEIGHTS/NAME`."""
        self._recorded.values.append((name, value.detach() if isinstance(value, Tensor) else value))

    def log_image(self, name: str, image: Any) -> None:
        """Store a PIL image, or a [C, H, W] or [H, W] array (floats in 0..1, or uint8), in the run."""
        if self.rank == 0:
            prefix = f"{self.split}/{self.weights}" if self.split else self._recorded.prefix
            copy = image.detach().clone() if isinstance(image, Tensor) else image
            self._recorded.images[f"{prefix}/{name}"] = copy


def recorded(context: Context) -> Recorded:
    return context._recorded


def provide_averages(context: Context, averages: Callable[[str], nn.Module] | None) -> None:
    context._averages = averages


def provide_skips(context: Context, skips: Skips) -> None:
    context._skips = skips


def skips_of(context: Context) -> Skips:
    return context._skips


class Task:
    """Override `build_model`, `dataset` and `loss`; the rest is optional.

    Every process has its own instance. Hooks get the module from `build_model`, never a wrapper.
    """

    class Config(BaseModel):
        """The keys under `task:` other than `name`."""

    metric_names: Sequence[str] = ()
    """The metrics beyond `loss` that evaluation gives, and that `checkpoint.monitor` may name."""

    metric_modes: Mapping[str, Literal["min", "max"]] = MappingProxyType({})
    """Whether lower or higher is better, for metrics whose names do not tell."""

    config: Any
    context: Context

    def __init_subclass__(cls, **keywords: Any) -> None:
        super().__init_subclass__(**keywords)
        if isinstance(cls.metric_names, str):  # as ("accuracy") is, without its comma
            cls.metric_names = (cls.metric_names,)
        stamp_imported_files()  # so that a later edit of the task's files is noticed

    def __init__(self, config: BaseModel | None = None, context: Context | None = None) -> None:
        """The arguments are for trying a task by hand. A run sets both attributes, then passes none."""
        if config is not None or not hasattr(self, "config"):
            self.config = self.Config() if config is None else config
        if context is not None or not hasattr(self, "context"):
            self.context = context or Context()

    def build_model(self) -> nn.Module:
        raise NotImplementedError

    def dataset(self, split: str) -> Any:
        """A sized, indexable dataset, an `IterableDataset` or a Ray dataset; None for no such split."""
        raise NotImplementedError

    def loss(self, model: Any, batch: Any) -> Tensor | Loss:
        """A mean over the batch's samples, or `Loss(total, count)` where the unit is another one."""
        raise NotImplementedError

    def prepare(self) -> None:
        """Runs once per run, before the workers start. `save_assets` carries its results to them."""

    def save_assets(self, directory: Path) -> None:
        """Write what `prepare` made. It is stored with the run and with each export."""

    def load_assets(self, directory: Path) -> None:
        """Read what `save_assets` wrote. Runs before any other hook, wherever `prepare` did not."""

    def setup(self) -> None:
        """Runs on each worker before `dataset` and `build_model`. What it loads is not trained or saved."""

    def state_dict(self) -> dict[str, Any]:
        """What the task itself changes in training: tensors, arrays and plain values, in any nesting."""
        return {}

    def load_state_dict(self, state: dict[str, Any]) -> None:
        """Take that back, after `build_model`. Each worker gets its own; at another count, rank 0's."""

    def build_sampler(self, dataset: Any) -> Any:
        """A `WeightedSampler` or `LengthSampler` of `raywake.data` for the train split's dataset, or None."""
        return None

    def collate(self, samples: list[Any]) -> Any:
        """Make a batch. The default lays out lists in one way in all batches, also through `super()`."""
        return collate(samples)

    def param_groups(self, model: Any) -> Iterable[dict[str, Any]]:
        """Groups as torch's optimizers take them. Together they hold each trainable parameter once."""
        return [{"params": model.parameters()}]

    def build_scheduler(self, optimizer: Optimizer) -> LRScheduler | None:
        """A torch scheduler in place of `optim.schedule`, or None. Called for each of the run's optimizers.

        It is stepped after each step, or if it takes a metric, with each validation's monitored score.
        """
        return None

    def after_step(self, model: Any) -> None:
        """Runs on every worker, with no gradients, after each step that was not skipped."""

    def after_validation(self, model: Any, scores: Mapping[str, float]) -> None:
        """Runs on every worker, before that step's checkpoint, in eval mode and with no gradients."""

    def blocks(self, model: Any) -> Iterable[nn.Module]:
        """The units of FSDP, activation checkpointing and compiling. A Hugging Face model names its own."""
        kinds = {kind for part in model.modules() for kind in getattr(part, "_no_split_modules", None) or ()}
        return [part for part in model.modules() if type(part).__name__ in kinds]

    def initialize(self, model: Any, module: nn.Module) -> None:
        """Give values to a module's own parameters and buffers, if they were built on the meta device."""
        if hasattr(model, "_init_weights"):  # as Hugging Face's models have
            model._init_weights(module)
        elif reset := getattr(module, "reset_parameters", None) or getattr(module, "_reset_parameters", None):
            reset()

    def build_metrics(self) -> Mapping[str, Any]:
        """torchmetrics objects by name, which `evaluate` updates as `self.context.metrics[name]`."""
        return {}

    def evaluate(self, model: Any, batch: Any) -> Mapping[str, Any]:
        """This batch's statistics, by name. Each is merged over the split according to its type:

        - a tensor or array with one value for each sample, or a single mean over them: the mean;
        - `Loss(total, count)`: the sum of totals over the sum of counts;
        - `Sum(value)`: the sum;
        - a list: all lists joined, in the dataset's order.

        `loss` is called on the batch too, unless the result has a "loss".
        """
        return {}

    def summarize(self, merged: Mapping[str, Any]) -> Mapping[str, float]:
        """The split's metrics, from the merged statistics. Runs on one worker."""
        return {name: value for name, value in merged.items() if isinstance(value, float)}

    def write_predictions(self, merged: Mapping[str, Any], output: Path) -> None:
        """Write a split's predictions from the merged statistics, for `eval.predictions` and `eval -o`."""
        raise NotImplementedError

    def predict(self, model: Any, source: Path, output: Path) -> None:
        """Read `source` and write predictions to `output`. The model is in eval mode, with no gradients."""
        raise NotImplementedError

    def save_model(self, model: Any, directory: Path) -> None:
        """Write what an exported folder holds for other libraries. The model has the exported weights.

        The default uses the model's `save_pretrained`, if it has one.
        """
        from raywake.checkpoint.huggingface.pretrained import save_pretrained  # late: only an export needs it

        save_pretrained(model, directory, partial(self.context.note, warning=True))
