"""Sees each torch call: answers about devices, carries out moves, and places the results."""

import threading

import torch
from torch import Tensor
from torch.overrides import TorchFunctionMode
from torch.utils import _device as default_device

from shadow import callers, rules, transfers
from shadow.memory import CPU, GPU, tensors_in

ON_THE_GPU = {"device": GPU, "is_cpu": False, "is_cuda": True}
ALLOCATES_ON_THE_GPU = "torch.distributed.fsdp", "torch.amp.grad_scaler"  # though they name the CPU
TOUCHES_NO_VALUES = {
    *("__set__", "__len__", "__hash__", "size", "dim", "ndimension", "numel", "stride", "storage_offset"),
    *("data_ptr", "untyped_storage", "element_size", "is_floating_point", "is_complex", "is_contiguous"),
    *("device", "_parse_to", "_set_grad_enabled", "_has_compatible_shallow_copy_type", "is_set_to"),
    *("backward", "grad", "register_hook", "register_post_accumulate_grad_hook", "requires_grad_"),
}


class Operations(TorchFunctionMode):
    def __init__(self, shadow):
        super().__init__()
        self._shadow = shadow

    def __torch_function__(self, function, types, arguments=(), keywords=None):
        shadow, name, keywords = self._shadow, getattr(function, "__name__", ""), dict(keywords or {})
        if name == "__get__":
            return self._attribute(function, arguments[0])
        if name in TOUCHES_NO_VALUES:
            return function(*arguments, **keywords)
        if name in transfers.METHODS and not self._is_torchs_own_move(name):
            return transfers.METHODS[name](shadow, *arguments, **keywords)
        if keywords.get("device") is None and function in default_device._device_constructors():
            keywords["device"] = default_device.CURRENT_DEVICE
        if name == "as_tensor" and isinstance(arguments[0], Tensor):
            return transfers.to(shadow, *arguments, **keywords)
        if name == "layer_norm" and torch.is_autocast_enabled("cpu") and shadow.memory(arguments[0]).on_gpu:
            function = _layer_norm_in_fp32
        return self._compute(function, name, arguments, keywords)

    def _is_torchs_own_move(self, name):
        """torch has been told that the GPU is the CPU, so a move to there is none."""
        return name == "to" and callers.gets_the_truth(callers.caller())

    def _attribute(self, getter, tensor):
        name, value = getattr(getter.__self__, "__name__", ""), getter(tensor)
        if name == "grad" and value is not None:
            self._shadow.memories.of(value, self._shadow.memory(tensor).on_gpu)
        elif name in ON_THE_GPU and self._shadow.memory(tensor).on_gpu:
            return value if callers.gets_the_truth(callers.caller()) else ON_THE_GPU[name]
        return value

    def _compute(self, function, name, arguments, keywords):
        shadow, caller = self._shadow, callers.caller()
        call = rules.Call(shadow, name, arguments, keywords)
        device = keywords.get("device")
        on_gpu = bool(call.on_gpu)
        if not callers.gets_the_truth(caller):
            on_gpu = on_gpu if device is None else transfers.is_gpu(device)
            rules.check_devices(call, makes_gpu_tensor=on_gpu)
        elif device is not None:
            means_the_gpu = shadow.thread.in_backward or caller.startswith(ALLOCATES_ON_THE_GPU)
            on_gpu = on_gpu or means_the_gpu or transfers.is_gpu(device)
        rules.check_reads(call)
        if device is not None and transfers.is_gpu(device):
            keywords["device"] = CPU
        pinned = keywords.pop("pin_memory", False)
        result = function(*arguments, **keywords)
        for tensor in tensors_in(result):
            shadow.place(tensor, on_gpu, pinned)
        return result


def _layer_norm_in_fp32(x, *arguments, **keywords):
    """As under CUDA's autocast. The CPU's would leave a transformer's residual stream in 16 bits."""
    return torch.nn.functional.layer_norm(x.float(), *arguments, **keywords)


def follow_threads_and_backward(shadow, patch):
    """A mode belongs to one thread, and is off inside the calls that it sees, of which `backward` is one."""
    start, run_backward = threading.Thread.start, torch.autograd._engine_run_backward

    def start_on_shadow(thread):
        run = thread.run

        def run_on_shadow():
            with Operations(shadow):
                run()

        if not thread.daemon:  # a library's daemon may outlive the shadow
            thread.run = run_on_shadow
        start(thread)

    def backward_on_shadow(roots, *arguments, **keywords):
        with torch._C.DisableTorchFunction():
            on_gpu = any(shadow.memory(root).on_gpu for root in tensors_in(roots))
        before, shadow.thread.in_backward = shadow.thread.in_backward, on_gpu
        try:
            with Operations(shadow):
                return run_backward(roots, *arguments, **keywords)
        finally:
            shadow.thread.in_backward = before

    patch.setattr(threading.Thread, "start", start_on_shadow)
    patch.setattr(torch.autograd, "_engine_run_backward", backward_on_shadow)
