"""Gives a Ray Train worker its device, and joins it to the others in torch's process group."""

import os
import socket
from collections.abc import Callable
from contextlib import suppress
from datetime import timedelta

import psutil
import ray
import ray.train
import torch
import torch.distributed as dist

from raywake.config.schema import WorkersConfig
from raywake.devices import release_memory, select_device
from raywake.distributed import init_process_group
from raywake.errors import InputError

GLOO_INTERFACE = "GLOO_SOCKET_IFNAME"
VISIBLE_GPUS = "CUDA_VISIBLE_DEVICES"
Address = tuple[str, int]


def choose_device(workers: WorkersConfig, where: str) -> torch.device:
    """The GPU that Ray has given this worker, or the CPU."""
    has_gpu = bool(ray.get_gpu_ids())
    device = select_device(has_gpu, _assigned_gpu)
    if device.type == "cuda" or not has_gpu or workers.backend == "gloo":
        return device
    raise InputError(
        f"workers.gpu: {where} was given a GPU, but torch {torch.__version__} finds no CUDA device there. "
        "Install a CUDA build of torch on that node, and a driver for its CUDA (580 or later for CUDA 13), "
        "or set workers.gpu=false."
    )


def _assigned_gpu() -> torch.device:
    from ray.train.torch import get_device  # late: a CPU worker has no need of it

    return get_device()


def keep_visible_gpus(rank: int, first_noted: Callable[[str, str], str]) -> None:
    """Let a replacement see the GPUs that its rank saw, so that NCCL reaches the node's others directly."""
    if ray.get_gpu_ids() and (visible := os.environ.get(VISIBLE_GPUS)):
        node = ray.get_runtime_context().get_node_id()
        os.environ[VISIBLE_GPUS] = first_noted(f"GPUs of {rank} on {node}", visible)


def join_process_group(
    workers: WorkersConfig,
    device: torch.device,
    rendezvous_file: str | None,
    from_rank0: Callable[[Address | None], Address],
) -> None:
    """Workers on a private Ray meet through a file, since torch's TCP store listens on every interface."""
    context = ray.train.get_context()
    rank, size = context.get_world_rank(), context.get_world_size()
    places = {
        "RANK": rank,
        "WORLD_SIZE": size,
        "LOCAL_RANK": context.get_local_rank(),
        "LOCAL_WORLD_SIZE": context.get_local_world_size(),
        "NODE_RANK": context.get_node_rank(),
    }
    os.environ.update({name: str(value) for name, value in places.items()})
    if workers.recovery and workers.strategy == "ddp":
        # After an error of NCCL's, torch's watchdog would end the process, and the state with it.
        os.environ["TORCH_NCCL_ASYNC_ERROR_HANDLING"] = "0"
    os.environ.update(workers.nccl)
    # Left alone, gloo listens on the address of the host's name, which on Debian and Ubuntu is loopback.
    if not os.environ.get(GLOO_INTERFACE) and (interface := interface_with(ray.util.get_node_ip_address())):
        os.environ[GLOO_INTERFACE] = interface
    timeout = timedelta(seconds=workers.backstop_seconds)
    if rendezvous_file:
        store: dist.Store = dist.FileStore(rendezvous_file, size)
    else:
        store = _tcp_store(rank, size, timeout, from_rank0)
    init_process_group(store, rank, size, device, workers.backend, workers.backstop_seconds)
    if size > 1 and dist.get_backend() == "nccl":
        try_connections(device, timeout)


def leave_process_group() -> None:
    """After a failure, when the groups are hung up. It frees what the last run of the loop has held."""
    release_memory()  # first: DDP's wrappers must not outlive their group
    if dist.is_initialized():
        dist.destroy_process_group()


def interface_with(host: str) -> str | None:
    """The name of this machine's network interface that has this address, or the address of this name."""
    with suppress(OSError):
        wanted = {found[4][0] for found in socket.getaddrinfo(host, None)}
        for name, addresses in psutil.net_if_addrs().items():
            if any(item.address in wanted for item in addresses):
                return name
    return None


def try_connections(device: torch.device, timeout: timedelta) -> None:
    """Use NCCL, which connects at its first collective, and gloo, which GPU workers need too."""
    hosts = dist.new_group(backend="gloo", timeout=timeout)
    dist.all_reduce(torch.zeros(1, device="cpu"), group=hosts)
    dist.all_reduce(token := torch.zeros(1, device=device))
    token.item()  # waits for the GPU, after which no rank is still using `hosts`
    dist.destroy_process_group(hosts)


def _tcp_store(
    rank: int, size: int, timeout: timedelta, from_rank0: Callable[[Address | None], Address]
) -> dist.Store:
    """Rank 0 takes its port before it tells the others, so no other process can take it in between."""
    host, store = ray.util.get_node_ip_address(), None
    if rank == 0:
        store = dist.TCPStore(host, 0, size, is_master=True, timeout=timeout, wait_for_workers=False)
    host, port = from_rank0((host, store.port) if store else None)
    return store or dist.TCPStore(host, port, size, timeout=timeout)
