"""`raywake eval` and `raywake predict`."""

import math
import os
from collections.abc import Mapping, Sequence
from pathlib import Path

from raywake.config.schema import Config
from raywake.errors import InputError
from raywake.inference.weights import SavedModel, WeightsSpec
from raywake.storage.path import StoragePath
from raywake.training import preflight
from raywake_service.inference.session import model_session, task_session


def evaluate(
    saved: SavedModel, split: str, choices: Mapping[WeightsSpec, StoragePath | None], bn_batches: int | None
) -> dict[str, float]:
    """Each choice comes with the file for its predictions, if any."""
    scores: dict[str, float] = {}
    with model_session(saved, "during evaluation") as loaded:
        for choice, predictions in choices.items():
            loaded.load(saved.state(choice), bn_batches)
            scores |= loaded.score(split, choice.name, predictions)
    return scores


def best_choice(
    config: Config, split: str, choices: Sequence[WeightsSpec], scores: Mapping[str, float]
) -> tuple[WeightsSpec, str]:
    """The best by the metric that ranks checkpoints, or else by the loss, and that metric's name."""
    metric = config.monitor.split("/", 2)[2] if config.monitor else "loss"
    sign = -1 if config.monitor and config.mode == "max" else 1

    def rank(choice: WeightsSpec) -> tuple[float, ...]:
        values = sign * scores[f"{split}/{choice.name}/{metric}"], scores[f"{split}/{choice.name}/loss"]
        return tuple(math.inf if math.isnan(value) else value for value in values)

    return min(choices, key=rank), metric


def predict(saved: SavedModel, source: str, output: str, choice: WeightsSpec) -> StoragePath:
    path = Path(os.path.abspath(source))
    with task_session("while starting", saved.job.config.workers.in_process):
        preflight.require_hook(saved.job, "predict")
    if not path.exists():
        raise InputError(f"There is no file or folder {path}.")
    target = output_file(output, [str(path)])
    with model_session(saved, "during prediction") as loaded:
        loaded.load(saved.state(choice))
        loaded.predict(choice.name, path, target)
    return target


def predictions_file(saved: SavedModel, output: str) -> StoragePath:
    """The file for the predictions of `evaluate`. It must be none of the task's inputs."""
    with task_session("while starting", saved.job.config.workers.in_process):
        preflight.require_hook(saved.job, "write_predictions", "-o: ")
        return output_file(output, list(vars(saved.job.new_task().config).values()))


def output_file(output: str, inputs: Sequence[object] = ()) -> StoragePath:
    target = StoragePath.at(output)
    if str(target) in inputs or (target.is_local and os.path.isdir(target.path)):
        raise InputError(f"-o: {target} is the input or a folder. Name a file for the predictions.")
    return target
