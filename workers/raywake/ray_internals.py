"""All that the worker side knows of Ray's private parts: errors' text, blocks, the controller, its snapshot.

Ray keeps its list of checkpoints in a snapshot, and fails for good if that is stale, cut off or cannot be
written. So the snapshot is deleted before each start, and the workers report the checkpoints again.
"""

import json
import re
from collections.abc import Callable, Generator
from contextlib import suppress
from typing import TYPE_CHECKING, Any

from raywake.errors import RaywakeError

if TYPE_CHECKING:
    from raywake.storage.path import StoragePath

SNAPSHOT = "checkpoint_manager_snapshot.json"


def remote_traceback(error: BaseException) -> str:
    """The traceback of an error from another process, which Ray hands over as text. Empty for other errors.

    Of a chain of exceptions, only the innermost is returned.
    """
    if not type(error).__name__.startswith("RayTaskError"):
        return ""
    without_colours = re.sub(r"\x1b\[\d+m", "", str(error))
    return re.split(r"\n\n(?:The above exception|During handling)", without_colours)[0]


def without_ray_data_hint(message: str) -> str:
    return message.partition("\nFailed to apply UDF")[0].strip()


def block_references(iterator: Any) -> Generator[tuple[Any, int], None, None]:
    """Run a `DataIterator`'s pipeline, and yield each block's reference and row count. None is fetched."""
    bundles, *_, executor = iterator._to_ref_bundle_iterator()
    if executor is not None:  # a materialized dataset has none
        executor.set_external_consumer_bytes(0)  # or Ray would not wait for a slow reader, and spill to disk
    try:
        for bundle in bundles:
            for reference, metadata in zip(bundle.block_refs, bundle.metadata, strict=True):
                yield reference, metadata.num_rows
    finally:
        if executor is not None:
            executor.shutdown(force=True)


def controller() -> Any:
    """In a Ray Train worker: the actor that holds the checkpoint store."""
    from ray.train.v2._internal.execution.context import get_train_context

    return get_train_context().controller_actor


def forget_checkpoints(run: "StoragePath") -> None:
    run.delete(SNAPSHOT)


def drop_missing_checkpoints(run: "StoragePath", exists: Callable[[str], bool]) -> None:
    """Take checkpoints that Ray did not delete itself off its list, so that `Result.from_path` can read it.

    `exists` is given a checkpoint's path within the run.
    """
    with suppress(FileNotFoundError, RaywakeError, LookupError, TypeError):  # the next start makes it anew
        snapshot = run.read_json(SNAPSHOT)
        pairs = list(zip(snapshot["checkpoint_results"], snapshot["checkpoint_report_indices"], strict=False))
        kept = [(result, index) for result, index in pairs if exists(result["checkpoint_dir_name"])]
        if len(kept) < len(pairs):
            snapshot["checkpoint_results"] = [result for result, _ in kept]
            snapshot["checkpoint_report_indices"] = [index for _, index in kept]
            snapshot["latest_checkpoint_result"] = max(kept, key=lambda pair: pair[1], default=[None])[0]
            run.write(SNAPSHOT, json.dumps(snapshot).encode())
