"""Small, awkward tasks, as users write them. test_zoo.py trains each beside a plain torch loop."""

import collections
import warnings

import numpy as np
import torch
import torch.nn.functional as F
from torch import nn
from torch.nn.utils import parametrizations, prune
from torch.utils.checkpoint import checkpoint

from tasks import Regression


class Animal(Regression):
    """Subclasses give the middle of a network from 4 features to 1."""

    copied = ()  # patterns of the buffers whose average must be a copy
    unshared = ()  # buffers that stay each rank's own, though they have one size
    optimizer = "adamw"
    sharded = ()  # the other strategies to try it under

    def build_model(self):
        torch.manual_seed(0)
        with warnings.catch_warnings(action="ignore"):  # several are deprecated, and still in use
            return nn.Sequential(nn.Linear(4, 4), self.middle(), nn.Tanh(), nn.Linear(4, 1))

    def middle(self):
        return nn.Linear(4, 4)

    def blocks(self, model):
        return [model[0]]

    def loss(self, model, batch):
        if model.training:
            self.before_pass(model, batch)
        return F.mse_loss(model(batch["x"]).squeeze(1), batch["y"])

    def before_pass(self, model, batch):
        pass


# Parameters


class Tied(Animal):
    sharded = ("fsdp",)

    def build_model(self):
        model = super().build_model()
        model[1].weight = model[0].weight
        return model

    def blocks(self, model):
        return []


class Frozen(Animal):
    sharded = ("zero",)

    def middle(self):
        return nn.Linear(4, 4).requires_grad_(False)


class TakingTurns(Animal):
    sharded = ("fsdp",)

    def before_pass(self, model, batch):
        model[0].requires_grad_(self.context.step % 2 == 1)
        model[3].requires_grad_(self.context.step % 2 == 0)


class FrozenOnce(Animal):
    sharded = ("fsdp",)

    def before_pass(self, model, batch):
        if self.context.step == 1:
            model[0].requires_grad_(False)
            model[3].requires_grad_(False)


class Clamped(Animal):
    def before_pass(self, model, batch):
        model[0].weight.data.clamp_(-0.3, 0.3)


class Double(Animal):
    def build_model(self):
        return super().build_model().double()

    def loss(self, model, batch):
        return super().loss(model, {key: item.double() for key, item in batch.items()})


class Recurrence(nn.Module):
    def __init__(self, kind):
        super().__init__()
        self.cell = kind(2, 4, batch_first=True)

    def forward(self, x):
        return self.cell(x.view(-1, 2, 2))[0][:, -1]


class Lstm(Animal):
    sharded = ("fsdp",)

    def middle(self):
        return Recurrence(nn.LSTM)


class Gru(Animal):
    def middle(self):
        return Recurrence(nn.GRU)


# torch's parametrizations and wrappers


class SpectralNorm(Animal):
    sharded = ("fsdp",)
    copied = "*._u", "*._v"

    def middle(self):
        return parametrizations.spectral_norm(nn.Linear(4, 4))


class OldSpectralNorm(Animal):
    copied = "*_u", "*_v"

    def middle(self):
        return nn.utils.spectral_norm(nn.Linear(4, 4))


class WeightNorm(Animal):
    def middle(self):
        return parametrizations.weight_norm(nn.Linear(4, 4))


class OldWeightNorm(Animal):
    def middle(self):
        return nn.utils.weight_norm(nn.Linear(4, 4))


class Orthogonal(Animal):
    def middle(self):
        return parametrizations.orthogonal(nn.Linear(4, 4))


class Pruned(Animal):
    sharded = ("zero",)
    copied = ("*_mask",)

    def middle(self):
        return prune.l1_unstructured(nn.Linear(4, 4), "weight", 0.25)

    def before_pass(self, model, batch):
        model[1].weight_mask.view(-1)[self.context.step] = 0


class QuantizationAware(Animal):
    """Its observers' buffers get their sizes in the first step."""

    sharded = ("fsdp",)
    copied = "*fake_quant*", "*activation_post_process*"

    def middle(self):
        layers = nn.Sequential(nn.Linear(4, 4))
        layers.qconfig = torch.ao.quantization.get_default_qat_qconfig("x86", version=0)
        return torch.ao.quantization.prepare_qat(layers)


class Quantized(Animal):
    """A frozen int8 layer, whose state_dict holds a dtype and quantized tensors."""

    def build_model(self):
        model = super().build_model()
        with warnings.catch_warnings(action="ignore"):
            first = torch.ao.quantization.quantize_dynamic(nn.Sequential(nn.Linear(4, 4)))
        return nn.Sequential(first, *model)

    def blocks(self, model):
        return []


# Buffers and other state of modules


