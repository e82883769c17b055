"""`torch.cuda`, autocast and futures, as they are on a machine with one H100."""

import sys
import time
from contextlib import contextmanager, nullcontext
from functools import partial
from types import SimpleNamespace

import torch

from shadow import callers
from shadow.memory import tensors_in
from shadow.state import Queue


class Stream:
    def __init__(self, shadow, queue):
        self._shadow, self.queue = shadow, queue

    def record_event(self, event=None):
        (event := event or Event(self._shadow)).record(self)
        return event

    def wait_event(self, event):
        self._shadow.wait(self.queue, event.queue, event.ticket)

    def wait_stream(self, other):
        self.wait_event(other.record_event())

    def synchronize(self):
        self._shadow.sync("Stream.synchronize")


class Event:
    def __init__(self, shadow, enable_timing=False, blocking=False):
        self._shadow, self._is_timed, self._time = shadow, enable_timing, None

    def record(self, stream=None):
        self.queue = stream.queue if stream else self._shadow.queue
        self.ticket, self._time = self.queue.tickets, time.perf_counter()
        self._downloads = list(self._shadow.arriving)

    def query(self):
        if self._time is not None:
            self._shadow.arriving[:] = [item for item in self._shadow.arriving if item not in self._downloads]
        return True

    def synchronize(self):
        self._shadow.sync("Event.synchronize")

    def elapsed_time(self, end):
        if not all(event._is_timed and event._time is not None for event in (self, end)):
            raise ValueError("Both events must be made with enable_timing=True, and be recorded.")
        return 1000 * (end._time - self._time)


class Cuda:
    """What it lacks raises, as it does on any machine without a GPU."""

    def __init__(self, real, own):
        vars(self).update(_real=real, _own=own)

    def __getattr__(self, name):
        if name in self._own and not callers.is_library(sys._getframe(1)):
            return self._own[name]
        return getattr(self._real, name)


def _functions(shadow):
    @contextmanager
    def stream(chosen):
        before = shadow.thread.side_stream
        shadow.thread.side_stream = None if chosen.queue is shadow.main else chosen.queue
        try:
            yield
        finally:
            shadow.thread.side_stream = before

    def ignored(*_):
        pass

    def set_sync_debug_mode(mode):
        shadow.forbids_syncs = mode == "error"

    def allocated(device=None):
        with torch._C.DisableTorchFunction():
            return sum(size for _, size in shadow.memories.gpu_spans())

    registered = shadow.memories.registered
    runtime = SimpleNamespace(
        cudaHostRegister=lambda address, size, flags: registered.add(address) or 0,
        cudaHostUnregister=registered.remove,
    )
    return {
        "is_available": lambda: True,
        "device_count": lambda: 1,
        "current_device": lambda: 0,
        "get_device_name": lambda device=None: "The shadow GPU",
        "get_device_capability": lambda device=None: (9, 0),
        "device": lambda device: nullcontext(),
        "Stream": lambda device=None: Stream(shadow, Queue()),
        "Event": partial(Event, shadow),
        "current_stream": lambda device=None: Stream(shadow, shadow.queue),
        "stream": stream,
        "synchronize": lambda device=None: shadow.sync("synchronize"),
        "set_sync_debug_mode": set_sync_debug_mode,
        "max_memory_allocated": allocated,
        "mem_get_info": lambda device=None: (2**34, 2**34),
        "cudart": lambda: runtime,
    } | dict.fromkeys(["set_device", "manual_seed", "reset_peak_memory_stats", "_sleep"], ignored)


def install(shadow, patch):
    def record_stream(tensor, stream):
        with torch._C.DisableTorchFunction():
            memory = shadow.memory(tensor)
        if not memory.on_gpu or tensor.layout != torch.strided:
            shadow.note("fault", "record_stream takes only a dense GPU tensor")
        memory.recorded.append(stream.queue)

    patch.setattr(torch, "cuda", Cuda(torch.cuda, _functions(shadow)))
    patch.setattr(torch.Tensor, "record_stream", record_stream)
    _use_the_cpus_autocast(patch)
    _hand_over_in_futures(shadow, patch)


def _use_the_cpus_autocast(patch):
    is_enabled = torch.is_autocast_enabled

    def on_cpu(start):
        def started(self, device_type="cuda", *arguments, **keywords):
            if device_type == "cuda" and not callers.is_torch(callers.caller()):
                device_type = "cpu"
            start(self, device_type, *arguments, **keywords)

        return started

    for kind in (torch.autocast, torch.amp.GradScaler):
        patch.setattr(kind, "__init__", on_cpu(kind.__init__))
    patch.setattr(torch, "is_autocast_enabled", lambda device_type="cuda": is_enabled("cpu"))


def _hand_over_in_futures(shadow, patch):
    """A future that names its devices makes its reader's stream wait, and calls `record_stream`."""
    future = torch.futures.Future
    start, set_result = future.__init__, future.set_result

    def with_devices(self, *, devices=None):
        start(self)
        self.has_devices = bool(devices)

    def handed_over(self, result):
        with torch._C.DisableTorchFunction():
            for memory in map(shadow.memory, tensors_in(result)):
                if self.has_devices:
                    memory.side_stream = None
                elif memory.on_gpu and shadow.thread.side_stream:
                    shadow.note("fault", "a side stream's result in a future that names no devices")
        set_result(self, result)

    patch.setattr(future, "__init__", with_devices)
    patch.setattr(future, "set_result", handed_over)
