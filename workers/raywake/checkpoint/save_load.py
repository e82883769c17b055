"""Saves and loads the files of a checkpoint."""

import json
import math
from collections.abc import Callable, Mapping, Sequence
from contextlib import ExitStack
from dataclasses import dataclass
from functools import cache, partial
from typing import TYPE_CHECKING, Any, NamedTuple, Protocol

from safetensors.torch import load_file
from torch import Tensor, nn

from raywake.checkpoint import atomic
from raywake.checkpoint.manifest import STATE, STATE_TENSORS, Checkpoint, describe, rank_file, weights_file
from raywake.checkpoint.serialization import check_storable, encode
from raywake.checkpoint.sharded import LazyShardedTensor, LocalShard, Stored, assembled
from raywake.checkpoint.state_tree import holds_tensors, pack, unpack
from raywake.errors import InputError
from raywake.modules import buffer_places, is_dense, set_buffer, wrapped_state
from raywake.storage.path import StoragePath
from raywake.storage.transfer import Bytes

if TYPE_CHECKING:
    from raywake.distributed import Ranks

WORKER_STATES = "workers"  # the component that holds what is each worker's own
TEACHERS = "teachers"  # the modes of the modules from `context.average`
RUN_LENGTH = "total_steps"
Metrics = Mapping[str, float | None]


class Component(Protocol):
    """A part of a run that owns its state. A checkpoint holds the weights, and a mapping of these."""

    def state_dict(self) -> Any: ...

    def load_state_dict(self, state: Any, /) -> None: ...


class LeftOut(NamedTuple):
    """The weights that a checkpoint takes from its run's frozen ones."""

    reference: dict[str, str]
    keys: dict[str, dict[str, str]]  # by "base" or average: the model's keys, each with the stored one


@dataclass
class CheckpointState:
    weights: dict[str, dict[str, Any]]  # "base" and each average, as a state_dict of the user's model
    components: dict[str, Any]  # the state of everything else, by name
    frozen: LeftOut | None = None  # what `weights` lacks


@dataclass
class SavePlan:
    """A `CheckpointState` sorted into files. Its tensors are still the live ones; the rest is copied."""

    weights: list[str]
    tensors: dict[str, dict[str, Any]]  # by file
    tree: str  # all the rest, as JSON
    slices: dict[str, dict[str, Any]]  # by file: the tensors of which each rank has a part
    frozen: dict[str, str] | None  # for the manifest

    @classmethod
    def of(cls, contents: CheckpointState) -> "SavePlan":
        tensors: dict[str, dict[str, Any]] = {}
        extras = {}  # what a module's get_extra_state gives need not be a tensor, and a buffer may be sparse
        for name, state in contents.weights.items():
            plain = {key: item for key, item in state.items() if is_plain(item)}
            tensors[weights_file(name)] = plain
            extras[name] = {key: item for key, item in state.items() if key not in plain}
        tensors[STATE_TENSORS] = {}
        tree = pack({"components": contents.components, "extras": extras}, tensors[STATE_TENSORS])
        slices: dict[str, dict[str, Any]] = {}
        for file, group in tensors.items():
            for key, item in group.items():
                if isinstance(item, LocalShard):
                    slices.setdefault(file, {})[key] = item.describe()
                    group[key] = item.local
                if isinstance(group[key], Tensor):
                    check_storable(key, group[key])
        if slices:
            tree["slices"] = slices
        reference = None
        if contents.frozen:
            reference, tree["frozen"] = contents.frozen
        return cls(list(contents.weights), tensors, json.dumps(tree), slices, reference)

    def whole_size(self, file: str) -> int:
        """The bytes of a file's tensors, with all the ranks' parts of each."""
        shapes = {key: entry["shape"] for key, entry in self.slices.get(file, {}).items()}
        items = self.tensors[file].items()
        return sum(math.prod(shapes.get(key, item.shape)) * item.dtype.itemsize for key, item in items)

    def write(self, folder: StoragePath, step: int, metrics: Metrics) -> Checkpoint:
        """Write every file and then the manifest, so that a killed save leaves no checkpoint."""
        with atomic.saving(folder, [*self.tensors, STATE]):
            files = _write_files(folder, self.tensors, self.tree)
            checkpoint = self._checkpoint(folder, step, metrics, files, None)
            checkpoint.commit()
        return checkpoint

    def write_together(
        self, ranks: "Ranks", parent: StoragePath, name: Callable[[], str], step: int, metrics: Metrics
    ) -> Checkpoint:
        """Each rank writes its shards. Rank 0 names the directory, adds what is not sharded, and commits."""
        if ranks.size == 1 and not self.slices:
            return self.write(parent / name(), step, metrics)
        is_first = ranks.rank == 0
        own = {}
        for file, group in self.tensors.items():
            keys = group if is_first else self.slices.get(file, {})
            own[rank_file(file, ranks.rank)] = {key: group[key] for key in keys}
        tree = self.tree if is_first else None
        # Each stage goes through `all_gather_object`, which raises one rank's error on all of them.
        with ExitStack() as saving:

            def begin() -> str:
                if not is_first:
                    return ""
                chosen = name()
                names = [rank_file(file, rank) for rank in range(ranks.size) for file in self.tensors]
                saving.enter_context(atomic.saving(parent / chosen, [*names, STATE]))
                return chosen

            folder = parent / ranks.all_gather_object(begin)[0]
            written = ranks.all_gather_object(lambda: _write_files(folder, own, tree))
            files = {file: entry for entries in written for file, entry in entries.items()}
            checkpoint = self._checkpoint(folder, step, metrics, files, ranks.size)

            def commit() -> None:
                if is_first:
                    checkpoint.commit()

            ranks.all_gather_object(commit)
        return checkpoint

    def _checkpoint(
        self, folder: StoragePath, step: int, metrics: Metrics, files: dict[str, Any], ranks: int | None
    ) -> Checkpoint:
        return Checkpoint(folder, step, dict(metrics), self.weights, files, folder.name, ranks, self.frozen)


