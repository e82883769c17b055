"""A task for sweeps. It notes each start, and misbehaves as a trial's settings say."""

import os
import signal
import time
from pathlib import Path

from tasks import Regression


class Tuned(Regression):
    class Config(Regression.Config):
        act: str = "well"  # or at the fifth step: raise, die (once), or wait (while `file`/hold is there)

    def loss(self, model, batch):
        folder, act = Path(self.config.file), self.config.act
        if self.context.split is None and self.context.step == 0:
            with (folder / "starts").open("a") as file:
                print(act, os.getpid(), file=file)
        if self.context.split is None and self.context.step == 4:
            if act == "raise":
                raise ArithmeticError("scripted")
            if act == "die" and not (folder / "died").exists():
                (folder / "died").touch()
                os.kill(os.getpid(), signal.SIGKILL)
            while act == "wait" and (folder / "hold").exists():
                (folder / "waiting").touch()
                time.sleep(0.05)
        return super().loss(model, batch)
