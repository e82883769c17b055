"""The keys of a job's config. docs/config.md explains each."""

import re
from typing import Annotated, Any, Literal, Self

from pydantic import (
    AfterValidator,
    BeforeValidator,
    ConfigDict,
    Field,
    NonNegativeFloat,
    NonNegativeInt,
    PlainSerializer,
    PlainValidator,
    PositiveFloat,
    PositiveInt,
    field_validator,
    model_validator,
)

from raywake.config import name_template
from raywake.config.averages import POSTHOC_PREFIX, AverageConfig, EmaConfig, PosthocConfig
from raywake.config.metric_modes import direction_of
from raywake.config.optimizers import OptimConfig
from raywake.config.section import (
    Interval,
    Names,
    Section,
    Size,
    Text,
    interval,
    listed,
    whole_steps,
)
from raywake.errors import InputError
from raywake.sizes import parse_size

DEFAULT_STEPS = 3000
DEFAULT_WORKERS = 2


class RunConfig(Section):
    dir: Text = "runs/demo"
    seed: NonNegativeInt = 0
    resume: Literal["auto", "never", "must"] = "auto"
    retry_seconds: NonNegativeFloat = 120.0


class InitConfig(Section):
    checkpoint: Text | None = None
    weights: Text | None = None
    use: Text | None = None
    step: Literal["best", "last"] | NonNegativeInt | None = None
    strict: bool = False

    @model_validator(mode="after")
    def _one_source(self) -> Self:
        if self.checkpoint and self.weights:
            raise ValueError(
                "init.checkpoint and init.weights are both set. Keep init.checkpoint for the whole state, "
                "or init.weights for the weights alone"
            )
        if not (self.checkpoint or self.weights) and (self.use or self.step is not None):
            raise ValueError("init.use and init.step need init.checkpoint or init.weights")
        return self


class TaskConfig(Section):
    model_config = ConfigDict(extra="allow")  # the task's own `Config` checks the rest
    name: str


def _counts(value: Any) -> int | list[int] | str:
    if value == "auto":
        return value
    if value in (0, "0"):
        return 0
    ends = [int(end) if isinstance(end, str) and end.isdecimal() else end for end in listed(value) or ()]
    if not (len(ends) in (1, 2) and all(type(end) is int for end in ends) and 0 < ends[0] <= ends[-1]):
        raise ValueError(f"expected a whole number, or [fewest, most] such as [2, 8], or auto; got {value!r}")
    return ends[0] if ends[0] == ends[-1] else ends


Counts = Annotated[
    int | list[int] | Literal["auto"], PlainValidator(_counts), PlainSerializer(lambda value: value)
]


class WorkersConfig(Section):
    count: Counts = "auto"
    gpu: Literal["auto"] | bool = "auto"
    threads: PositiveInt | None = None
    memory: Size | None = None
    resources: dict[str, PositiveFloat] = {}
    accelerator_type: Text | None = None
    labels: dict[str, str] = {}
    placement: Literal["pack", "spread", "strict_pack", "strict_spread"] = "pack"
    wait_seconds: NonNegativeFloat | None = None
    max_failures: Annotated[int, Field(ge=-1)] = 3
    recovery: bool = True
    strategy: Literal["ddp", "zero", "fsdp"] = "ddp"
    backend: Literal["auto", "gloo"] = "auto"
    nccl: dict[str, str] = {}
    timeout_seconds: Annotated[float, Field(ge=5)] = 1800.0
    connect_seconds: Annotated[float, Field(ge=5)] = 120.0
    bucket_size: Size | None = None
    compression: Literal["bf16", "fp16"] | None = None
    hierarchical: bool = False
    gather_limit: Size = "2GB"
    sync_batchnorm: bool = False
    activation_checkpointing: bool = False
    compile: bool | dict[str, Any] = False

    @property
    def in_process(self) -> bool:
        """Whether the loop runs in the calling process, without Ray."""
        return self.count == 0

    def refuse_in_process(self) -> None:
        """For a job that is meant for a cluster."""
        if self.in_process:
            raise InputError(
                "workers.count=0 trains in the calling process, without Ray. For a cluster, set 1 or more."
            )

    @property
    def fewest(self) -> int:
        return self._bounds[0]

    @property
    def most(self) -> int:
        return self._bounds[-1]

    @property
    def _bounds(self) -> list[int]:
        if self.count == "auto":  # a private Ray replaces it where the machine has GPUs
            return [DEFAULT_WORKERS]
        return [max(1, self.count)] if isinstance(self.count, int) else self.count

    @property
    def bucket_bytes(self) -> int:
        return parse_size(self.bucket_size or "25MB", "workers.bucket_size")

    @property
    def backstop_seconds(self) -> float:
        """torch's own timeout. It comes after ours, since it cannot name the rank that is at fault."""
        return self.timeout_seconds + 60

    @field_validator("resources")
    @classmethod
    def _not_built_in(cls, resources: dict[str, float]) -> dict[str, float]:
        for name in resources:
            if key := {"cpu": "threads", "gpu": "gpu", "memory": "memory"}.get(name.lower()):
                raise ValueError(f"this is for a cluster's custom resources; for {name}, set workers.{key}")
        return resources

    @field_validator("nccl")
    @classmethod
    def _variables(cls, settings: dict[str, str]) -> dict[str, str]:
        for name in settings:
            if not re.fullmatch(r"(TORCH_)?(NCCL|GLOO)_\w+", name):
                raise ValueError(
                    f"{name} is not a variable of NCCL's or gloo's, whose names start with NCCL_, GLOO_, "
                    "TORCH_NCCL_ or TORCH_GLOO_"
                )
        return settings

    @model_validator(mode="after")
    def _consistent(self) -> Self:
        if self.accelerator_type and self.gpu is False:
            raise ValueError("workers.accelerator_type names a GPU, but workers.gpu is false")
        if self.strategy == "fsdp" and self.hierarchical:
            raise ValueError("fsdp has no all-reduce, so leave workers.hierarchical out")
        if self.strategy == "fsdp" and self.compression == "fp16":
            raise ValueError("under fsdp, small gradients would vanish in fp16; set workers.compression=bf16")
        return self


