"""Decides when workers have failed to connect to each other, and says how to mend that."""

import re
from collections.abc import Sequence

from raywake.events import Fault, WorkerStatus

NAMED = 4
DYING_SECONDS = 1  # a process may still send a heartbeat this long after its connections have closed
_NETWORK = (
    "The nodes must reach each other on all TCP ports. If they have several networks, name the interface, as "
    "in workers.nccl='{GLOO_SOCKET_IFNAME: eth0, NCCL_SOCKET_IFNAME: eth0}'."
)
_DETAILS = "NCCL says more with workers.nccl='{NCCL_DEBUG: INFO}'."
_FIXES = {
    r"/dev/shm|shared memory": (
        "Give the node's /dev/shm 4 GiB for each GPU: Docker's --shm-size, or a memory volume in a pod."
    ),
    r"driver version|driver .* too old": "Update the node's NVIDIA driver, or use a torch built for it.",
    r"Duplicate GPU": "Two workers have the same GPU. Check the node's --num-gpus and CUDA_VISIBLE_DEVICES.",
    r"out of memory": "Another process may hold the GPU's memory. nvidia-smi on that node shows which.",
    r"NCCL built in": "Install a build of torch that has NCCL, or set workers.backend=gloo.",
    r"ibv_|NET/IB": (
        "InfiniBand needs its devices, and no limit on locked memory, in the container. To do without it, "
        "set workers.nccl='{NCCL_IB_DISABLE: 1}'."
    ),
    r"Unable to find (address|interface)|no socket interface": (
        "GLOO_SOCKET_IFNAME and NCCL_SOCKET_IFNAME, in workers.nccl or on the node, must name an interface "
        "that every node has. Without them, one is chosen."
    ),
    r"NCCL": f"{_NETWORK} {_DETAILS}",
}


def find_setup_failure(
    ranks: Sequence[WorkerStatus], count: int, fault: Fault | None, fault_age: float, timeout: float
) -> str | None:
    """What to tell the user, once it is certain that `count` workers cannot connect.

    A worker that dies gives the others an error of set-up too. So `fault`, which came `fault_age` seconds
    ago, counts only when every worker has been heard from since.
    """
    if fault is not None:
        are_alive = len(ranks) == count and all(rank.silent < fault_age - DYING_SECONDS for rank in ranks)
        return _explain(fault) if are_alive or fault_age >= timeout else None
    waiting = [rank for rank in ranks if rank.heartbeat.stage == "connecting"]
    have_begun = len(ranks) == count and all(rank.heartbeat.stage != "starting" for rank in ranks)
    if not (have_begun and waiting) or min(rank.still for rank in waiting) < timeout:
        return None
    names = [f"rank {rank.heartbeat.rank} on {rank.heartbeat.host}" for rank in waiting[:NAMED]]
    more = f" and {len(waiting) - NAMED} more" if len(waiting) > NAMED else ""
    return (
        f"The workers did not connect to each other in {timeout:g} s (workers.connect_seconds). "
        f"Still waiting: {', '.join(names)}{more}.\n{_NETWORK} {_DETAILS}"
    )


def _explain(fault: Fault) -> str:
    fix = next((fix for pattern, fix in _FIXES.items() if re.search(pattern, fault.text)), _NETWORK)
    return f"The workers cannot connect to each other. {fault}\n{fix}"
