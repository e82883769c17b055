"""`context.average` under `zero` and `fsdp`, where a worker has only a slice of each average."""

from collections.abc import Callable, Iterable, Mapping, Sequence
from datetime import timedelta
from functools import partial
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor, nn

from raywake.config.schema import WorkersConfig
from raywake.distributed import Ranks
from raywake.ema.average import averaged_tensors
from raywake.errors import InputError
from raywake.modules import own_parameters, plain_modules
from raywake.task import Task
from raywake.training.collective_guard import CollectiveGuard
from raywake.training.model.model_setup import blocks_of
from raywake.training.parallel.base import Strategy
from raywake.training.parallel.model_state import ShardedState, is_distributed
from raywake.training.teachers import AverageLookup, Teachers

MOST_WAIT_SECONDS = 300  # for the other ranks to ask for the same average
NOT_ALL_ASKED = (
    "Under zero and fsdp, the first call of context.average() gathers the average, so every worker must "
    "make it in the same step, and some did not. Call it at the top of loss(), whatever the batch holds."
)


class ShardedTeachers(Teachers):
    """Each worker gathers a whole copy once a step. Where FSDP's model is over `workers.gather_limit`, a
    block's parameters are gathered only while it runs."""

    def __init__(
        self,
        strategy: Strategy,
        task: Task,
        names: Sequence[str],
        lookup: AverageLookup,
        config: WorkersConfig,
        ranks: Ranks,
        guard: CollectiveGuard,
    ) -> None:
        super().__init__(strategy.blueprint, task, names, lookup, strategy.prepare_teacher)
        assert isinstance(strategy.model_state, ShardedState)
        self._model_state, self._guard, self._config = strategy.model_state, guard, config
        self._requests = ranks.for_another_thread().cpu_group  # crosses none of the loop's messages
        blocks = blocks_of(task, strategy.model) if strategy.scoring_needs_lockstep else []
        self._blocks = _parameters_by_block(strategy.model, blocks)
        self._wholes: dict[str, dict[str, Tensor]] = {}  # by the average's name, then the parameter's
        self._is_stale = False

    def weights_changed(self) -> None:
        super().weights_changed()
        self._is_stale = True

    def catch_up(self) -> None:
        if self._is_stale:
            super().catch_up()
            self._is_stale = False
        else:
            self.reset_buffers()

    def serve_others(self) -> None:
        while len(self._built) < len(self._names) and self._meet(None):
            pass

    def _first_use(self, name: str) -> None:
        while name not in self._built:
            self._meet(name)

    def _meet(self, wanted: str | None) -> bool:
        """All ranks build an average that one of them wants. Returns whether there was one."""
        number = torch.tensor([0 if wanted is None else self._names.index(wanted) + 1], device="cpu")
        work = dist.all_reduce(number, dist.ReduceOp.MAX, self._requests, async_op=True)
        if self._guard.is_watching:  # in evaluation and the hooks the others come, at the latest to serve
            self._guard.wait(work)
        else:
            try:
                work.wait(timedelta(seconds=min(MOST_WAIT_SECONDS, self._config.timeout_seconds)))
            except RuntimeError:
                if work.is_completed():  # it has failed, as when a worker is lost
                    raise
                raise InputError(NOT_ALL_ASKED) from None
        if chosen := int(number):
            self._build(self._names[chosen - 1])
        return bool(chosen)

    def _build(self, name: str) -> None:
        super()._build(name)
        parts = plain_modules(self._built[name][0].module)
        for prefix, keys in self._blocks.items():
            hooks = _BlockGather(parts, partial(self._gathered, name, keys))
            eager: Callable[..., Any] = torch.compiler.disable
            parts[prefix].register_forward_pre_hook(eager(hooks.gather), prepend=True)
            parts[prefix].register_forward_hook(eager(hooks.release), always_call=True)

    def _update(self, name: str) -> None:
        teacher, average = self._built[name]
        token, averages = averaged_tensors(average)
        in_blocks = {key for keys in self._blocks.values() for key in keys}
        if name in self._wholes:
            self._model_state.gather_into(self._distinct(self._wholes[name]), averages)
        else:
            self._wholes[name] = self._gathered(
                name, (key for key in self._parameters if key not in in_blocks)
            )
        if teacher.linked_to is token:
            teacher.refresh()
            return
        buffers = {key: item for key, item in averages.items() if key not in self._parameters}
        resting = {key: _blank(self._parameters[key], [0]) for key in self._to_gather(averages, in_blocks)}
        teacher.link(token, buffers | resting | self._wholes[name])

    def _to_gather(self, averages: Mapping[str, Tensor], keys: Iterable[str]) -> list[str]:
        """For the rest, the live model's parameter is whole, and is the value."""
        return [key for key in keys if key in averages or is_distributed(self._parameters[key])]

    @torch.inference_mode(False)
    def _gathered(self, name: str, keys: Iterable[str]) -> dict[str, Tensor]:
        _, averages = averaged_tensors(self._built[name][1])
        params = {key: self._parameters[key] for key in self._to_gather(averages, keys)}
        blanks = {id(param): _blank(param, param.shape) for param in params.values()}  # tied ones share one
        wholes = {key: blanks[id(param)] for key, param in params.items()}
        self._model_state.gather_into(self._distinct(wholes), averages)
        return wholes

    @staticmethod
    def _distinct(tensors: Mapping[str, Tensor]) -> dict[str, Tensor]:
        return dict({id(tensor): (key, tensor) for key, tensor in tensors.items()}.values())


class _BlockGather:
    """Puts whole parameters in a block for one forward pass."""

    def __init__(self, parts: Mapping[str, nn.Module], gathered: Callable[[], Mapping[str, Tensor]]) -> None:
        self._parts, self._gathered = parts, gathered
        self._resting: list[tuple[dict[str, Any], str, Any]] = []

    def gather(self, *_: Any) -> None:
        for key, whole in self._gathered().items():
            head, dot, name = key.rpartition(".")
            holder = self._parts[head + dot]._parameters
            self._resting.append((holder, name, holder[name]))
            holder[name] = nn.Parameter(whole, requires_grad=False)

    def release(self, *_: Any) -> None:
        while self._resting:
            holder, name, param = self._resting.pop()
            holder[name] = param


def _blank(like: Tensor, shape: Sequence[int]) -> Tensor:
    return torch.empty(shape, dtype=like.dtype, device=like.device)


def _parameters_by_block(model: nn.Module, blocks: Sequence[nn.Module]) -> dict[str, list[str]]:
    """The names of the parameters whose innermost block it is, by each block's prefix."""
    modules, chosen = plain_modules(model), set(blocks)
    found: dict[str, list[str]] = {prefix: [] for prefix, module in modules.items() if module in chosen}
    for prefix, module in modules.items():
        if around := [block for block in found if prefix.startswith(block)]:
            found[max(around, key=len)] += [prefix + name for name in own_parameters(module)]
    return found
