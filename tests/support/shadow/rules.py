"""Which operations CUDA refuses, and which make the host wait."""

import torch
from torch import Tensor

from shadow.memory import tensors_in

READS = {
    *("item", "tolist", "__bool__", "__float__", "__int__", "__index__", "__contains__", "is_nonzero"),
    *("equal", "allclose", "__format__", "__repr__", "__reduce_ex__"),
}
SIZED_BY_VALUES = {"nonzero", "argwhere", "unique", "unique_consecutive", "masked_select", "bincount"}
TAKE_NUMBERS = {"arange", "full", "linspace", "zeros", "ones", "empty"}  # and read any tensor given for one
ALWAYS_WAIT = READS | SIZED_BY_VALUES | TAKE_NUMBERS
FROM_HOST_DATA = {"tensor", "as_tensor", "new_tensor"}
TO_NUMPY = {"numpy", "__array__"}
MAY_MIX = {"view_as", "expand_as", "reshape_as", "_pack_padded_sequence", "_pad_packed_sequence"}
RECURRENT = {"lstm", "gru", "rnn_tanh", "rnn_relu"}  # a packed sequence's sizes stay on the host


class Call:
    def __init__(self, shadow, name, arguments, keywords):
        self.shadow, self.name, self.arguments, self.keywords = shadow, name, arguments, keywords
        self.given = list(tensors_in([*arguments, *keywords.values()]))
        self.on_gpu = [tensor for tensor in self.given if shadow.memory(tensor).on_gpu]

    def is_on_gpu(self, item):
        return any(item is tensor for tensor in self.on_gpu)


def check_reads(call):
    shadow, name = call.shadow, call.name
    for tensor in call.on_gpu:
        shadow.use(shadow.memory(tensor))
    if call.on_gpu and _reads_values(call):
        shadow.sync(name)
    elif name in READS | TO_NUMPY and any(shadow.memory(item) in shadow.arriving for item in call.given):
        shadow.note("fault", "read before its download has ended")


def _reads_values(call):
    name, keywords = call.name, call.keywords
    if name == "where":
        return len(call.arguments) + len(keywords) == 1
    if name == "repeat_interleave":
        repeats = keywords.get("repeats", call.arguments[:2][-1])
        return call.is_on_gpu(repeats) and "output_size" not in keywords
    if name == "one_hot":
        return len(call.arguments) == 1 and "num_classes" not in keywords
    return name in ALWAYS_WAIT or call.is_on_gpu(keywords.get("alpha"))


def check_devices(call, makes_gpu_tensor):
    shadow, name = call.shadow, call.name
    if name in FROM_HOST_DATA:
        if makes_gpu_tensor:
            shadow.note("upload", name)
            shadow.sync("a blocking upload")
    elif name in ("__getitem__", "__setitem__"):
        _check_index(call)
    elif call.on_gpu and name in TO_NUMPY:
        shadow.note("fault", "numpy() of a GPU tensor")
    elif call.on_gpu and name not in MAY_MIX and name not in RECURRENT:
        on_host = [tensor for tensor in call.given if not call.is_on_gpu(tensor)]
        is_in_place = name.startswith("__i") or (name.endswith("_") and not name.endswith("__"))
        written = call.arguments[0] if is_in_place else call.keywords.get("out")
        # A host tensor of no dimensions counts as a number.
        if any(tensor.ndim or tensor is written for tensor in on_host):
            shadow.note("fault", f"two devices in {name}")


def _check_index(call):
    shadow, (tensor, index, *value) = call.shadow, call.arguments
    parts = index if isinstance(index, tuple) else (index,)
    if not call.is_on_gpu(tensor):
        if any(call.is_on_gpu(part) and part.ndim for part in parts):
            shadow.note("fault", "a GPU index into a host tensor")
        elif call.on_gpu:
            shadow.sync("a blocking download")
        return
    fills = bool(value) and not isinstance(value[0], Tensor)
    if any(_index_waits(call, part, fills) for part in parts):
        shadow.sync("indexing")
    elif value and not call.is_on_gpu(value[0]):
        is_number = fills or not value[0].ndim
        if not (is_number and tensor[index].ndim):  # torch fills a slice, but copies to a single element
            shadow.sync("a blocking upload")


def _index_waits(call, part, fills):
    if isinstance(part, slice):
        return any(call.shadow.memory(bound).on_gpu for bound in tensors_in([part.start, part.stop]))
    if not isinstance(part, Tensor):
        return isinstance(part, list)
    if not call.is_on_gpu(part):
        return part.ndim > 0
    return not fills if part.dtype == torch.bool else part.ndim == 0
