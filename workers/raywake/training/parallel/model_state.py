"""What one worker updates, averages and saves: the whole model, or a slice of each parameter."""

from collections.abc import Callable, Collection, Mapping, Sequence
from typing import Any, NamedTuple, cast

import torch
from torch import Tensor, nn

from raywake.checkpoint.save_load import put_weights
from raywake.checkpoint.sharded import LazyShardedTensor, LocalShard, assembled, elements
from raywake.distributed import Ranks
from raywake.errors import InputError
from raywake.modules import STANDS_FOR, plain_state, walk

State = dict[str, Any]
# In torch's optimizers these are one number for a parameter, even for one that is itself a single number.
COUNTERS = "step", "mu_product", "eta", "mu"


class ReplicatedState:
    """Every worker has all of the state.

    Attributes:
        module: what the optimizer and the averages work on.
    """

    is_sliced = False

    def __init__(self, model: nn.Module) -> None:
        self.module = self._model = model

    def local_shard(self, param: Tensor) -> Tensor:
        """The tensor in `module` that stands for one of the model's parameters."""
        return param

    def weights_to_save(self, state: State) -> State:
        """What to save of a `state_dict` of `module`, or of an average of it."""
        return state

    def moments_to_save(self, states: Mapping[str, State]) -> Mapping[str, State]:
        """What to save of the optimizer's state, which is given by parameter name."""
        return states

    def select_weights(self, state: Mapping[str, Any], source: str) -> State:
        """Reads this worker's part of stored weights."""
        return assembled(dict(state))

    def select_moments(self, states: Mapping[str, State]) -> Mapping[str, State]:
        return assembled(dict(states))

    def put(self, state: State, source: str, strict: bool = True) -> None:
        """Give the model weights from `select_weights`. A collective."""
        put_weights(self._model, state, source, strict)

    def follow(self) -> None:
        """Have `module` catch up with parameters that have been given other memory."""

    def take_gradients(self) -> None:
        """Move the gradients from the model to `module`."""

    def all_gather_params(self, only: Collection[Tensor] | None = None) -> None:
        """Bring the model's trainable parameters, or `only` those, up to date with `module`. A collective."""


class _ShardLayout(NamedTuple):
    param: nn.Parameter  # the model's
    local_shard: nn.Parameter  # flat, and in the same memory
    chunk: int
    span: slice


