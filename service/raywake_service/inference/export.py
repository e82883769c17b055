"""`raywake export`."""

from raywake.events import Message
from raywake.inference import export as exports
from raywake.inference.weights import SavedModel, WeightsSpec
from raywake.storage.path import StoragePath
from raywake_service.cluster.on_demand import ray_on_demand
from raywake_service.config.redaction import redacted_config
from raywake_service.console.progress import print_message


def export(
    saved: SavedModel, choice: WeightsSpec, output: str, bn_batches: int | None, merge: bool = False
) -> StoragePath:
    target = StoragePath.at(output)
    if merge:
        exports.check_merge_target(target)
    exports.check_target(saved, target)
    state = saved.state(choice)
    if bn_batches:
        from raywake_service.inference.session import model_session  # late: most exports build no model

        with model_session(saved, "during the BatchNorm pass") as loaded:
            state = loaded.load(state, bn_batches)
    if merge:
        with ray_on_demand():
            exports.export_merged(saved, state, target, print_message)
        form = "a plain model, with the adapter merged"
    elif exports.is_one_file(target):
        exports.export_file(saved, state, target, print_message)
        form = "one file"
    else:
        known = {} if bn_batches else saved.checkpoint.metrics
        scores = {name: value for name, value in known.items() if name.split("/")[1] == choice.name}
        config = redacted_config(saved.job.config)
        with ray_on_demand():
            exports.export_folder(saved, choice.name, state, scores, config, target, print_message)
        form = "a folder (a .safetensors path gives one file)"
    print_message(Message(f"Exported the {choice.name} weights of step {saved.checkpoint.step} as {form}."))
    return target
