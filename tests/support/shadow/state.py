"""The shadow GPU's state, which its parts share."""

import threading

from shadow import callers
from shadow.log import Event, Log
from shadow.memory import Memories


class Queue:
    """A stream's work. It is all done at once, so only its order is kept."""

    def __init__(self):
        self.tickets = 0
        self.waited = {}  # for each other queue, up to which ticket
        self.uploads = []  # (ticket, event) that no other queue has waited for yet


class PerThread(threading.local):
    side_stream = None
    in_backward = False  # of a GPU tensor. Autograd makes its tensors unseen, and they are on the GPU


class Shadow:
    def __init__(self):
        self.log, self.memories, self.thread, self.main = Log(), Memories(), PerThread(), Queue()
        self.nccl_groups = []
        self.arriving = []  # host memory that a download is still writing
        self.forbids_syncs = False

    @property
    def queue(self):
        return self.thread.side_stream or self.main

    def memory(self, tensor):
        return self.memories.of(tensor, self.thread.in_backward)

    def place(self, tensor, on_gpu, pinned=False):
        """Say where an operation's result is, unless it is a view of known memory."""
        side = self.thread.side_stream if on_gpu else None
        if side:
            side.tickets += 1
        self.memories.of(tensor, on_gpu, pinned=pinned, side_stream=side, ticket=side.tickets if side else 0)
        return tensor

    def note(self, kind, what):
        event = Event(kind, what, callers.line(), self.log.step)
        if kind == "upload" and (side := self.thread.side_stream):
            side.uploads.append((side.tickets, event))
        else:
            self.log.events.append(event)

    def sync(self, what):
        self.note("sync", what)
        self.arriving.clear()
        if self.forbids_syncs:
            raise RuntimeError(f"called a synchronizing CUDA operation: {what}")

    def wait(self, waiting, other, ticket):
        """A side stream's uploads count for the step that waits for them, whenever a thread made them."""
        waiting.waited[other] = max(ticket, waiting.waited.get(other, 0))
        while other.uploads and other.uploads[0][0] <= ticket:
            self.log.events.append(other.uploads.pop(0)[1]._replace(step=self.log.step))

    def use(self, memory):
        """Check that the current stream may work on this GPU memory."""
        if memory.side_stream in (None, self.queue):
            return
        if self.queue.waited.get(memory.side_stream, 0) < memory.ticket:
            self.note("fault", "used without waiting for the stream that writes it")
        if self.queue not in memory.recorded:
            self.note("fault", "used on another stream without record_stream")
