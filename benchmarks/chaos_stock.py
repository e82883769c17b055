"""The job of chaos.py on Ray Train with its defaults, restarting from checkpoints. Takes a worker count."""

import copy
import itertools
import sys
import tempfile
from pathlib import Path

import ray
import ray.train
import ray.train.torch
import torch
from chaos_tasks import log_step, new_data, new_model
from torch import nn

SAVE_EVERY, BATCH_SIZE = 100, 48  # as in Raywake's run


def train(config: dict[str, Path]) -> None:
    context, model = ray.train.get_context(), new_model()
    rank, size = context.get_world_rank(), context.get_world_size()
    average, optimizer, first = copy.deepcopy(model), torch.optim.AdamW(model.parameters(), 1e-4), 0
    parts = {"model": model, "average": average, "optimizer": optimizer}
    if checkpoint := ray.train.get_checkpoint():
        with checkpoint.as_directory() as folder:
            state = torch.load(Path(folder, "state.pt"))
        first = state["step"]
        for name, part in parts.items():
            part.load_state_dict(state[name])
    wrapped, data = ray.train.torch.prepare_model(model), new_data(9600)
    for step in itertools.count(first):
        start = step * BATCH_SIZE % len(data)
        inputs, labels = data[start + rank : start + BATCH_SIZE : size]
        is_last = log_step(config["folder"], rank, step)
        nn.functional.cross_entropy(wrapped(inputs), labels).backward()
        optimizer.step()
        optimizer.zero_grad()
        with torch.no_grad():
            torch._foreach_lerp_(list(average.parameters()), list(model.parameters()), 0.05)
        if (step + 1) % SAVE_EVERY == 0:
            with tempfile.TemporaryDirectory() as folder:
                if rank == 0:
                    state = {name: part.state_dict() for name, part in parts.items()}
                    torch.save(state | {"step": step + 1}, Path(folder, "state.pt"))
                ray.train.report({}, None if rank else ray.train.Checkpoint.from_directory(folder))
        if is_last:
            return


if __name__ == "__main__":
    workers = int(sys.argv[1])
    ray.init("local", num_cpus=workers, include_dashboard=False)
    ray.train.torch.TorchTrainer(
        train,
        train_loop_config={"folder": Path.cwd()},
        scaling_config=ray.train.ScalingConfig(num_workers=workers),
        run_config=ray.train.RunConfig(
            storage_path=str(Path.cwd()),
            failure_config=ray.train.FailureConfig(max_failures=-1),
            checkpoint_config=ray.train.CheckpointConfig(num_to_keep=3),
        ),
    ).fit()
