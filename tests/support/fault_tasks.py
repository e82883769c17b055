"""Tasks whose workers meet a fault of the machine's, or an error that looks like one."""

import os
import signal
import threading
from pathlib import Path

import torch

from tasks import Noisy

ECC = "CUDA error: uncorrectable ECC error encountered\nCUDA kernel errors might be asynchronously reported"


class DiesInSetup(Noisy):
    def setup(self):
        super().setup()
        if self.context.rank and not (marker := Path(self.config.file)).exists():
            marker.touch()
            os.kill(os.getpid(), signal.SIGKILL)


class BrokenGpu(Noisy):
    def loss(self, model, batch):
        if self.context.rank and self.context.step == self.config.at:
            raise torch.AcceleratorError(ECC)
        return super().loss(model, batch)


class BrokenNetwork(Noisy):
    def loss(self, model, batch):
        if self.context.rank:
            raise torch.distributed.DistNetworkError("No route to host")
        return super().loss(model, batch)


class Unanswering:
    """Once it has unpickled this, rank 1 never joins the others."""

    def __reduce__(self):
        return _stop_answering, ()


def _stop_answering():
    import ray.train

    if ray.train.get_context().get_world_rank():
        torch.distributed.init_process_group = lambda *_, **__: threading.Event().wait()
