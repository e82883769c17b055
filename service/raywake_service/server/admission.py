"""From a request to a checked config whose run is in the store."""

import secrets
import threading
from collections.abc import Sequence
from dataclasses import dataclass, field
from typing import Annotated, Any

from pydantic import BaseModel, ConfigDict, Field

from raywake.config.schema import Config
from raywake.errors import InputError
from raywake.job import Job
from raywake.storage.run_layout import RECORD
from raywake.storage.uri import without_options
from raywake_service.config.redaction import is_redacted
from raywake_service.jobs.info import NAME
from raywake_service.launch.resume import check_changes, plan_resume
from raywake_service.runs.lock import has_driver
from raywake_service.runs.sweep_record import refuse_sweep_folder
from raywake_service.server.errors import Conflict, Forbidden
from raywake_service.server.policy import Policy
from raywake_service.server.safe_yaml import read_config

Name = Annotated[str, Field(pattern=f"^{NAME.pattern}$")]


class Changes(BaseModel):
    model_config = ConfigDict(extra="forbid")
    overrides: list[str] = Field([], max_length=100, examples=[["train.max_steps=100"]])


# Clients are generated from the OpenAPI schema, so the names of these classes are public.
class Order(Changes):
    config: str | dict[str, Any] = Field(
        description="The name of a ready config, YAML text, or the keys.", examples=["lm-tiny"]
    )
    name: Name | None = Field(None, description="Of the run. By default from `run.dir`, or else a new one.")
    job: Name | None = Field(None, description="The job's id, in place of a generated one.")


@dataclass
class Admission:
    policy: Policy
    _checking: threading.Lock = field(default_factory=threading.Lock)  # a check changes the directory

    def checked(self, order: Order) -> Config:
        config = read_config(order.config, order.overrides)
        is_given = "dir" in config.run.model_fields_set
        name = self._name(config.run.dir) if is_given else f"run-{secrets.token_hex(4)}"
        return self._allowed(config, order.name or name).config

    def resumed(self, name: str, stored: dict[str, Any], overrides: Sequence[str]) -> Config:
        return self._resuming(name, stored, overrides).config

    def check_resume(self, name: str, stored: dict[str, Any]) -> None:
        """Raises if a resume would be refused here, or by its job for the state of the run's files."""
        plan_resume(self._resuming(name, stored, []))

    def _resuming(self, name: str, stored: dict[str, Any], overrides: Sequence[str]) -> Job:
        """A stored config is trusted no more than a new one: the run may have come from anywhere."""
        config = read_config(stored | {"run": stored.get("run", {}) | {"resume": "auto"}}, overrides)
        for key, value in (config.task.model_extra or {}).items():
            if is_redacted(value):
                raise InputError(f"task.{key} is a secret, which was not stored. Give it in the overrides.")
        return self._allowed(config, name)

    def _name(self, directory: str) -> str:
        parent, _, name = without_options(directory).rstrip("/").rpartition("/")
        is_bare = parent in ("", "runs") and not directory.startswith("/")
        if NAME.fullmatch(name) and (is_bare or parent == without_options(self.policy.store.address)):
            return name
        fix = "Give a name of up to 100 of A-Z, a-z, 0-9, _, . and -, as in run.dir=first-try"
        raise Forbidden(
            f"run.dir: runs here are kept in {self.policy.store}, and {directory} is none there. {fix}."
        )

    def _allowed(self, config: Config, name: str) -> Job:
        config = config.model_copy(deep=True)
        folder = self.policy.store / name
        config.run.dir = folder.uri
        with self._checking:
            job = self.policy.check(config)
        config.workers.refuse_in_process()
        if folder.has(RECORD):
            if has_driver(folder):
                raise Conflict(f"{folder} is being trained. Stop it, or choose another run.dir.")
            check_changes(job)
        else:
            refuse_sweep_folder(folder)
        return job
