"""The peers of train.py: the `digits` job on plain Ray Train, and `lm-tiny` as a bare DDP loop.

usage: hand_written.py digits|lm STEPS_OR_EPOCHS     in a directory for its files
"""

import math
import os
import sys
import tempfile
import time
from pathlib import Path

import torch
import torch.distributed as dist
import torch.nn.functional as F
from torch.optim.swa_utils import AveragedModel, get_ema_multi_avg_fn

WORKERS = 2


def note_time(step: int) -> None:
    """Ours does the same, at the start of each step's loss."""
    if dist.get_rank() == 0:
        with open(os.environ["STEP_TIMES"], "a") as file:
            print(step, time.time(), file=file)


def digits_loop(config: dict[str, int]) -> None:
    import ray.train.torch

    from raywake.recipes.classification.models import convnet

    model = ray.train.torch.prepare_model(convnet(1, 8, 10, 32, 0.1))
    ema = AveragedModel(model.module, multi_avg_fn=get_ema_multi_avg_fn(0.98), use_buffers=True)
    optimizer = torch.optim.AdamW(model.parameters(), lr=3e-3)
    schedule = torch.optim.lr_scheduler.CosineAnnealingLR(optimizer, config["epochs"] * math.ceil(1437 / 64))
    train, val = map(ray.train.get_dataset_shard, ("train", "val"))
    step = 0
    for _ in range(config["epochs"]):
        model.train()
        for batch in train.iter_torch_batches(batch_size=64 // WORKERS, local_shuffle_buffer_size=1024):
            note_time(step := step + 1)
            F.cross_entropy(model(batch["image"]), batch["label"]).backward()
            torch.nn.utils.clip_grad_norm_(model.parameters(), 1.0)
            optimizer.step()
            optimizer.zero_grad()
            schedule.step()
            ema.update_parameters(model.module)
        sums = torch.zeros(3)
        with torch.no_grad():
            for batch in val.iter_torch_batches(batch_size=64):
                right = [
                    net.eval()(batch["image"]).argmax(1) == batch["label"] for net in (model.module, ema)
                ]
                sums += torch.tensor([right[0].sum(), right[1].sum(), len(right[0])])
        dist.all_reduce(sums)
        with tempfile.TemporaryDirectory() as folder:
            state = {"model": model.module, "ema": ema, "optimizer": optimizer}
            if is_first := dist.get_rank() == 0:
                torch.save({name: part.state_dict() for name, part in state.items()}, f"{folder}/state.pt")
            metrics = {"base": float(sums[0] / sums[2]), "ema": float(sums[1] / sums[2])}
            ray.train.report(metrics, ray.train.Checkpoint.from_directory(folder) if is_first else None)


def digits(epochs: int) -> None:
    os.environ["RAY_DATA_USE_DATASOURCE_V2"] = "0"  # as ours does: the newer reader costs seconds an epoch
    import numpy as np
    import ray.data
    import ray.train.torch

    from raywake.recipes.classification.digits import write_digits

    def decode(batch: dict[str, np.ndarray]) -> dict[str, np.ndarray]:
        images = np.array([np.stack(rows) for rows in batch["image"]], np.float32)
        return {"image": (images[:, None] / 255 - 0.5) / 0.25, "label": batch["label"]}

    write_digits(here := os.getcwd())
    ray.init(address="local", num_cpus=WORKERS + 2, include_dashboard=False)
    splits = {name: ray.data.read_parquet(f"{here}/{name}.parquet") for name in ("train", "val")}
    result = ray.train.torch.TorchTrainer(
        digits_loop,
        train_loop_config={"epochs": epochs},
        scaling_config=ray.train.ScalingConfig(num_workers=WORKERS),
        datasets={name: rows.map_batches(decode) for name, rows in splits.items()},
        run_config=ray.train.RunConfig(
            storage_path=here,
            checkpoint_config=ray.train.CheckpointConfig(num_to_keep=3, checkpoint_score_attribute="ema"),
        ),
    ).fit()
    if result.metrics["base"] < 0.9:
        sys.exit(f"It has not learnt: {result.metrics}")


def lm_rank(rank: int, steps: int) -> None:
    """The text is one tensor in memory. There is no EMA, schedule, log, validation or checkpoint."""
    from raywake.recipes.language_model.model import Transformer
    from raywake.recipes.language_model.text import standard_library

    torch.set_num_threads(1)
    dist.init_process_group("gloo", f"file://{Path('meeting').resolve()}", rank=rank, world_size=WORKERS)
    text = bytearray(b"".join(path.read_bytes() for path in standard_library()))
    windows = torch.frombuffer(text, dtype=torch.uint8).long().unfold(0, 65, 64)
    model = torch.nn.parallel.DistributedDataParallel(Transformer(64, 2, 4, 64, 0.0))
    optimizer = torch.optim.AdamW(model.parameters(), lr=3e-3, fused=True)
    torch.manual_seed(rank)
    for step in range(1, steps + 1):
        batch = windows[torch.randint(len(windows), (32 // WORKERS,))]
        note_time(step)
        F.cross_entropy(model(batch[:, :-1]).flatten(0, 1), batch[:, 1:].flatten()).backward()
        torch.nn.utils.clip_grad_norm_(model.parameters(), 1.0)
        optimizer.step()
        optimizer.zero_grad()
    del model
    dist.destroy_process_group()


if __name__ == "__main__":
    if sys.argv[1] == "digits":
        digits(int(sys.argv[2]))
    else:
        torch.multiprocessing.spawn(lm_rank, (int(sys.argv[2]),), WORKERS)
