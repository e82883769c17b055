"""What the strategies have in common, which is all that a single worker needs."""

from collections.abc import Callable, Mapping, Sequence
from contextlib import AbstractContextManager, nullcontext
from typing import Any, TypeVar

import torch
from torch import Tensor, nn

from raywake.config.optimizers import PhaseConfig
from raywake.config.schema import TrainConfig, WorkersConfig
from raywake.data.pytree import map_leaves
from raywake.data.sampling.partition import MicroBatch
from raywake.distributed import Ranks
from raywake.ema.blueprint import Blueprint
from raywake.errors import InputError
from raywake.task import Loss, Task
from raywake.training.losses import summed
from raywake.training.model.activation_checkpointing import checkpoint_activations, without_reentrance
from raywake.training.model.compiling import LossHook, compiled_loss
from raywake.training.model.model_setup import blocks_of, materialize, new_model
from raywake.training.optimization.phases import PhaseParameters, phase_parameters
from raywake.training.parallel.model_state import ReplicatedState

T = TypeVar("T")


class LossWrapper(nn.Module):
    """DDP and FSDP wrap this, and with it the task's whole call. So hooks get the bare model."""

    def __init__(self, model: nn.Module, first: nn.Module | None = None) -> None:
        super().__init__()
        self.first = first  # its parameters are found before the model's
        self.model = model

    def forward(self, call: Callable[[], T]) -> T:
        return call()