def is_plain(item: Any) -> bool:
    """Whether an entry of a `state_dict` can stand in a file of weights."""
    return isinstance(item, LazyShardedTensor | LocalShard) or (isinstance(item, Tensor) and is_dense(item))


def _write_files(
    folder: StoragePath, tensors: Mapping[str, Mapping[str, Stored]], tree: str | None
) -> dict[str, Any]:
    def write(name: str, chunks: list[Bytes]) -> dict[str, Any]:
        folder.write(name, *chunks)
        return describe(chunks)

    files = {name: write(name, encode(group)) for name, group in tensors.items()}
    if tree is not None:
        files[STATE] = write(STATE, [tree.encode()])
    return files


def save(folder: StoragePath, step: int, metrics: Metrics, contents: CheckpointState) -> Checkpoint:
    return SavePlan.of(contents).write(folder, step, metrics)


def _read_file(checkpoint: Checkpoint, name: str) -> dict[str, Tensor]:
    with checkpoint.verified(name) as path:
        return load_file(path)


def _read_tensors(checkpoint: Checkpoint, name: str, tree: dict[str, Any]) -> dict[str, Any]:
    if not checkpoint.ranks:
        return _read_file(checkpoint, name)
    file_of = cache(lambda rank: _read_file(checkpoint, rank_file(name, rank)))

    def part(key: str, rank: int) -> Tensor:
        return file_of(rank)[key]

    slices = tree.get("slices", {}).get(name, {})
    return file_of(0) | {
        key: LazyShardedTensor.described(entry, partial(part, key)) for key, entry in slices.items()
    }


def _read_tree(checkpoint: Checkpoint) -> dict[str, Any]:
    with checkpoint.verified(STATE) as path:
        return json.loads(path.read_text())


def load_weights(checkpoint: Checkpoint, weights: str, lazy: bool = False) -> dict[str, Any]:
    """The `state_dict` of "base" or of an average.

    With `lazy`, sharded tensors stay `LazyShardedTensor`, and reading one later may raise `DamageError`.
    """
    return _load_weights(checkpoint, weights, _read_frozen(checkpoint), lazy)


def _load_weights(checkpoint: Checkpoint, weights: str, frozen: dict[str, Any], lazy: bool) -> dict[str, Any]:
    tree = _read_tree(checkpoint)
    state = _read_weight_tensors(checkpoint, weights, tree, frozen)
    if extras := tree["extras"][weights]:
        state |= unpack(extras, _read_tensors(checkpoint, STATE_TENSORS, tree))
    return state if lazy else assembled(state)