class DataConfig(Section):
    shuffle: bool = True
    shuffle_rows: PositiveInt = 4096
    drop_last: bool = False
    max_bad_samples: NonNegativeInt = 0
    loader_workers: NonNegativeInt = 0
    lanes: PositiveInt | None = None
    window: PositiveInt | None = None
    cache_dir: Text | None = None
    cache_limit: Size | None = None
    ray_data: Literal["stream", "shards"] = "stream"


class LossScaleConfig(Section):
    initial: PositiveFloat = 65536.0
    growth: Annotated[float, Field(ge=1)] = 2.0
    backoff: Annotated[float, Field(gt=0, lt=1)] = 0.5
    growth_interval: PositiveInt = 2000


class TrainConfig(Section):
    batch_size: PositiveInt = 64
    micro_batch_size: Literal["auto"] | PositiveInt | None = None
    max_steps: NonNegativeInt | None = None
    epochs: PositiveFloat | None = None
    patience: PositiveInt | None = None
    limit_batches: PositiveInt | None = None
    precision: Literal["fp32", "bf16", "fp16", "auto"] = "fp32"
    tf32: Literal["auto"] | bool | None = "auto"
    channels_last: bool = False
    cudnn_benchmark: bool = False
    loss_scale: LossScaleConfig = LossScaleConfig()
    max_nonfinite_steps: PositiveInt = 10
    deterministic: Literal["warn"] | bool = False

    @model_validator(mode="after")
    def _consistent(self) -> Self:
        if self.deterministic and self.cudnn_benchmark:
            raise ValueError(
                "cuDNN's autotuning may choose other algorithms after a resume; set train.deterministic or "
                "train.cudnn_benchmark to false"
            )
        return self

    @property
    def micro_batch_limit(self) -> int | None:
        """`auto` sets none, until the loop puts a size in its place."""
        return None if self.micro_batch_size == "auto" else self.micro_batch_size

    def total_steps(self, epoch_steps: int) -> int:
        """Whichever of `max_steps` and `epochs` comes first."""
        by_epochs = None if self.epochs is None else whole_steps(self.epochs * epoch_steps)
        return min((end for end in (self.max_steps, by_epochs) if end is not None), default=DEFAULT_STEPS)


class EvalConfig(Section):
    every: Interval | None = 100
    weights: Literal["base", "ema", "both"] = "both"
    splits: Names = ["val"]
    batch_size: PositiveInt | None = None
    limit_batches: PositiveInt | None = None
    predictions: Annotated[str, Field(pattern=r"^\.?[A-Za-z0-9]+$")] | None = None


def _save_interval(value: Any) -> int | str:
    return value if value == "auto" else interval(value)


