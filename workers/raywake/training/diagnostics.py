"""What a run tells its user before the first step, and what it warns of after a validation."""

import math
from collections import deque
from collections.abc import Iterator, Mapping

from raywake.config.metric_modes import direction_of
from raywake.config.schema import AverageConfig, Config
from raywake.data.sampling.order import SampleOrder
from raywake.distributed import Ranks
from raywake.ema import EMA
from raywake.ema.decay import Decay
from raywake.events import Note
from raywake.modules import parts_in_eval_mode
from raywake.optim.fused import FusedOptimizer
from raywake.optim.kernels.dispatch import describe_kernel
from raywake.optim.kernels.table import Algorithm
from raywake.training.cadence import Timeline
from raywake.training.losses import half_type
from raywake.training.train_state import Learner

TOO_MUCH_LEFT = 0.05  # of the starting weights, in an average at the end of the run
WARMED_UP = 1e-3  # of the starting weights, in an average that can be compared with the base
FAR_WORSE = 2.0  # times the base's loss, by which an average's may exceed it
PARTS_SHOWN = 6
TIME_CONSTANTS = 10  # in a run, for the decay that is suggested


def opening_notes(learner: Learner, timeline: Timeline, ranks: Ranks, resumed: bool) -> Iterator[Note]:
    config, steps, optimizer = timeline.config, timeline.steps, learner.optimizer
    size = sum(param.numel() for param in learner.model.parameters())
    passes = steps / timeline.epoch_steps
    epochs = f"{passes:{',.0f' if passes >= 100 else '.3g'}} epoch{'s' * (steps != timeline.epoch_steps)}"
    workers = f"{ranks.size} {ranks.device.type.upper()} worker{'s' * (ranks.size > 1)}"
    strategy = f", {config.workers.strategy}" if learner.strategy.holding.is_sliced else ""
    yield Note(f"{size:,} parameters, {steps:,} steps ({epochs}), {workers}{strategy}.")
    if ranks.size > 1 and config.workers.strategy == "fsdp" and not learner.strategy.has_blocks:
        yield Note(
            "The task's blocks() gives none, so fsdp gathers the whole model in each step.", warning=True
        )
    device = next(learner.model.parameters()).device
    if isinstance(optimizer, FusedOptimizer):
        kernels = ranks.each(lambda: describe_kernel(device, len(learner.averages), optimizer.algorithm))
        yield Note(f"The update runs on {kernels[0]}.")
    elif learner.averages:
        kernels = ranks.each(lambda: describe_kernel(device, 1, Algorithm.SGD))
        yield Note(f"The update runs on {config.optim.name}, then the EMA on {kernels[0]}.")
    else:
        kernels = []
        yield Note(f"The update runs on {config.optim.name}.")
    others = [rank for rank, kernel in enumerate(kernels) if kernel != kernels[0]]
    if others:
        problem = f"Worker {others[0]} uses {kernels[others[0]]}"
        yield Note(f"{problem}, so the workers differ in speed and in rounding.", warning=True)
    if config.train.precision == "auto" and half_type("auto", ranks.device):
        yield Note("Mixed precision is on, in bf16.")
    if resting := parts_in_eval_mode(learner.model):
        more = f" and {len(resting) - PARTS_SHOWN} more" if len(resting) > PARTS_SHOWN else ""
        parts = f"{', '.join(resting[:PARTS_SHOWN])}{more}"
        fix = "To change that, call their train() in build_model()"
        yield Note(f"These parts stay in eval mode, with no dropout and fixed statistics: {parts}. {fix}.")
    if resumed:
        yield Note(f"Resuming from step {learner.step}.")
    for name, average in config.averages.items():
        key = "ema" if name == "ema" else f"ema.averages.{name}"
        span = learner.averages[name].step + steps - learner.step  # it may have started at another step
        if steps > learner.step and (warning := too_slow(key, average, span, config.train.batch_size)):
            yield Note(warning, warning=True)


def ranking_notes(timeline: Timeline, has_scores: bool) -> Iterator[Note]:
    config = timeline.config
    if config.monitor is None or not has_scores:
        return
    yield Note(
        f"The best checkpoint has the {'highest' if config.mode == 'max' else 'lowest'} {config.monitor}."
    )
    if config.checkpoint.mode is None and direction_of(config.monitored_name) is None:
        problem = f"The metric {config.monitored_name} is not a known one, so lower is taken to be better"
        yield Note(f"{problem}. Set checkpoint.mode, or the task's metric_modes.", warning=True)
    if config.checkpoint.every != "auto" and (share := timeline.share_of_validations_saved()) < 0.5:
        problem = f"Only {share:.0%} of the validations fall on a save, so the best step may not be kept"
        yield Note(
            f"{problem}. In a new run, checkpoint.every=auto saves each one that is among the best.",
            warning=True,
        )


class AveragesWatch:
    """Warns, once for each, of an average whose loss is far above the base's after its warm-up."""

    def __init__(self, config: Config, averages: Mapping[str, EMA]) -> None:
        self._config, self._averages = config, averages
        self._warned: set[str] = set()
        self._base_losses: deque[float] = deque(maxlen=2)  # an average lags, so the one before counts too

    def notes(self, scores: Mapping[str, float]) -> Iterator[Note]:
        split = next((name for name in self._config.eval.splits if f"{name}/base/loss" in scores), None)
        if split is None or not math.isfinite(base := scores[f"{split}/base/loss"]):
            return
        self._base_losses.append(base)
        reference = max(self._base_losses)
        for name, settings in self._config.averages.items():
            loss = scores.get(f"{split}/{name}/loss", base)
            if name in self._warned or loss - reference <= FAR_WORSE * abs(reference):
                continue
            decay = Decay(**settings.schedule(self._config.train.batch_size))
            if decay.start_left(self._averages[name].step) < WARMED_UP:
                self._warned.add(name)
                problem = f"The average {name} has a {split} loss of {loss:.4g}, beside the base's {base:.4g}"
                fix = "If the model has buffers that must not be averaged, name them in ema.copy_buffers"
                yield Note(
                    f"{problem}. {fix}; else try a lower decay, or export --weights base.", warning=True
                )


def lane_notes(order: SampleOrder, nodes: int) -> Iterator[Note]:
    if order.fingerprint and order.shuffle and nodes > order.lanes:
        problem = f"{nodes} nodes read {order.lanes} lanes, so each shard is fetched by several of them"
        yield Note(f"{problem}. For a new run, set data.lanes={nodes}.", warning=True)


def too_slow(key: str, average: AverageConfig, steps: int, batch_size: int) -> str | None:
    """A warning if the average would end the run with much of its starting value."""
    if average.start_step >= steps:
        return f"{key}.start_step is not below the run's {steps:,} steps, so this average is only a copy."
    left = Decay(**average.schedule(batch_size)).start_left(steps)
    if left <= TOO_MUCH_LEFT:
        return None
    length = steps - average.start_step
    share = float(f"{min(0.9, TIME_CONSTANTS / length):.1g}")
    if average.every > length:
        fix = f"{key}.every=1"
    elif average.half_life is not None:
        fix = f"{key}.half_life={math.ceil(math.log(2) / share * batch_size)}"
    else:
        fix = f"{key}.decay={1 - share:.10g}"
    problem = f"{left:.0%} of it will still be the starting weights"
    return f"{key} is too slow for {steps:,} steps: {problem}. Try {fix}."