def batch_norm():
    return nn.Sequential(nn.Linear(4, 4), nn.Tanh(), nn.BatchNorm1d(4))


class Normed(Animal):
    def middle(self):
        return batch_norm()


class NormStopped(Normed):
    def before_pass(self, model, batch):
        if self.context.step == 1:
            model[1][2].eval()


class Counter(nn.Linear):
    """Its extra state differs between the ranks."""

    total = 0.0

    def forward(self, x):
        if self.training:
            self.total += x.detach().mean().item()
        return super().forward(x) + self.total / 10

    def get_extra_state(self):
        return {"total": self.total}

    def set_extra_state(self, state):
        self.total = state["total"]


class ExtraState(Animal):
    sharded = ("fsdp",)

    def middle(self):
        return Counter(4, 4)


class Graph(nn.Module):
    def __init__(self, adjacency):
        super().__init__()
        self.register_buffer("adjacency", adjacency)

    def forward(self, x):
        return (self.adjacency @ x.T).T


class SparseBuffer(Animal):
    sharded = ("fsdp",)

    def middle(self):
        return Graph(torch.rand(4, 4).tril().to_sparse())

    def before_pass(self, model, batch):
        model[1].adjacency = model[1].adjacency * (1 + batch["y"].mean() / 10)


class CompressedBuffer(Animal):
    def middle(self):
        return Graph(torch.rand(4, 4).tril().to_sparse_csr())


class Centering(nn.Module):
    def __init__(self, persistent=True, start=lambda: torch.zeros(4)):
        super().__init__()
        self.register_buffer("center", start(), persistent=persistent)

    def forward(self, x):
        if self.training:
            mean = x.detach().mean(0)
            self.center = mean if self.center is None else 0.5 * self.center + 0.5 * mean
        return x - self.center


class ReplacedBuffer(Animal):
    def middle(self):
        return Centering()


class NamedBuffer(ReplacedBuffer):
    copied = ("*.center",)
    keys = ("ema.copy_buffers=*.center",)


class TransientBuffer(Animal):
    def middle(self):
        return Centering(persistent=False)


class BufferFromNone(Animal):
    sharded = ("fsdp",)

    def middle(self):
        return Centering(start=lambda: None)


class LateBuffer(Animal):
    unshared = ("first",)

    def before_pass(self, model, batch):
        if not hasattr(model, "first"):
            model.register_buffer("first", batch["y"].mean())
        batch["y"] = batch["y"] - model.first


class Table(nn.Module):
    def __init__(self):
        super().__init__()
        self.register_buffer("table", torch.ones(1))

    def forward(self, x):
        return x + self.table.mean()


class GrowingBuffer(Animal):
    """Each rank's table grows with the ids that it has seen."""

    sharded = ("zero",)

    def middle(self):
        return Table()

    def before_pass(self, model, batch):
        if (size := int(batch["id"].max())) > len(model[1].table):
            model[1].table = torch.arange(size).cos()


class ScriptedPart(Animal):
    sharded = ("zero",)

    def middle(self):
        return torch.jit.script(batch_norm())


class ScriptedActivation(Animal):
    sharded = ("fsdp",)

    def middle(self):
        return torch.jit.script(nn.SiLU())


class ScriptedWhole(Normed):
    sharded = ("zero",)

    def build_model(self):
        with warnings.catch_warnings(action="ignore"):
            return torch.jit.script(super().build_model())

    def blocks(self, model):
        return []


class Recomputing(nn.Module):
    def __init__(self, times):
        super().__init__()
        self.inner, self.times = batch_norm(), times

    def forward(self, x):
        for _ in range(self.times):
            x = checkpoint(self.inner, x, use_reentrant=True) if self.training else self.inner(x)
        return x


class Reentrant(Animal):
    sharded = ("fsdp",)

    def middle(self):
        return Recomputing(1)


class ReentrantTwice(Animal):
    def middle(self):
        return Recomputing(2)


# State of the task


class Queue(Animal):
    """Each rank keeps a queue of its own targets, and some values of other types."""

    sharded = ("zero",)

    def setup(self):
        self.queue = collections.deque(maxlen=2)
        self.seen = collections.Counter()
        self.mean = np.float32(0)

    def state_dict(self):
        return {"queue": self.queue, "seen": self.seen, "mean": self.mean}

    def load_state_dict(self, state):
        vars(self).update(state)

    def loss(self, model, batch):
        if model.training:
            self.queue.append(batch["y"].mean())
            self.seen.update((batch["id"] % 3).tolist())
            self.mean = (self.mean + batch["y"].numpy().mean()) / 3
        shift = sum(self.queue) + self.seen[0] / 100 + float(self.mean)
        return super().loss(model, batch | {"y": batch["y"] + shift})