class CheckpointConfig(Section):
    every: (
        Annotated[int | str, PlainValidator(_save_interval), PlainSerializer(lambda value: value)] | None
    ) = "auto"
    every_seconds: Literal["auto"] | PositiveFloat | None = "auto"
    keep: PositiveInt | None = 3
    monitor: str | None = "loss"
    mode: Literal["min", "max"] | None = None
    name: Annotated[str, AfterValidator(name_template.check)] = "step-{step:08d}"
    final: Literal["best", "last"] | None = "best"
    frozen: Literal["always", "once"] = "always"


def _sinks(names: list[str]) -> list[str]:
    for name in names:
        if name == "tensorboard":
            raise ValueError("leave tensorboard out: log.tensorboard turns it on, and is true by default")
        if name not in ("mlflow", "wandb") and ":" not in name:
            raise ValueError(f"there is no sink {name}. Choose mlflow, wandb or your own my_module:MySink")
    return list(dict.fromkeys(names))


class LogConfig(Section):
    every: Interval = 10
    tensorboard: bool = True
    sinks: Annotated[list[str], BeforeValidator(listed), AfterValidator(_sinks)] = []
    profile_step: PositiveInt | None = None


class Config(Section):
    run: RunConfig = RunConfig()
    task: TaskConfig
    init: InitConfig = InitConfig()
    workers: WorkersConfig = WorkersConfig()
    data: DataConfig = DataConfig()
    train: TrainConfig = TrainConfig()
    optim: OptimConfig = OptimConfig()
    ema: EmaConfig | None = EmaConfig()
    eval: EvalConfig = EvalConfig()
    checkpoint: CheckpointConfig = CheckpointConfig()
    log: LogConfig = LogConfig()

    @property
    def averages(self) -> dict[str, AverageConfig]:
        """The averages that the run keeps, by the name that their metrics and files carry."""
        if self.ema is None:
            return {}
        main: dict[str, AverageConfig] = {"ema": self.ema} if self.ema.is_on else {}
        return main | self.ema.averages

    @property
    def posthoc(self) -> PosthocConfig | None:
        return None if self.ema is None else self.ema.posthoc

    @property
    def tracked(self) -> dict[str, AverageConfig]:
        """The averages, and the profiles for post-hoc ones, which are saved but not scored."""
        if self.ema is None or self.ema.posthoc is None:
            return self.averages
        shared = self.ema.tensor_arguments()
        widths = self.ema.posthoc.sigma_rels
        return self.averages | {
            f"{POSTHOC_PREFIX}{width}": AverageConfig(sigma_rel=width, **shared) for width in widths
        }

    @property
    def scored_splits(self) -> list[str]:
        return self.eval.splits if self.eval.every else []

    @property
    def scored_weights(self) -> list[str]:
        averages = [] if self.eval.weights == "base" else list(self.averages)
        return averages if self.eval.weights == "ema" else ["base", *averages]

    @property
    def eval_batch_size(self) -> int:
        return self.eval.batch_size or self.train.micro_batch_limit or self.train.batch_size

    @property
    def monitor(self) -> str | None:
        """The full name of the metric that ranks checkpoints."""
        name = self.checkpoint.monitor
        return None if name is None or (self.eval.every is None and "/" not in name) else self.full_name(name)

    def full_name(self, name: str) -> str:
        """A metric's short name, such as `loss`, stands for its validation score with the EMA."""
        if "/" in name:
            return name
        split = "val" if "val" in self.eval.splits else self.eval.splits[0]
        return f"{split}/{'ema' if 'ema' in self.scored_weights else self.scored_weights[0]}/{name}"

    @property
    def mode(self) -> Literal["min", "max"]:
        return self.checkpoint.mode or direction_of(self.monitored_name) or "min"

    @property
    def monitored_name(self) -> str:
        """The monitor without its split and weights."""
        return (self.monitor or "").split("/", 2)[-1]

    @model_validator(mode="after")
    def _sections_agree(self) -> Self:
        if not self.scored_weights:
            raise ValueError("eval.weights is ema, but the EMA is off; set eval.weights=base")
        if self.train.patience and self.monitor is None:
            raise ValueError(
                "train.patience counts validations without a better score, so it needs eval.every and "
                "checkpoint.monitor"
            )
        if self.optim.phases and self.workers.strategy == "fsdp":
            raise ValueError(
                "fsdp reduces all of a block's gradients in each backward pass, so it cannot run "
                "optim.phases. Set workers.strategy to zero or ddp"
            )
        return self
