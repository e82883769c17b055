"""The strategies in which every worker runs the whole model."""

from collections.abc import Callable, Sequence
from contextlib import AbstractContextManager
from typing import Any

import torch.distributed as dist
from torch import Tensor

from raywake.task import Loss
from raywake.training.parallel.base import Strategy
from raywake.training.parallel.exchange import GradientExchange
from raywake.training.parallel.model_state import ReplicatedState, ShardedState


class Ddp(Strategy):
    def _parallelize(self) -> None:
        self._materialize()
        # DDP's own broadcast would send the buffers too, which may be sparse.
        for param in self.model.parameters():
            values = param.detach().contiguous()
            dist.broadcast(values, src=0)
            param.detach().copy_(values)
        self.model_state = self._new_model_state()
        parts = {phase.backward.name: phase.backward for phase in self.phases.values()}
        # Each is stored under its key.
        self._exchanges = {
            f"gradient_order/{name}": GradientExchange(self.model, self._config, self._ranks, part)
            for name, part in parts.items()
        } or {"gradient_order": GradientExchange(self.model, self._config, self._ranks)}

    @property
    def _exchange(self) -> GradientExchange:
        return self._exchanges["gradient_order" + (f"/{self._phase.backward.name}" if self._phase else "")]

    def _new_model_state(self) -> ReplicatedState:
        return ReplicatedState(self.model)

    def _wrapped(self, call: Callable[[], Loss]) -> Loss:
        return self._exchange.wrapper(call)

    def accumulating(self, more_to_come: bool) -> AbstractContextManager[None]:
        return self._exchange.accumulating(more_to_come)

    def start_flags(self, flags: Sequence[bool]) -> Callable[[], list[bool]]:
        flat = self._exchange.flat
        return flat.carry(flags) if flat else super().start_flags(flags)

    def start_sum(self, tally: Tensor) -> Callable[[], object]:
        if flat := self._exchange.flat:
            return flat.later(tally)
        wait = super().start_sum(tally)
        if self._config.hierarchical:
            wait()  # on a GPU only the stream waits; see AllReduceHook
        return wait

    def end_update(self) -> None:
        self._exchange.settle_buckets()

    def state_dict(self) -> dict[str, Any]:
        return {key: exchange.ready_order for key, exchange in self._exchanges.items()}

    def load_state_dict(self, state: dict[str, Any]) -> None:
        for key, exchange in self._exchanges.items():
            if state.get(key) is not None:
                exchange.settle_buckets(state[key])

    def close(self) -> None:
        super().close()
        self._exchanges.clear()


class Zero(Ddp):
    """Each worker updates and averages a slice of each parameter, and then sends it to the others."""

    def _new_model_state(self) -> ReplicatedState:
        for param in self.model.parameters():
            param.data = param.data.contiguous()
        return ShardedState(self.model, self._ranks, self._config.bucket_bytes)
