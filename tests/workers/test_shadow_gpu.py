"""The shadow GPU catches each planted fault and sync, and passes what CUDA allows."""

import threading

import pytest
import torch
import torch.distributed as dist
from torch import nn

from harness import train
from raywake import RaywakeError
from raywake.distributed import init_process_group
from raywake.environment import LOOPBACK
from raywake.optim import SGD
from raywake.optim.kernels import dispatch
from raywake.optim.kernels.table import Algorithm, Gradients, Group, TensorEntry
from shadow import GPU, shadow_gpu


def there(size=3):
    return torch.ones(size, device=GPU)


def uploaded_on_a_side_stream(waits, records):
    side, main = torch.cuda.Stream(), torch.cuda.current_stream()
    with torch.cuda.stream(side):
        tensor = torch.ones(3).pin_memory().to(GPU, non_blocking=True)
    if waits:
        main.wait_stream(side)
    if records:
        tensor.record_stream(main)
    return tensor + 1


def downloaded(waits):
    host = torch.empty(3, pin_memory=True).copy_(there(), non_blocking=True)
    if waits:
        torch.cuda.current_stream().synchronize()
    return host.tolist()


def over_nccl(send):
    init_process_group(dist.HashStore(), 0, 1, GPU, "auto", 60)
    try:
        send()
    finally:
        dist.destroy_process_group()


def in_a_thread(function):
    (thread := threading.Thread(target=function)).start()
    thread.join()


def in_backward(hook):
    (doubled := 2 * there().requires_grad_()).register_hook(hook)
    doubled.sum().backward()


def in_a_future(devices):
    with torch.cuda.stream(torch.cuda.Stream()):
        (future := torch.futures.Future(devices=devices)).set_result(there())
    return future


def stepped(change_kernel=None, momentum=None):
    """A step of the Triton kernel, with a defect."""
    entry = TensorEntry(there(), first=momentum)
    kernel = dispatch.fused_kernel(GPU, 0, Algorithm.SGD)([entry], 0, Algorithm.SGD)
    if change_kernel:
        change_kernel(kernel)
    kernel.take(grads := Gradients.of([there()]))
    kernel.update([Group(0.1, 0.9)], 1.0, [], 1.0)
    return grads


