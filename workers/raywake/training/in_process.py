"""Runs the training loop in the calling process, without Ray, for `workers.count=0`."""

import sys
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import ExitStack, contextmanager

import torch
import torch.distributed as dist

from raywake.checkpoint.manifest import Checkpoint
from raywake.checkpoint.retention import to_prune
from raywake.checkpoint.store import remove_pruned
from raywake.data.sources.ray_data import RowStream
from raywake.devices import keep_freed_memory, release_memory, select_device
from raywake.distributed import init_process_group
from raywake.environment import LOOPBACK, environment
from raywake.errors import InputError
from raywake.events import Emit, Event, Message, Outcome
from raywake.job import Job
from raywake.seeds import host_generators_kept
from raywake.training import loop
from raywake.training.micro_batch_size import MicroBatchHalved
from raywake.training.recovery.offers import Offer, Rescue, newest_rescue


class InProcessRuntime:
    """The loop's `Runtime` without Ray. It prunes checkpoints by the same rule as Ray's store."""

    def __init__(
        self, job: Job, device: torch.device, emit: Emit, stop_requested: Callable[[], bool]
    ) -> None:
        self.device = device
        self.streams: Mapping[str, RowStream] = {}  # the loop itself iterates over a task's Ray datasets
        self._config, self._emit, self._stop_requested = job.config, emit, stop_requested
        self._is_rank0 = dist.get_rank() == 0
        self._kept: list[Checkpoint] = []

    def register(self, checkpoints: Sequence[Checkpoint]) -> None:
        if not self._is_rank0:
            return
        self._kept += checkpoints
        for checkpoint in to_prune(self._kept, self._config):
            self._kept.remove(checkpoint)
            remove_pruned(checkpoint.folder)

    def wait_for_pruning(self) -> None:
        """`register` has done it already."""

    def leave(self, error: BaseException) -> None:
        pass

    def rescue(self, offer: Offer, save: Callable[[Rescue], int | Message | None]) -> None:
        rescue = newest_rescue({0: offer}, offer.own_states, dist.get_world_size())
        if rescue is None or not self._is_rank0:
            return
        self._stop_requested()  # raises if another process has taken the run
        if (result := save(rescue)) is not None:
            self._emit(result if isinstance(result, Message) else Message(f"Step {result} is saved."))

    def emit(self, event: Event) -> None:
        if self._is_rank0:
            self._emit(event)

    def stop_requested(self) -> bool:
        return self._stop_requested()


def train_in_process(
    job: Job, use_gpu: bool, threads: int, emit: Emit, stop_requested: Callable[[], bool]
) -> Outcome:
    device = select_device(use_gpu)
    if use_gpu and device.type == "cpu":
        raise InputError(
            f"workers.gpu: this machine has a GPU, but torch {torch.__version__} cannot use it. "
            "Install a driver that fits this build of torch, or set workers.gpu=false."
        )
    with _as_only_worker(job, device, threads):
        while True:
            try:
                return loop.train(job, InProcessRuntime(job, device, emit, stop_requested))
            except MicroBatchHalved as halved:
                emit(Message(str(halved), warning=True))
            release_memory()


@contextmanager
def _as_only_worker(job: Job, device: torch.device, threads: int) -> Iterator[None]:
    """Set the process up as a single Ray worker is, and afterwards put back what its caller had."""
    if dist.is_initialized() and dist.get_world_size() > 1:
        raise InputError(
            "workers.count=0 trains in one process, but this one is in a process group with others. "
            "Start Raywake once, without torchrun, and set workers.count."
        )
    keep_freed_memory()
    with ExitStack() as undo:
        undo.callback(torch.set_num_threads, torch.get_num_threads())
        torch.set_num_threads(threads)  # the count changes torch's rounding
        undo.enter_context(host_generators_kept())
        undo.enter_context(torch.enable_grad())
        if not dist.is_initialized():  # a task may call collectives of its own
            places = {"RANK": "0", "LOCAL_RANK": "0", "NODE_RANK": "0"}
            sizes = {"WORLD_SIZE": "1", "LOCAL_WORLD_SIZE": "1"}
            interfaces = {"GLOO_SOCKET_IFNAME": LOOPBACK, "NCCL_SOCKET_IFNAME": LOOPBACK}
            workers = job.config.workers
            undo.enter_context(environment(places | sizes | interfaces | workers.nccl))
            excepthook = sys.excepthook
            init_process_group(dist.HashStore(), 0, 1, device, workers.backend, workers.backstop_seconds)
            sys.excepthook = excepthook  # torch's own would put "[rank0]" before each line of a traceback
            undo.callback(dist.destroy_process_group)
        yield
