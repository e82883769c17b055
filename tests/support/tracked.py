"""A task for the tests of trackers, and ways to hold it and to kill it at a step."""

import math
import os
import time
from contextlib import contextmanager
from pathlib import Path

import torch

import raywake_service
from harness import PROCESSES, config_for
from tasks import Noisy

TASK, SECRET = "tracked:Drawing", "a-secret-of-the-config"
KEYS = "task.test=5", f"task.api_key={SECRET}", "log.tensorboard=false"
ODD = "train/top@1 (%)"


class Drawing(Noisy):
    """While the file `$HOLD-N` is there, it waits after step N. It says so with the file `$HOLD-held`."""

    class Config(Noisy.Config):
        api_key: str = ""

    def loss(self, model, batch):
        if model.training:
            hold = os.environ.get("HOLD")
            if hold and (file := Path(f"{hold}-{self.context.step}")).exists():
                Path(f"{hold}-held").touch()
                until(lambda: not file.exists())
            self.context.log(ODD.removeprefix("train/"), math.nan if self.context.step == 1 else 0.5)
        return super().loss(model, batch)

    def evaluate(self, model, batch):
        self.context.log_image("step", torch.full((2, 3), self.context.step, dtype=torch.uint8))
        return {}


def until(condition):
    give_up = time.monotonic() + 240
    while not condition():
        assert time.monotonic() < give_up
        time.sleep(0.1)


def _train(variables, run, *keys):
    os.environ.clear()
    os.environ.update(variables)
    raywake_service.train(config_for(run, TASK), ["workers.count=0", "workers.threads=1", *KEYS, *keys])


@contextmanager
def killed_after(step, run, *keys):
    """Trains in another process, which waits after that step, and gets SIGKILL when the block ends."""
    Path(f"{run}-{step}").touch()
    variables = os.environ | {"HOLD": str(run)}
    driver = PROCESSES.Process(target=_train, args=(variables, run, *keys))
    driver.start()
    try:
        until(lambda: Path(f"{run}-held").exists() or not driver.is_alive())
        assert driver.is_alive()
        yield driver
    finally:
        driver.kill()
        driver.join()
        Path(f"{run}-{step}").unlink()
        Path(f"{run}-held").unlink(missing_ok=True)


def points(run):
    """Each metric's name, step and value, in order. What is not finite is None."""
    found = [(name, row["step"], value) for row in run.metrics for name, value in row.items()]
    return comparable(point for point in found if point[0] != "step")


def comparable(found):
    """Timings are left out of the values, since they differ when a step is taken again."""

    def plain(name, value):
        is_timed = name.endswith(("_ms", "_per_s", "data_wait"))
        return None if is_timed or value is None or math.isnan(value) else value

    return sorted(((name, step, plain(name, value)) for name, step, value in found), key=lambda it: it[:2])


def pictures(run):
    """The names and steps of the images that the run has stored."""
    files = (path.stem.split("-") for path in Path(run.path, "images").iterdir())
    return sorted((name.replace(".", "/"), int(step)) for _, step, name in files)
