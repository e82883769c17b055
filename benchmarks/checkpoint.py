"""How long a save stalls training, beside torch.save + ray.train.report, and the memory that it takes.

Each contender trains BERT-base with AdamW and an EMA in one Ray Train worker, on the same Ray and disk.
Its stall is all the time between optimizer steps and the next forward passes, from one save to the next.
Run it while nothing else runs.
"""

import argparse
import multiprocessing
import os
import shutil
import statistics
import tempfile
import time
from pathlib import Path
from typing import Any

import torch
import transformers
from torch import Tensor, nn
from torch.optim.optimizer import register_optimizer_step_post_hook

import raywake
import raywake_service
from raywake.checkpoint.async_saver import AsyncSaver
from raywake.checkpoint.save_load import CheckpointState, SavePlan
from raywake.environment import environment
from raywake.storage.path import StoragePath
from raywake_service.cluster.session import Cluster
from raywake_service.console.capture import output_to

DECAY, LR, TOKENS = 0.99, 1e-5, 16


def bert() -> nn.Module:
    return transformers.BertForSequenceClassification(transformers.BertConfig())


def bert_loss(model: nn.Module, tokens: Tensor) -> Tensor:
    return model(tokens, labels=torch.zeros(len(tokens), dtype=torch.long)).loss


class Stopwatch:
    """Writes down, for each step, the time from its update to the next step's forward pass."""

    def __init__(self, file: str) -> None:
        self.file, self.updated = file, None

    def update_ends(self, *hook_arguments: Any) -> None:
        self.updated = time.perf_counter()

    def forward_begins(self) -> None:
        if self.updated is not None:
            waited = time.perf_counter() - self.updated
            with open(self.file, "a") as file:
                print(waited, file=file)


class Task(raywake.Task):
    def setup(self) -> None:
        self.watch = Stopwatch("ours.times")
        register_optimizer_step_post_hook(self.watch.update_ends)

    def build_model(self) -> nn.Module:
        return bert()

    def dataset(self, split: str) -> Tensor | None:
        return torch.randint(1000, (1000, TOKENS)) if split == "train" else None

    def loss(self, model: nn.Module, batch: Tensor) -> Tensor:
        self.watch.forward_begins()
        return bert_loss(model, batch)


def train_raywake(home: Path, steps: int, every: int) -> None:
    config = {
        "run": {"dir": str(home / "ours")},
        "task": {"name": "checkpoint:Task"},
        "workers": {"count": 1, "gpu": False, "threads": 1},
        "train": {"batch_size": 1, "max_steps": steps},
        "optim": {"lr": LR},
        "ema": {"decay": DECAY},
        "eval": {"every": None},
        "checkpoint": {"every": every, "keep": 1, "final": None},
    }
    raywake_service.train(config)


def peer_loop(settings: dict[str, Any]) -> None:
    import ray.train

    model, watch = bert(), Stopwatch(f"{settings['home']}/{settings['mode']}.times")
    optimizer = torch.optim.AdamW(model.parameters(), LR, fused=True)
    averages = {name: param.detach().clone() for name, param in model.named_parameters()}
    for step in range(1, settings["steps"] + 1):
        watch.forward_begins()
        bert_loss(model, torch.randint(1000, (1, TOKENS))).backward()
        optimizer.step()
        with torch.no_grad():
            torch._foreach_lerp_(list(averages.values()), list(model.parameters()), 1 - DECAY)
        watch.update_ends()
        optimizer.zero_grad()
        if step % settings["every"] == 0:
            folder = tempfile.mkdtemp(dir=settings["home"])
            state = {"model": model.state_dict(), "ema": averages, "optimizer": optimizer.state_dict()}
            torch.save(state, f"{folder}/state.pt")
            ray.train.report(
                {},
                ray.train.Checkpoint.from_directory(folder),
                checkpoint_upload_mode=ray.train.CheckpointUploadMode[settings["mode"]],
                delete_local_checkpoint_after_upload=True,
            )


def train_peer(home: Path, steps: int, every: int, mode: str) -> None:
    import ray.train
    from ray.train.v2.api.data_parallel_trainer import DataParallelTrainer

    DataParallelTrainer(
        peer_loop,
        train_loop_config={"home": str(home), "steps": steps, "every": every, "mode": mode},
        run_config=ray.train.RunConfig(mode, str(home), checkpoint_config=ray.train.CheckpointConfig(1)),
    ).fit()


def stalls(file: Path, every: int) -> list[float]:
    """For each save. What an ordinary step spends there, on freeing gradients for one, is taken off."""
    waits = list(map(float, file.read_text().split()))
    usual = statistics.median(waits)
    return [
        sum(waits[at : at + every]) - every * usual for at in range(every - 1, len(waits) - every + 1, every)
    ]


def extra_memory(home: Path) -> tuple[int, int]:
    """The bytes of the state, and by how many three saves of it raise this process's peak."""

    def kilobytes(field: str) -> int:
        lines = Path("/proc/self/status").read_text().splitlines()
        return next(int(line.split()[1]) for line in lines if line.startswith(field))

    def save(contents: CheckpointState, number: int) -> None:
        saver.start(
            SavePlan.of(contents), lambda draft: draft.write(StoragePath.at(home / f"memory/{number}"), 0, {})
        )
        saver.collect()

    base, saver = bert().state_dict(), AsyncSaver()
    ema, *moments = ({key: item.clone() for key, item in base.items()} for _ in range(3))
    save(CheckpointState({"base": {"w": torch.ones(2, 2)}}, {}), 0)  # so that the code is loaded
    Path("/proc/self/clear_refs").write_text("5")  # the peak starts again from here
    before = kilobytes("VmRSS")
    for number in range(1, 4):
        save(CheckpointState({"base": base, "ema": ema}, {"optimizer": moments}), number)
    return 4 * sum(item.nbytes for item in base.values()), 1024 * (kilobytes("VmHWM") - before)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--saves", type=int, default=5)
    parser.add_argument("--every", type=int, default=20, help="steps between saves; enough for one to end")
    parser.add_argument("--dir", help="where to write; by default the system's temporary directory")
    options = parser.parse_args()
    every, steps = options.every, (options.saves + 1) * options.every
    found = {}
    with tempfile.TemporaryDirectory(dir=options.dir) as folder:
        os.chdir(home := Path(folder).resolve())
        with multiprocessing.get_context("spawn").Pool(1) as pool:
            state, extra = pool.apply(extra_memory, [home])
        shutil.rmtree(home / "memory")
        here = {"PYTHONPATH": str(Path(__file__).parent)}
        with environment(here), output_to(home / "log"), Cluster(1) as cluster:
            cluster.start()
            for name in ("SYNC", "ours", "ASYNC"):
                os.sync()  # what the last one left unwritten would slow this one
                if name == "ours":
                    train_raywake(home, steps, every)
                else:
                    train_peer(home, steps, every, name)
                found[name] = stalls(home / f"{name}.times", every)
                shutil.rmtree(home / name)

    labels = {"ours": "Raywake", "SYNC": "torch.save + report", "ASYNC": "torch.save + report(ASYNC)"}
    ours = statistics.median(found["ours"])
    print(f"State: {state / 1e9:.2f} GB. Extra memory of Raywake's saves: {extra / state:.3f} copies of it.")
    print(f"{'':28}{'stall':>8}  {'ratio':>6}  each save")
    for name, label in labels.items():
        median, each = statistics.median(found[name]), " ".join(f"{value:.2f}" for value in found[name])
        print(f"{label:28}{median:7.2f}s  {median / ours:5.1f}x  {each}")


if __name__ == "__main__":
    main()
