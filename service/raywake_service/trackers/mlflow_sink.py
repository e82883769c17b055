"""MLflow, through its client and its usual variables. The server says how far it has the run."""

import hashlib
import json
import os
import re
import time
from collections.abc import Iterator, Mapping
from typing import Any, Literal

from PIL.Image import Image

from raywake.sink import Sink

EXPERIMENT = "raywake"
ID_TAG = "raywake.id"
STATUSES = {"finished": "FINISHED", "stopped": "KILLED", "failed": "FAILED"}
LONGEST_NAME, LONGEST_TEXT = 250, 5000
# The client's own retries would hide an outage for four minutes.
DEFAULTS = {"MLFLOW_HTTP_REQUEST_MAX_RETRIES": "1", "MLFLOW_DISABLE_TELEMETRY": "true"}
# Of the two files of an image, this one is stored last.
_IMAGE_FILE = re.compile(r"images/(?P<key>.+)[%+]step[%+](?P<step>\d+)[%+]timestamp[%+].*\.webp")


class MlflowSink(Sink):
    def open(self, run_id: str, name: str, config: Mapping[str, Any]) -> None:
        os.environ.update(DEFAULTS | os.environ)
        from mlflow import MlflowClient

        self._client = MlflowClient()
        run = self._find_or_create(run_id, name)
        self._id = run.info.run_id
        self._client.update_run(self._id, "RUNNING")
        self._log_config(config, run.data)
        self._metric_steps = {metric.key: metric.step for metric in run.to_proto().data.metrics}
        self._image_steps: dict[str, int] | None = None
        self._batch: list[Any] = []

    def last_step(self, kind: Literal["metric", "image"], name: str) -> int:
        if kind == "metric":
            return self._metric_steps.get(accepted_name(name), -1)
        if self._image_steps is None:  # only now, since a run without images needs no artifact store
            self._image_steps = dict(sorted(self._stored_images()))
        return self._image_steps.get(_flat(_image_key(name)), -1)

    def log_metrics(self, step: int, metrics: Mapping[str, float]) -> None:
        from mlflow.entities import Metric

        now = int(time.time() * 1000)
        self._batch += [Metric(accepted_name(name), value, now, step) for name, value in metrics.items()]

    def log_image(self, step: int, name: str, image: Image) -> None:
        self._client.log_image(self._id, image, key=_image_key(name), step=step, synchronous=True)

    def flush(self) -> None:
        batch, self._batch = self._batch, []
        if batch:
            self._client.log_batch(self._id, metrics=batch, synchronous=True)

    def finish(self, status: str, summary: Mapping[str, Any]) -> None:
        had = self._client.get_run(self._id).data.tags
        for name, value in {"status": status, **summary}.items():
            tag = accepted_name(f"raywake.{name}")
            if value is not None:
                self._client.set_tag(self._id, tag, _text(value), synchronous=True)
            elif tag in had:  # from an earlier ending
                self._client.delete_tag(self._id, tag)
        self._client.set_terminated(self._id, STATUSES[status])

    def _find_or_create(self, run_id: str, name: str) -> Any:
        """The server chooses a run's id, so ours is a tag."""
        experiment = self._experiment_id()
        if found := self._client.search_runs([experiment], f"tags.`{ID_TAG}` = '{run_id}'", max_results=1):
            return self._client.get_run(found[0].info.run_id)
        return self._client.create_run(experiment, tags={ID_TAG: run_id}, run_name=name)

    def _experiment_id(self) -> str:
        from mlflow.exceptions import MlflowException

        if given := os.environ.get("MLFLOW_EXPERIMENT_ID"):
            return given
        name = os.environ.get("MLFLOW_EXPERIMENT_NAME") or EXPERIMENT
        if found := self._client.get_experiment_by_name(name):
            return found.experiment_id
        try:
            return self._client.create_experiment(name)
        except MlflowException as error:
            if error.error_code != "RESOURCE_ALREADY_EXISTS":  # another run may have begun at the same time
                raise
            return self._client.get_experiment_by_name(name).experiment_id

    def _log_config(self, config: Mapping[str, Any], had: Any) -> None:
        """A parameter can never change, so the value that a resume has given it is a tag."""
        from mlflow.entities import Param, RunTag

        params, tags = [], []
        for key, value in _flattened(config):
            name, tag, text = accepted_name(key), accepted_name(f"raywake.now.{key}"), _text(value)
            if name not in had.params:
                params.append(Param(name, text))
            elif text != had.tags.get(tag, had.params[name]):
                tags.append(RunTag(tag, text))
        self._client.log_batch(self._id, params=params, tags=tags, synchronous=True)

    def _stored_images(self) -> Iterator[tuple[str, int]]:
        for artifact in self._client.list_artifacts(self._id, "images"):
            if found := _IMAGE_FILE.fullmatch(artifact.path):
                yield _flat(found["key"]), int(found["step"])


def accepted_name(name: str) -> str:
    """MLflow refuses a whole batch for one name. A hash keeps apart the names that had to be changed."""
    parts = re.sub(r"[^\w./ -]", "_", name).split("/")
    text = "/".join("_" if not part or part == "." or part.startswith("..") else part for part in parts)
    return name if text == name and len(name) <= LONGEST_NAME else _with_hash(text, name)


def _image_key(name: str) -> str:
    """It becomes part of a file's name."""
    text = re.sub(r"[^A-Za-z0-9_/-]", "_", name)
    return name if text == name and len(name) <= 100 else _with_hash(text[:100], name)


def _flat(key: str) -> str:
    """Versions of MLflow differ in what stands for a slash in a file's name."""
    return re.sub(r"[^\w-]", "/", key)


def _with_hash(text: str, name: str) -> str:
    digest = hashlib.sha256(name.encode(errors="backslashreplace")).hexdigest()[:6]
    return f"{text[: LONGEST_NAME - len(digest) - 1]}-{digest}"


def _flattened(keys: Mapping[str, Any], prefix: str = "") -> Iterator[tuple[str, Any]]:
    for key, value in keys.items():
        if isinstance(value, Mapping):
            yield from _flattened(value, f"{prefix}{key}.")
        else:
            yield f"{prefix}{key}", value


def _text(value: Any) -> str:
    return (value if isinstance(value, str) else json.dumps(value))[:LONGEST_TEXT]
