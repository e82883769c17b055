"""The examples in fp64. In fp32 their ReLUs and max pooling amplify rounding errors past 1e-5."""

import sys
from pathlib import Path

sys.path.append(str(Path(__file__).parents[2] / "examples"))

import byol
import gan
import mean_teacher


class InDouble:
    def build_model(self):
        return super().build_model().double()

    def collate(self, samples):
        batch = super().collate(samples)
        return {name: x.double() if x.is_floating_point() else x for name, x in batch.items()}


class Byol(InDouble, byol.Byol):
    pass


class MeanTeacher(InDouble, mean_teacher.MeanTeacher):
    pass


class Gan(InDouble, gan.Gan):
    pass
