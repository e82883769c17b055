"""Where each storage is said to be."""

import weakref
from dataclasses import dataclass, field

import torch
from torch import Tensor

GPU, CPU = torch.device("cuda", 0), torch.device("cpu")


@dataclass(eq=False)
class Memory:
    on_gpu: bool
    pinned: bool = False
    side_stream: object = None  # on which it was allocated, if not on the main one
    ticket: int = 0  # its place in that stream's work
    recorded: list = field(default_factory=list)  # the streams given to `record_stream`


def storage_of(tensor):
    tensor = getattr(tensor, "_local_tensor", tensor)  # a DTensor's
    if tensor.layout == torch.sparse_coo:
        tensor = tensor._values()
    elif tensor.layout != torch.strided:
        tensor = tensor.values()
    return tensor.untyped_storage()


def tensors_in(item):
    if isinstance(item, Tensor):
        yield item
    elif isinstance(item, list | tuple):
        for part in item:
            yield from tensors_in(part)


class Memories:
    def __init__(self):
        self._known = weakref.WeakKeyDictionary()
        self.registered = set()  # the addresses given to cudaHostRegister

    def of(self, tensor, on_gpu=False, **rest):
        """The arguments describe a storage that is seen for the first time."""
        storage = storage_of(tensor)
        if (memory := self._known.get(storage)) is None:
            memory = self._known[storage] = Memory(on_gpu and not tensor.is_meta, **rest)
        return memory

    def is_pinned(self, tensor):
        return self.of(tensor).pinned or storage_of(tensor).data_ptr() in self.registered

    def gpu_spans(self):
        """The first address and the size of each storage on the GPU."""
        known = self._known.data.copy()  # other threads may add to it
        storages = [ref() for ref, memory in known.items() if memory.on_gpu]
        return [(item.data_ptr(), item.nbytes()) for item in storages if item is not None]