# Optimizers


class Plain(torch.optim.Optimizer):
    def __init__(self, params, lr, eps):
        super().__init__(params, {"lr": lr})

    @torch.no_grad()
    def step(self):
        self.begin_step()
        for group in self.param_groups:
            for param in group["params"]:
                if param.grad is not None:
                    param.sub_(self.direction(param), alpha=group["lr"])

    def begin_step(self):
        pass

    def direction(self, param):
        return param.grad


class Counting(Plain):
    def begin_step(self):
        self.state["k"] = self.state.get("k", 0) + torch.tensor([1])

    def direction(self, param):
        return 10 * param.grad / self.state["k"].item()


class Remembering(Plain):
    steps = 0

    def begin_step(self):
        self.steps += 1

    def direction(self, param):
        return param.grad * self.steps

    def state_dict(self):
        return super().state_dict() | {"steps": self.steps}

    def load_state_dict(self, state):
        super().load_state_dict(state)
        self.steps = state["steps"]


class Wrapping(Remembering):
    def state_dict(self):
        return {"inner": super().state_dict()}

    def load_state_dict(self, state):
        super().load_state_dict(state["inner"])


class Typed(Plain):
    """Its state has types that torch's own loading would change."""

    def direction(self, param):
        state = self.state[param]
        if not state:
            signs, total = torch.zeros_like(param, dtype=torch.uint8), torch.zeros_like(param).double()
            state.update(signs=signs, total=total, kind="typed", recent=collections.deque(maxlen=2))
        state["signs"] = state["signs"] << 1 | (param.grad > 0)
        state["total"] += param.grad.double() / 3
        state["recent"].append(param.grad.clone())
        assert state["kind"] == "typed"
        return state["total"].float() + sum(state["recent"]) + state["signs"] / 100


class OneCycle(torch.optim.AdamW):
    def __init__(self, params, lr, eps):
        super().__init__(params, lr=lr, eps=eps)
        self.scheduler = torch.optim.lr_scheduler.OneCycleLR(self, lr, total_steps=10)

    def step(self):
        super().step()
        self.scheduler.step()


class Noam(Counting):
    def begin_step(self):
        super().begin_step()
        self.param_groups[0]["lr"] = 0.01 * self.state["k"].item() ** -0.5


def with_optimizer(name, base=Animal):
    return type("Optimized", (base,), {"optimizer": name})


StateOfNoParameter = with_optimizer("zoo_tasks:Counting")
OwnStateDict = with_optimizer("zoo_tasks:Remembering")
OwnForm = with_optimizer("zoo_tasks:Wrapping")
TypedState = with_optimizer("zoo_tasks:Typed")
OwnScheduler = with_optimizer("zoo_tasks:OneCycle")
OwnRate = with_optimizer("zoo_tasks:Noam")
ScheduleFree = with_optimizer("schedulefree.AdamWScheduleFree")
TurnsWithNAdam = with_optimizer("torch.optim.NAdam", TakingTurns)


# Other people's models


class Gpt2(Animal):
    def build_model(self):
        import transformers

        torch.manual_seed(0)
        drops = dict.fromkeys(["attn_pdrop", "embd_pdrop", "resid_pdrop"], 0)
        sizes = {"vocab_size": 16, "n_positions": 8, "n_embd": 8, "n_layer": 2, "n_head": 2}
        config = transformers.GPT2Config(**sizes, **drops, bos_token_id=0, eos_token_id=0, use_cache=False)
        return transformers.GPT2LMHeadModel(config)

    blocks = Regression.blocks

    def loss(self, model, batch):
        tokens = (batch["x"].abs() * 5).long().clamp(max=15)
        return model(input_ids=tokens, labels=tokens).loss


class Gpt2Reentrant(Gpt2):
    def build_model(self):
        model = super().build_model()
        model.gradient_checkpointing_enable({"use_reentrant": True})
        return model


class Lora(Gpt2):
    sharded = ("fsdp",)

    def build_model(self):
        import peft

        config = peft.LoraConfig(r=2, target_modules=["c_attn"], fan_in_fan_out=True)
        return peft.get_peft_model(super().build_model(), config)


class Llama(Gpt2):
    def build_model(self):
        import transformers

        torch.manual_seed(0)
        sizes = {"vocab_size": 16, "hidden_size": 8, "intermediate_size": 8, "num_attention_heads": 2}
        return transformers.LlamaForCausalLM(transformers.LlamaConfig(**sizes, num_hidden_layers=1))


ZOO = [
    name
    for name, item in list(globals().items())
    if isinstance(item, type) and issubclass(item, Animal) and item is not Animal
]
