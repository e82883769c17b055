"""A task that gives the pages something to show."""

import torch

from tasks import Regression

TITLE, ODD_TITLE = "val/samples/all", "val/<b>Odd</b> é?"


class Painter(Regression):
    """Its pictures are as wide as the number of their step."""

    def after_validation(self, model, scores):
        for name in (TITLE, ODD_TITLE):
            self.context.log_image(name.removeprefix("val/"), torch.rand(3, 4, self.context.step))