class ShardedState(ReplicatedState):
    """`module` has the model's names and buffers, and a flat view of this worker's part of each parameter.

    So the optimizer, the averages and their kernels need to know nothing of sharding. Under FSDP the part is
    a parameter's local rows. Under ZeRO the parameters are whole, and `all_gather_params` fills them.
    """

    is_sliced = True

    def __init__(self, model: nn.Module, ranks: Ranks, bucket_bytes: int) -> None:
        self._model, self._ranks, self._bucket_bytes = model, ranks, bucket_bytes
        self._layouts = {param: self._layout_of(param) for param in model.parameters()}
        self._named = {
            prefix + name: self._layouts[param]
            for module, _, prefix in walk(model)
            for name, param in module._parameters.items()
            if param is not None
        }
        state = plain_state(model)
        if odd := next(
            (name for name, shard in self._named.items() if state.get(name) is not shard.param),
            None,
        ):
            raise InputError(
                f"workers.strategy: the model's state_dict() renames, changes or leaves out {odd}, "
                "so it cannot be saved in slices. Use ddp."
            )
        self.module = self._mirror(model)
        self._trained = self._buckets(
            [shard for shard in self._layouts.values() if shard.param.requires_grad]
        )

    def local_shard(self, param: Tensor) -> Tensor:
        return self._layouts[param].local_shard  # type: ignore[index]

    def weights_to_save(self, state: State) -> State:
        return {
            key: self._slice(key, state[key]) if key in self._named else state.get(key, item)
            for key, item in plain_state(self._model).items()
        }

    def moments_to_save(self, states: Mapping[str, State]) -> Mapping[str, State]:
        return _each_moment(states, self._slice)

    def select_weights(self, state: Mapping[str, Any], source: str) -> State:
        for key, shard in self._named.items():
            if key in state and (shape := state[key].shape) != shard.param.shape:
                shapes = f"{key} has shape {list(shape)}, and the model's has {list(shard.param.shape)}"
                raise InputError(f"The weights in {source} do not fit the task's model: {shapes}.")
        return {
            key: self._select(key, item) if key in self._named else assembled(item)
            for key, item in state.items()
        }

    def select_moments(self, states: Mapping[str, State]) -> Mapping[str, State]:
        return _each_moment({name: states[name] for name in states.keys() & self._named}, self._select)

    @torch.no_grad()
    def put(self, state: State, source: str, strict: bool = True) -> None:
        rest = {key: item for key, item in state.items() if key not in self._named}
        put_weights(self._model, rest, source, strict=False)  # first, since it may add buffers
        if strict and (odd := sorted(state.keys() ^ plain_state(self._model).keys())):
            raise InputError(f"The weights in {source} do not fit the task's model: only one has {odd[0]}.")
        self.follow()
        for key in state.keys() & self._named:
            self._named[key].local_shard.copy_(state[key])
        self._gather(self._buckets(list(self._layouts.values())))

    @torch.no_grad()
    def take_gradients(self) -> None:
        self.follow()
        for param, own, _, span in self._layouts.values():
            if (grad := param.grad) is not None and grad.is_sparse:
                raise InputError("workers.strategy: sparse gradients need ddp. Or use sparse=False.")
            own.grad, param.grad = None if grad is None else _part(grad, span), None

    def all_gather_params(self, only: Collection[Tensor] | None = None) -> None:
        if only is None:
            self._gather(self._trained)
        else:
            self._gather(self._buckets([shard for shard in self._layouts.values() if shard.param in only]))

    def gather_into(self, wholes: Mapping[str, Tensor], slices: Mapping[str, Tensor]) -> None:
        """Fill tensors of the parameters' shapes from every rank's `slices`, by name. A collective.

        For a name that `slices` lacks, the parameter's own slice is taken.
        """
        self.follow()
        shards = []
        for name, whole in wholes.items():
            own = self._named[name]
            values: Any = slices.get(name, own.local_shard).to(whole.device, whole.dtype)
            shards.append(own._replace(param=cast(nn.Parameter, whole), local_shard=values))
        self._gather(self._buckets(shards))

    @torch.no_grad()
    def _layout_of(self, param: nn.Parameter) -> _ShardLayout:
        size, rank = self._ranks.size, self._ranks.rank
        if is_distributed(param):
            chunk = -(-len(param) // size) * param.shape[1:].numel()
        else:
            chunk = -(-param.numel() // size)
        span = slice(min(rank * chunk, param.numel()), min((rank + 1) * chunk, param.numel()))
        return _ShardLayout(param, nn.Parameter(_part(param, span), param.requires_grad), chunk, span)

    def follow(self) -> None:
        """FSDP, cuDNN's recurrent layers and a task that assigns to `.data` move parameters."""
        for param, own, _, span in self._layouts.values():
            if not (is_distributed(param) or param.is_contiguous()):
                param.data = param.data.contiguous()
            own.data = _part(param, span)

    def _mirror(self, module: nn.Module) -> nn.Module:
        mirror = nn.Module()
        mirror._parameters = {
            name: self._layouts[param].local_shard
            for name, param in module._parameters.items()
            if param is not None
        }
        vars(mirror)[STANDS_FOR] = module
        mirror._buffers = module._buffers  # the very dict, since a layer may replace a buffer
        mirror._non_persistent_buffers_set = module._non_persistent_buffers_set
        for name, child in module._modules.items():
            if child is not None:
                mirror._modules[name] = self._mirror(child)
        # torch.compile's wrapper has no name in a checkpoint.
        return mirror._modules.get("_orig_mod") or mirror

    def _slice(self, name: str, local: Tensor) -> LocalShard:
        return LocalShard(local, self._named[name].param.shape, self._named[name].chunk)

    def _select(self, name: str, item: Tensor | LazyShardedTensor) -> Tensor:
        return elements(item, self._named[name].span.start, self._named[name].span.stop)

    def _buckets(self, shards: Sequence[_ShardLayout]) -> list[list[_ShardLayout]]:
        """The whole parameters, in groups of one type that each travel in one message."""
        buckets: list[list[_ShardLayout]] = []
        size = 0
        whole = [shard for shard in shards if shard.chunk and not is_distributed(shard.param)]
        for shard in sorted(whole, key=lambda shard: str(shard.local_shard.dtype)):
            if (
                not buckets
                or size >= self._bucket_bytes
                or shard.local_shard.dtype != buckets[-1][0].local_shard.dtype
            ):
                buckets.append([])
                size = 0
            buckets[-1].append(shard)
            size += shard.param.nbytes
        return buckets

    @torch.no_grad()
    def _gather(self, buckets: list[list[_ShardLayout]]) -> None:
        for bucket in buckets:
            chunks = [shard.chunk for shard in bucket]
            sent = bucket[0].local_shard.new_zeros(sum(chunks))
            for shard, place in zip(bucket, sent.split(chunks), strict=True):
                place[: len(shard.local_shard)] = shard.local_shard
            for shard, columns in zip(bucket, self._ranks.all_gather(sent).split(chunks, dim=1), strict=True):
                shard.param.view(-1).copy_(columns.reshape(-1)[: shard.param.numel()])


def is_distributed(tensor: Tensor) -> bool:
    return hasattr(tensor, "device_mesh")  # importing DTensor takes a second


def _part(tensor: Any, span: slice) -> Tensor:
    return tensor.to_local().detach().view(-1) if is_distributed(tensor) else tensor.detach().view(-1)[span]


def _each_moment(states: Mapping[str, State], change: Callable[[str, Any], Any]) -> dict[str, State]:
    return {
        name: {
            key: change(name, item)
            if isinstance(item, Tensor | LazyShardedTensor) and key not in COUNTERS
            else item
            for key, item in state.items()
        }
        for name, state in states.items()
    }