FAULTS = {
    "two devices in add": lambda: there() + torch.ones(3),
    "two devices in linear": lambda: nn.Linear(3, 3)(there()),
    "two devices in cat": lambda: torch.cat([there(), torch.ones(3)]),
    "two devices in add_": lambda: torch.zeros(()).add_(there().sum()),
    "two devices in mul": lambda: in_backward(lambda grad: grad * torch.ones(3)),
    "two devices in sub": lambda: in_a_thread(lambda: there() - torch.ones(3)),
    "a GPU index into a host tensor": lambda: torch.ones(3)[there().long()],
    "numpy.. of a GPU tensor": lambda: there().numpy(),
    "only a host tensor can be pinned": lambda: there().pin_memory(),
    "without record_stream": lambda: uploaded_on_a_side_stream(waits=True, records=False),
    "without waiting for the stream": lambda: uploaded_on_a_side_stream(waits=False, records=True),
    "only a dense GPU tensor": lambda: there().to_sparse().record_stream(torch.cuda.Stream()),
    "before its download has ended": lambda: downloaded(waits=False),
    "a future that names no devices": lambda: in_a_future(None),
    "a host tensor or an object given to NCCL": lambda: over_nccl(lambda: dist.all_reduce(torch.ones(3))),
    "an object given to NCCL": lambda: over_nccl(lambda: dist.broadcast_object_list([1])),
    "a sparse tensor given to NCCL": lambda: over_nccl(lambda: dist.all_reduce(there().to_sparse())),
    "a host tensor given to Triton": lambda: stepped(lambda kernel: setattr(kernel, "_upload", lambda x: x)),
    "not of live GPU memory": lambda: stepped(momentum=torch.ones(3)),
}
SYNCS = {
    "item": lambda: there().sum().item(),
    "branch": lambda: bool(there().any()),
    "format": lambda: f"{there()}",
    "nonzero": lambda: there().nonzero(),
    "where": lambda: torch.where(there() > 0),
    "repeats": lambda: there().repeat_interleave(there().long()),
    "classes": lambda: nn.functional.one_hot(there().long()),
    "size": lambda: torch.arange(there().long().sum(), device=GPU),
    "mask": lambda: there()[there() > 0],
    "host index": lambda: there()[torch.tensor([0, 1])],
    "list index": lambda: there()[[0, 1]],
    "slice": lambda: there()[: there().long().sum()],
    "one element": lambda: there().__setitem__(0, 2.0),
    "download": lambda: there().cpu(),
    "new tensor": lambda: torch.tensor([1.0], device=GPU),
    "blocking upload": lambda: torch.ones(3).pin_memory().to(GPU),
    "pageable upload": lambda: torch.ones(3).to(GPU, non_blocking=True),
    "stream": lambda: downloaded(waits=True),
    "in backward": lambda: in_backward(lambda grad: grad * grad.sum().item()),
    "gloo": lambda: over_nccl(lambda: dist.all_reduce(there(), group=dist.new_group(backend="gloo"))),
}
ALLOWED = {
    "host number": lambda: there() * torch.tensor(2.0),
    "GPU index": lambda: there()[there().long()],
    "filled slice": lambda: there().__setitem__(slice(2), 2.0),
    "side stream": lambda: uploaded_on_a_side_stream(waits=True, records=True),
    "future": lambda: in_a_future([GPU]).wait() + 1,
    "backward": lambda: in_backward(lambda grad: grad * there()),
    "nccl": lambda: over_nccl(lambda: dist.all_reduce(there())),
    "host work": lambda: torch.ones(3).nonzero().tolist(),
}
pytestmark = pytest.mark.slow


@pytest.fixture(autouse=True)
def _loopback(monkeypatch):
    monkeypatch.setenv("GLOO_SOCKET_IFNAME", LOOPBACK)


@pytest.mark.quick("two devices in add", "without record_stream")
@pytest.mark.parametrize("message", FAULTS)
def test_a_planted_fault_fails_the_test(message):
    with (
        pytest.raises(AssertionError, match=rf"A GPU would fail:\n.*\.py:\d+: fault, .*{message}"),
        shadow_gpu(),
    ):
        FAULTS[message]()


@pytest.mark.parametrize("name", SYNCS)
def test_a_planted_sync_is_found_at_its_line(shadow, name):
    SYNCS[name]()
    assert [event.where.split(":")[0] for event in shadow.of("sync")] == ["workers/test_shadow_gpu.py"]


@pytest.mark.parametrize("name", ALLOWED)
def test_what_cuda_allows_is_neither_a_fault_nor_a_sync(shadow, name):
    ALLOWED[name]()
    assert shadow.of("fault") + shadow.of("sync") == []


def test_syncs_can_be_forbidden(shadow):
    torch.cuda.set_sync_debug_mode("error")
    with pytest.raises(RuntimeError, match="synchronizing"):
        there().tolist()


def test_a_fault_in_the_loop_of_another_process_fails_the_test(tmp_path):
    with pytest.raises(RaywakeError, match=r"device_tasks.py:\d+: fault, two devices"), shadow_gpu():
        train(tmp_path, "device_tasks:HostConstant", "train.max_steps=1", workers=2, device=GPU)


def test_a_model_and_its_gradients_follow_their_moves(shadow):
    model = nn.Linear(3, 3).to(GPU)
    model(there()).sum().backward()
    SGD(model.parameters(), 0.1).step()
    assert model.weight.device == model.weight.grad.device == GPU
    assert model.cpu().weight.is_cpu


def test_nothing_stays_after_the_shadow():
    cuda = torch.cuda
    with shadow_gpu():
        tensor = there()
    assert tensor.is_cpu
    assert torch.cuda is cuda
    assert not torch.overrides.has_torch_function([tensor])
