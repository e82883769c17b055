"""Keeps a model's buffers, such as BatchNorm's statistics, equal on all ranks and free of skipped steps."""

from collections.abc import Mapping

import torch
import torch.distributed as dist
from torch import Tensor, nn

from raywake.distributed import Ranks
from raywake.modules import buffer_places, is_dense, own_buffers, plain_modules, saved_buffers, unexpanded
from raywake.optim.kernels.fingerprint import fingerprint

Layout = dict[str, tuple[torch.dtype, torch.Size]]


class Buffers:
    """Works on the dense buffers of the `state_dict`, in a few operations for each of their types.

    A buffer whose size differs between the ranks, such as a table that grows with the longest input, stays
    each rank's own. So does one that the model was not built with.
    """

    def __init__(self, model: nn.Module, ranks: Ranks) -> None:
        self._modules, self._ranks = plain_modules(model), ranks
        self._holders = [module._buffers for module in self._modules.values()]
        self._declared = set(buffer_places(model))  # alike on all ranks
        self._fingerprint: object = None
        self._replacements = 0
        self._alive: list[object] = []
        self._live: dict[str, Tensor] = {}
        self._remembered: Layout = {}
        self._agreed: Layout | None = None  # this rank's, when the ranks last compared theirs
        self._before, self._now, self._shared = (_FlatCopy({}, ranks.device) for _ in range(3))

    def share(self) -> None:
        """Give every rank the buffers of rank 0. Before the update, so that their averages are equal too."""
        if self._ranks.size == 1 or not self._declared:
            return
        self._follow()
        if self._ranks.any(self._agreed is not self._now.layout):
            self._agreed = self._now.layout
            layouts = self._ranks.all_gather_object(lambda: self._now.layout)
            common = [key for key, own in layouts[0].items() if all(it.get(key) == own for it in layouts)]
            shared = {key: self._live[key] for key in common if key in self._declared}
            self._shared = _FlatCopy(shared, self._ranks.device)
        if not self._shared.layout:
            return
        if self._ranks.rank == 0:
            self._shared.read(self._live)
        dist.broadcast(self._shared.flat, src=0)
        if self._ranks.rank:
            self._shared.write(self._live)

    def unshared(self) -> dict[str, Tensor]:
        """The buffers of the `state_dict` that `share` has left as this rank has them."""
        self._follow()
        shared = {id(self._live[key]) for key in self._shared.layout if key in self._live}
        return {key: item for key, item in self._saved().items() if id(item) not in shared and item.numel()}

    def irregular(self) -> list[str]:
        """The keys of the buffers that `restore` leaves alone, or that the ranks do not share."""
        if self._ranks.size > 1:
            return list(self.unshared())
        return [key for key, item in self._saved().items() if not is_dense(item)]

    def replacements(self) -> int:
        """A count that grows whenever a layer adds, replaces or resizes a buffer."""
        self._follow()
        return self._replacements

    def remember(self) -> None:
        """Keep the present values, for `restore`."""
        self._follow()
        self._remembered = self._now.layout
        self._before.read(self._live)

    def restore(self, condition: Tensor) -> None:
        """Undo what the forward passes did: a NaN in BatchNorm's statistics would stay for good."""
        self._follow()
        if self._live:
            self._now.read(self._live)
            torch.where(condition, self._before.flat, self._now.flat, out=self._now.flat)
            self._now.write(self._live)

    def undo(self) -> bool:
        """Put back what `remember` has kept. Returns false if some buffer has since changed its size."""
        self.restore(torch.ones((), dtype=torch.bool, device=self._ranks.device))
        return self._now.layout == self._remembered

    def _saved(self) -> dict[str, Tensor]:
        modules = self._modules.items()
        return {
            prefix + name: item for prefix, module in modules for name, item in saved_buffers(module).items()
        }

    def _follow(self) -> None:
        """A layer may replace or resize a buffer. One that has a new size has no old value to go back to."""
        found = fingerprint(self._holders)
        if found == self._fingerprint:
            return
        self._replacements += 1
        # A fingerprint holds addresses, which nothing else may take while it is in use.
        held = [item for module in self._modules.values() for item in own_buffers(module).values()]
        self._fingerprint, self._alive = found, [(item, item.detach()) for item in held]
        keys = {
            id(item): (key, item) for key, item in self._saved().items() if is_dense(item) and item.numel()
        }
        self._live = dict(keys.values())
        if _layout(self._live) != self._now.layout:
            old = self._before
            self._before, self._now = (_FlatCopy(self._live, self._ranks.device) for _ in range(2))
            kept = {
                key: view for key, view in old.views.items() if old.layout[key] == self._now.layout.get(key)
            }
            self._before.read(self._live | kept)


def _layout(tensors: Mapping[str, Tensor]) -> Layout:
    return {key: (tensor.dtype, tensor.shape) for key, tensor in tensors.items()}


class _FlatCopy:
    """One block of bytes with room for some tensors. The widest type comes first, so each is aligned."""

    def __init__(self, tensors: Mapping[str, Tensor], device: torch.device) -> None:
        self.layout = _layout(tensors)
        keys = sorted(tensors, key=lambda key: -tensors[key].itemsize)
        sizes = [tensors[key].nbytes for key in keys]
        self.flat = torch.zeros(sum(sizes), dtype=torch.uint8, device=device)
        self.views = {
            key: part.view(tensors[key].dtype).view(tensors[key].shape)
            for key, part in zip(keys, self.flat.split(sizes), strict=True)
        }
        # A GPU copies a list in one launch only if its tensors are of one type.
        types = {tensor.dtype for tensor in tensors.values()}
        self._groups = [[key for key in keys if tensors[key].dtype == kind] for kind in types]

    @torch.no_grad()
    def read(self, tensors: Mapping[str, Tensor]) -> None:
        for keys in self._groups:
            torch._foreach_copy_([self.views[key] for key in keys], [tensors[key] for key in keys])

    @torch.no_grad()
    def write(self, tensors: Mapping[str, Tensor]) -> None:
        for keys in self._groups:
            targets, values = [tensors[key] for key in keys], [self.views[key] for key in keys]
            for number, target in enumerate(targets):
                if 0 in target.stride():  # torch cannot copy into an expanded tensor
                    once = unexpanded(target)
                    targets[number], values[number] = target[once], values[number][once]
            torch._foreach_copy_(targets, values)
