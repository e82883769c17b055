"""Averages a bucket of DDP's gradients in 16 bits, or within each node and then across nodes, or both."""

from contextlib import nullcontext

import torch
import torch.distributed as dist
from torch import Tensor

from raywake.distributed import UNCOUNTED, Ranks
from raywake.torch_versions import all_gather_single, reduce_scatter_single
from raywake.training.losses import HALF_TYPES

FP16_LARGEST_SUM = 2.0**15


class AllReduceHook:
    """With `overlaps`, on a GPU it has a stream of its own, and so runs beside the backward pass.

    NCCL can deadlock if two communicators run at once. The two levels have their own, so the stream waits for
    all that came before each bucket, and what comes after the last bucket waits for the stream.
    """

    def __init__(
        self, ranks: Ranks, compression: str | None, hierarchical: bool, overlaps: bool = True
    ) -> None:
        self._size, self._dtype = ranks.size, HALF_TYPES.get(compression or "")
        self._hosts = ranks.cpu_group
        self._stream = torch.cuda.Stream(ranks.device) if overlaps and ranks.device.type == "cuda" else None
        nodes = ranks.nodes() if hierarchical else []
        self._in_two_levels = 1 < len(nodes) < ranks.size
        if self._in_two_levels:
            self._node = next(node for node in nodes if ranks.rank in node)
            self._even = len(set(map(len, nodes))) == 1
            self._within = ranks.group_among(nodes)
            columns = [list(column) for column in zip(*nodes, strict=False)]
            self._across = ranks.group_among(columns if self._even else columns[:1], UNCOUNTED)

    def average(self, bucket: dist.GradBucket) -> torch.futures.Future[Tensor]:
        grads = bucket.buffer()
        done: torch.futures.Future[Tensor] = torch.futures.Future(
            devices=[grads.device] if grads.is_cuda else None
        )
        if self._stream:
            self._stream.wait_stream(torch.cuda.current_stream())
        with torch.cuda.stream(self._stream) if self._stream else nullcontext():
            if grads.is_sparse:  # NCCL takes no sparse tensors, so they go through the hosts
                on_host = grads.cpu() / self._size
                dist.all_reduce(on_host, group=self._hosts)
                grads = on_host.to(grads.device)
            elif self._dtype is None:
                self._sum(grads.div_(self._size))
            else:
                scale = self._scale(grads)
                self._sum(narrow := grads.mul_(scale / self._size).to(self._dtype))
                grads.copy_(narrow).div_(scale)
            done.set_result(grads)
        if self._stream and self._in_two_levels and bucket.is_last():
            torch.cuda.current_stream().wait_stream(self._stream)  # DDP sends its map of used parameters next
        return done

    def _scale(self, grads: Tensor) -> Tensor | float:
        """A power of two that brings the bucket to the top of fp16's range, where least underflows."""
        if self._dtype != torch.float16 or grads.dtype == torch.float16:
            return 1.0
        largest = torch.linalg.vector_norm(grads, torch.inf).float()
        dist.all_reduce(largest, dist.ReduceOp.MAX)
        return (FP16_LARGEST_SUM / largest).log2().floor().clamp(-100, 100).exp2()

    def _sum(self, flat: Tensor) -> None:
        if not self._in_two_levels:
            dist.all_reduce(flat)
        elif self._even:  # each rank of a node carries a share across
            count = len(self._node)
            padded = torch.nn.functional.pad(flat, (0, -len(flat) % count))
            share = flat.new_empty(len(padded) // count)
            reduce_scatter_single(share, padded, group=self._within)
            dist.all_reduce(share, group=self._across)
            all_gather_single(padded, share, group=self._within)
            flat.copy_(padded[: len(flat)])
        else:  # a node's first rank carries it all
            dist.reduce(flat, self._node[0], group=self._within)
            if self._across is not None:
                dist.all_reduce(flat, group=self._across)
            dist.broadcast(flat, self._node[0], group=self._within)