class Strategy:
    """Builds the model, and runs the task's code on it.

    Attributes:
        blueprint: the model as the task built it, from which `context.average` makes its modules.
        model_state: the state that this worker updates and saves.
        training_needs_lockstep, scoring_needs_lockstep: whether forward passes hold collectives, so that all
            ranks must make the same number of them.
    """

    model_state: ReplicatedState
    training_needs_lockstep = scoring_needs_lockstep = has_blocks = shards_blocks = False

    def __init__(
        self,
        workers: WorkersConfig,
        train: TrainConfig,
        phases: Mapping[str, PhaseConfig],
        seed: int,
        task: Task,
        ranks: Ranks,
    ) -> None:
        self._config, self._train, self._seed = workers, train, seed
        self._task, self._ranks = task, ranks
        self._phase_configs = phases
        self._phase: PhaseParameters | None = None
        self.model = new_model(task, seed)
        self.blueprint = Blueprint(self.model)
        self._norm = None
        if workers.sync_batchnorm and ranks.size > 1:
            # Imported late, since it imports torch's compiler.
            from raywake.training.parallel.sync_batchnorm import SyncBatchNorm

            self._norm = SyncBatchNorm(self.model)
            self.training_needs_lockstep = True
        self._task_loss = self._compile_and_checkpoint()
        self._wrapper: nn.Module = LossWrapper(self.model)
        self._parallelize()

    def _compile_and_checkpoint(self) -> LossHook:
        """Only `forward` is replaced, so the model keeps its classes and its keys. Returns the loss hook."""
        config = self._config
        loss: LossHook = self._task.loss
        if config.compile is False and not config.activation_checkpointing:
            return loss
        blocks = blocks_of(self._task, self.model)
        if config.compile is not False:
            wrapped = config.activation_checkpointing or self.shards_blocks
            options = {} if config.compile is True else config.compile
            loss = compiled_loss(loss, self.model, blocks, options, blocks_are_wrapped=wrapped)
        if config.activation_checkpointing:
            checkpoint_activations(blocks, self._ranks.device)
        return loss

    def _parallelize(self) -> None:
        """Put the model on the device, with the same weights on all ranks, and set `model_state`."""
        self._materialize()
        self.model_state = ReplicatedState(self.model)

    def _materialize(self, shard: Callable[[nn.Module], None] | None = None) -> None:
        materialize(self._task, self.model, self._seed, self._train.channels_last, shard)
        self.phases = phase_parameters(self.model, self._phase_configs, self._ranks.device)

    def prepare_teacher(self, module: nn.Module) -> None:
        """Give a module from `blueprint` the model's synchronised BatchNorm."""
        if self._norm:
            self._norm.convert(module, only_in_step=True)

    def begin_update(self, phase: str | None) -> None:
        """The calls up to `end_update` are for this phase's loss."""
        self._phase = None if phase is None else self.phases[phase]

    def loss(self, micro_batch: MicroBatch) -> Loss:
        if self._norm:
            self._norm.counts, self._norm.in_step = not micro_batch.batch_slice.is_padding, True
        # A reentrant checkpoint cannot limit its backward pass to a phase's parameters.
        with without_reentrance() if self._phase else nullcontext():
            total, count = self._wrapped(lambda: self._summed(micro_batch))
        if self._norm:
            self._norm.in_step = False
        return Loss(total * 0, 0) if micro_batch.batch_slice.is_padding else Loss(total, count)

    def _wrapped(self, call: Callable[[], Loss]) -> Loss:
        return self._wrapper(call)

    def _summed(self, micro_batch: MicroBatch) -> Loss:
        batch = micro_batch.batch
        if self._train.channels_last:  # for `zero` and `fsdp`, whose weights cannot be
            batch = map_leaves(batch, _channels_last)
        total, count = summed(self._task_loss(self.model, batch), micro_batch.size)
        if self._phase:
            total = total + 0 * self._phase.backward.anchor
        elif not total.requires_grad:
            if count and total.isfinite():
                raise InputError("The task's loss() returned a value that no trainable parameter affects.")
            total = total + self._idle_loss()
        return Loss(total, count)

    def _idle_loss(self) -> Any:
        """There is nothing to learn from a batch, but the other ranks wait for this one's backward pass."""
        return 0 * next(param for param in self.model.parameters() if param.requires_grad).sum()

    def accumulating(self, more_to_come: bool) -> AbstractContextManager[Any]:
        """Around a forward and backward pass."""
        return nullcontext()

    def backward(self, loss: Tensor) -> None:
        """In a phase, only what leads to its parameters is computed."""
        if self._phase is None:
            loss.backward()
            return
        _, params, anchor = self._phase.backward
        loss.backward(inputs=[anchor, *(param for param in params.values() if param.requires_grad)])

    def start_flags(self, flags: Sequence[bool]) -> Callable[[], list[bool]]:
        """Before the last backward pass. After `end_backward`, the result gives those that any rank set."""
        return self._ranks.start_any(*flags)

    def start_sum(self, tally: Tensor) -> Callable[[], object]:
        """Sum `tally` over the ranks during a step's last backward pass. Call the result after that pass."""
        return self._ranks.start_sum(tally)

    def end_backward(self) -> None:
        """After this, `model_state.module` has the mean of the ranks' gradients."""
        if self._phase:
            _, params, anchor = self._phase.backward
            for param in (anchor, *params.values()):
                if param not in self._phase.own:
                    param.grad = None
        self.model_state.take_gradients()

    def end_update(self) -> None:
        """After the update, when no parameter has a gradient."""

    def state_dict(self) -> dict[str, Any]:
        """`gradient_order` is None until DDP has taken a step."""
        return {"gradient_order": None}

    def load_state_dict(self, state: dict[str, Any]) -> None:
        pass

    def scoring(self) -> AbstractContextManager[Any]:
        """Around an evaluation. The weights do not change within it."""
        return nullcontext()

    def call(self, function: Callable[[], T]) -> T:
        """Run code that uses the model, within `scoring`."""
        return function()

    def close(self) -> None:
        """A process can hang on exit if the wrapper outlives its process group."""
        del self._wrapper


def _channels_last(item: Any) -> Any:
    is_images = isinstance(item, Tensor) and item.ndim == 4 and item.layout == torch.strided
    return item.contiguous(memory_format=torch.channels_last) if is_images else item