def _read_weight_tensors(
    checkpoint: Checkpoint, weights: str, tree: dict[str, Any], frozen: dict[str, Any]
) -> dict[str, Any]:
    own = _read_tensors(checkpoint, checkpoint.weights_file(weights), tree)
    return own | {key: frozen[stored] for key, stored in tree.get("frozen", {}).get(weights, {}).items()}


def _read_frozen(checkpoint: Checkpoint) -> dict[str, Any]:
    frozen = checkpoint.frozen_weights()
    return _read_tensors(frozen, weights_file("base"), _read_tree(frozen)) if frozen else {}


def frozen_keys(checkpoint: Checkpoint, weights: str) -> dict[str, str]:
    """The keys that the checkpoint leaves out of these weights, each with its key in the frozen ones."""
    return _read_tree(checkpoint)["frozen"][weights]


def describe_components(checkpoint: Checkpoint) -> dict[str, Any]:
    """The components as `pack` left them, without reading any tensor."""
    return _read_tree(checkpoint)["components"]


def load_component(checkpoint: Checkpoint, name: str) -> Any:
    """One component's state, or None. The file of the optimizer's tensors is read only if it must be."""
    tree = _read_tree(checkpoint)
    packed = tree["components"].get(name)
    return unpack(packed, _read_tensors(checkpoint, STATE_TENSORS, tree) if holds_tensors(packed) else {})


def first_workers_state(checkpoint: Checkpoint) -> dict[str, Any]:
    """Rank 0's own state, which goes with the weights wherever they are used."""
    return (load_component(checkpoint, WORKER_STATES) or [{}])[0]


def for_inference(checkpoint: Checkpoint) -> dict[str, Any]:
    """The components of a final model or an export."""
    state = first_workers_state(checkpoint)
    components = {name: load_component(checkpoint, name) for name in (TEACHERS, RUN_LENGTH)}
    return {name: item for name, item in (components | {WORKER_STATES: state and [state]}).items() if item}


def copy_weights(source: Checkpoint, weights: str, folder: StoragePath) -> dict[str, Any]:
    """Write one set of weights into `folder` as one file. Returns its entry for a manifest."""
    name = weights_file(weights)
    if not source.is_plain:
        tensors = _read_weight_tensors(source, weights, _read_tree(source), _read_frozen(source))
        return _write_files(folder, {name: tensors}, None)
    source.copy_file(name, folder)
    return {name: source.files[name]}


def copy_inference_state(source: Checkpoint, weights: Sequence[str], folder: StoragePath) -> dict[str, Any]:
    """Write the state files that go with `copy_weights` of these. Returns their entries for a manifest."""
    tree = _read_tree(source)
    packed = {name: tree["extras"][name] for name in weights}
    tensors = _read_tensors(source, STATE_TENSORS, tree) if any(packed.values()) else {}
    extras = {name: unpack(item, tensors) for name, item in packed.items()}
    plan = SavePlan.of(CheckpointState(extras, for_inference(source)))
    return _write_files(folder, {STATE_TENSORS: plan.tensors[STATE_TENSORS]}, plan.tree)


def load(checkpoint: Checkpoint, lazy: bool = False) -> CheckpointState:
    tree = _read_tree(checkpoint)
    components = unpack(tree["components"], _read_tensors(checkpoint, STATE_TENSORS, tree))
    frozen = _read_frozen(checkpoint)
    weights = {name: _load_weights(checkpoint, name, frozen, lazy) for name in checkpoint.weights}
    return CheckpointState(weights, components if lazy else assembled(components))


def put_weights(model: nn.Module, state: Mapping[str, Any], source: str, strict: bool = True) -> None:
    """Load plainly keyed weights into a model whose parts may be compiled."""
    _fit_buffers(model, state)
    try:
        model.load_state_dict(wrapped_state(model, state), strict)
    except RuntimeError as error:
        raise InputError(f"The weights in {source} do not fit the task's model. {error}") from None


def _fit_buffers(model: nn.Module, state: Mapping[str, Any]) -> None:
    """Make the model's buffers fit `state`: training may have resized one, or filled one that was None."""
    for key, (module, name) in buffer_places(model).items():
        value = state.get(key)
        if not isinstance(value, Tensor):
            continue
        buffer = module._buffers[name]
        if buffer is None or buffer.shape != value.shape or not is_dense(value):
            set_buffer(module, name, value, next(model.parameters()).device)
        elif is_dense(buffer) and 0 in buffer.stride():  # torch cannot copy into an expanded tensor
            buffer.data = buffer.data.contiguous()
