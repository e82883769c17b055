"""Tasks that behave on a CPU, and have gone wrong on a GPU."""

import gc

import torch
import torch.nn.functional as F
from torch import nn
from torch.nn.utils.rnn import pack_sequence

from tasks import Regression, mlp


class Recurrent(Regression):
    """cuDNN moves an LSTM's weights to a buffer of its own."""

    def build_model(self):
        torch.manual_seed(0)
        return nn.ModuleDict({"lstm": nn.LSTM(2, 8, batch_first=True), "head": nn.Linear(8, 1)})

    def blocks(self, model):
        return [model["lstm"]] if self.config.file == "block" else []

    def loss(self, model, batch):
        hidden = model["lstm"](batch["x"].view(-1, 2, 2))[0][:, -1]
        return F.mse_loss(model["head"](hidden).squeeze(1), batch["y"])


class Dropping(nn.Module):
    def __init__(self):
        super().__init__()
        self.layers = nn.Sequential(nn.Linear(4, 64), nn.Dropout(0.5), nn.Linear(64, 4))

    def forward(self, x):
        return self.layers(x)


class ByKeyword(Regression):
    """Its block has dropout, and gets no positional argument."""

    def build_model(self):
        torch.manual_seed(0)
        return nn.ModuleList([Dropping()])

    def blocks(self, model):
        return model

    def loss(self, model, batch):
        return F.mse_loss(model[0](x=batch["x"]).sum(1), batch["y"])


class Movable:
    def __init__(self, x):
        self.x = x

    def to(self, device):
        return Movable(self.x.to(device))


class OddBatches(Regression):
    """The inputs come as an object, a packed sequence and a sparse tensor. Records hold nested tensors."""

    def collate(self, samples):
        batch = super().collate(samples)
        x = batch["x"]
        return {"object": Movable(x), "packed": pack_sequence([x]), "sparse": x.to_sparse(), "y": batch["y"]}

    def loss(self, model, batch):
        x = (batch["object"].x + batch["packed"].data + batch["sparse"].to_dense()) / 3
        return super().loss(model, {"x": x, "y": batch["y"]})

    def evaluate(self, model, batch):
        return {"records": [{"pair": (y, [y])} for y in batch["y"]]}

    def summarize(self, merged):
        return {"mean": sum(record["pair"][1][0].numpy() for record in merged["records"])}


class SparseTable(Regression):
    def build_model(self):
        torch.manual_seed(0)
        return nn.Embedding(64, 1, sparse=True)

    def loss(self, model, batch):
        return F.mse_loss(model(batch["id"]).squeeze(1), batch["y"])


class Deep(Regression):
    """Logs how many of its 8 blocks have a whole 16-bit copy of their matrix when the forward pass ends."""

    WIDTH = 52

    def build_model(self):
        torch.manual_seed(0)
        width = self.WIDTH
        blocks = [nn.Sequential(nn.Linear(width, width), nn.LayerNorm(width)) for _ in range(8)]
        return nn.Sequential(nn.Linear(4, width), *blocks, nn.Linear(width, 1))

    def blocks(self, model):
        return model[1:-1]

    def loss(self, model, batch):
        saved = []
        with torch.autograd.graph.saved_tensors_hooks(lambda item: saved.append(item) or item, lambda x: x):
            loss = super().loss(model, batch)
        matrices = [item for item in saved if item.shape == (self.WIDTH, self.WIDTH) and item.itemsize == 2]
        self.context.log("copies", sum(item.untyped_storage().nbytes() > 0 for item in matrices))
        return loss

    def evaluate(self, model, batch):
        with torch.autocast(self.context.device.type, enabled=False):
            return {"loss": super().loss(model, batch)}


class HostConstant(Regression):
    """Its loss has a tensor that is never moved to the device."""

    def loss(self, model, batch):
        return super().loss(model, batch | {"x": batch["x"] + torch.ones(4)})


class BriefNaN(Regression):
    """Steps 2 to 4 are not finite."""

    def loss(self, model, batch):
        return super().loss(model, batch) * (torch.nan if 1 <= self.context.step <= 3 else 1)


class Settings(Regression):
    """Logs torch's settings, and the layouts that its convolution sees."""

    def build_model(self):
        return nn.Sequential(nn.Conv2d(2, 2, 2, padding=1), nn.Unflatten(1, (1, 2)), nn.Conv3d(1, 1, 1))

    def collate(self, samples):
        return super().collate(samples)["x"].view(-1, 1, 2, 2).repeat(1, 2, 1, 1)

    def loss(self, model, batch):
        log, last = self.context.log, torch.channels_last
        log("tf32", torch.backends.cuda.matmul.allow_tf32)
        log("benchmark", torch.backends.cudnn.benchmark)
        log("deterministic", torch.are_deterministic_algorithms_enabled())
        log("warns", torch.is_deterministic_algorithms_warn_only_enabled())
        log("channels_last", all(x.is_contiguous(memory_format=last) for x in (batch, model[0].weight)))
        output = model(batch)
        log("bf16", output.dtype == torch.bfloat16)
        return output.square().mean()


class Collecting(Regression):
    """Its loader workers run the collector, while the parent has a tensor of the device as garbage."""

    def setup(self):
        gc.disable()

    def build_model(self):
        cycle = [torch.ones(2**20, device=self.context.device)]
        if cycle[0].is_cuda:
            cycle[0].record_stream(torch.cuda.Stream())
        cycle.append(cycle)
        return mlp()

    def collate(self, samples):
        gc.collect()
        return super().collate(samples)
