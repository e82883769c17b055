"""Tasks whose workers meet a fault of the machine's, or an error that looks like one."""

import os
import signal
import threading
import time
from pathlib import Path

import torch

from tasks import Noisy, Slow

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


class DiesOften(Noisy):
    """Rank 1 dies the first time that it gets to steps 2 and 4, or with `at`, each time at that one."""

    def loss(self, model, batch):
        step, marker = self.context.step, Path(f"{self.config.file}-{self.context.step}")
        is_due = step == self.config.at if self.config.at else step in (2, 4) and not marker.exists()
        if self.context.rank and is_due:
            marker.touch()
            time.sleep(1)  # for the driver to hear of the last step
            os.kill(os.getpid(), signal.SIGKILL)
        return super().loss(model, batch)


class Talkative(Slow):
    """Prints in each step, and notes the last one that it has begun."""

    def loss(self, model, batch):
        if model.training and not self.context.rank:
            Path(self.config.file).write_text(str(self.context.step))
            print("a step", flush=True)
        return super().loss(model, batch)


class Freezes(Slow):
    def loss(self, model, batch):
        if self.context.rank and self.context.step == self.config.at:
            os.kill(os.getpid(), signal.SIGSTOP)
        return super().loss(model, batch)


class Unanswering:
    """Once it has unpickled this, rank 1 never joins the others."""

    def __reduce__(self):
        return _stop_answering, ()


def _stop_answering():
    import ray.train

    if ray.train.get_context().get_world_rank():
        torch.distributed.init_process_group = lambda *_, **__: threading.Event().wait()
