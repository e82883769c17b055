"""What a run tells its user before the first step, and what it warns of after a validation."""

import math
from collections import deque
from collections.abc import Iterator, Mapping

from raywake.config.metric_modes import direction_of
from raywake.config.optimizers import section_of
from raywake.config.schema import Config
from raywake.data.sampling.order import SampleOrder
from raywake.distributed import Ranks
from raywake.ema import EMA
from raywake.ema.decay import Decay
from raywake.errors import InputError, counted
from raywake.events import Message
from raywake.modules import parts_in_eval_mode
from raywake.optim.fused import FusedOptimizer
from raywake.optim.kernels.dispatch import describe_kernel
from raywake.optim.kernels.table import Algorithm
from raywake.training.cadence import Cadence
from raywake.training.losses import half_type
from raywake.training.train_state import TrainState

TOO_MUCH_LEFT = 0.05  # of the starting weights, in an average at the end of the run
WARMED_UP = 1e-3  # of the starting weights, in an average that can be compared with the base
FAR_WORSE = 2.0  # times the base's loss, by which an average's may exceed it
PARTS_SHOWN = 6
TIME_CONSTANTS = 10  # in a run, for the decay that is suggested


def startup_report(
    train_state: TrainState, cadence: Cadence, ranks: Ranks, resumed: bool
) -> Iterator[Message]:
    config, steps = cadence.config, cadence.steps
    size = sum(param.numel() for param in train_state.model.parameters())
    trainable = sum(param.numel() for param in train_state.model.parameters() if param.requires_grad)
    share = f" ({trainable:,} trainable)" if trainable < size else ""
    passes = steps / cadence.epoch_steps
    epochs = f"{passes:{',.0f' if passes >= 100 else '.3g'}} epoch"
    if steps != cadence.epoch_steps:
        epochs += "s"
    workers = counted(ranks.size, f"{ranks.device.type.upper()} worker")
    if config.workers.in_process and ranks.size == 1:
        workers = f"in this process, on the {'GPU' if ranks.device.type == 'cuda' else 'CPU'}"
    strategy = f", {config.workers.strategy}" if train_state.strategy.model_state.is_sliced else ""
    yield Message(f"{size:,} parameters{share}, {steps:,} steps ({epochs}), {workers}{strategy}.")
    if 2 * trainable < size and config.checkpoint.frozen == "always":
        fix = "With checkpoint.frozen=once, they are stored one time"
        yield Message(f"Most of the weights are frozen, and each checkpoint holds them. {fix}.")
    if ranks.size > 1 and config.workers.strategy == "fsdp" and not train_state.strategy.has_blocks:
        yield Message(
            "The task's blocks() gives none, so fsdp gathers the whole model in each step.", warning=True
        )
    yield from _update_notes(train_state, ranks)
    if config.train.precision == "auto" and half_type("auto", ranks.device):
        yield Message("Mixed precision is on, in bf16.")
    if resting := parts_in_eval_mode(train_state.model):
        more = f" and {len(resting) - PARTS_SHOWN} more" if len(resting) > PARTS_SHOWN else ""
        parts = f"{', '.join(resting[:PARTS_SHOWN])}{more}"
        fix = "To change that, call their train() in build_model()"
        yield Message(f"These parts stay in eval mode, with no dropout and fixed statistics: {parts}. {fix}.")
    if resumed:
        yield Message(f"Resuming from step {train_state.step}.")
    yield from _schedule_notes(train_state, steps)
    for name, average in config.averages.items():
        key = "ema" if name == "ema" else f"ema.averages.{name}"
        # The average may have started at another step than the run.
        span = train_state.averages[name].step + steps - train_state.step
        if steps > train_state.step and (warning := too_slow(key, cadence.decay(average), span)):
            yield Message(warning, warning=True)


def _schedule_notes(train_state: TrainState, steps: int) -> Iterator[Message]:
    for update in train_state.updates:
        end, section = update.schedule.steps, section_of(update.phase)
        has_idle_steps = max(end, train_state.step) < steps and update.schedule(end) == 0
        if has_idle_steps and not update.schedulers:
            problem = f"The learning rate is 0 after step {end:,}, so the later steps train nothing"
            fix = f"Raise {section}.schedule_steps or {section}.final_factor"
            yield Message(f"{problem}. {fix}.", warning=True)


def _update_notes(train_state: TrainState, ranks: Ranks) -> Iterator[Message]:
    device, averages = next(train_state.model.parameters()).device, len(train_state.averages)
    own: list[str] = []  # the kernels of this rank

    def kernel(count: int, algorithm: Algorithm) -> str:
        own.append(describe_kernel(device, count, algorithm))
        return own[-1]

    for update in train_state.updates:
        optimizer, parts = update.optimizer, []
        for key, part in optimizer.parts.items():
            name = optimizer.specs[key].name
            runs_on = kernel(len(part.emas), part.algorithm) if isinstance(part, FusedOptimizer) else name
            if len(optimizer.parts) > 1:
                tensors = counted(sum(len(group["params"]) for group in part.param_groups), "tensor")
                runs_on += f" for {tensors}" if runs_on == name else f" ({name}) for {tensors}"
            parts.append(runs_on)
        text = " and ".join(parts)
        if averages and update is train_state.updates[-1] and not isinstance(optimizer.main, FusedOptimizer):
            text += f", then the EMA on {kernel(1, Algorithm.SGD)}"
        yield Message(f"The update{f' of {update.phase}' if update.phase else ''} runs on {text}.")
    kernels = ranks.all_gather_object(lambda: " and ".join(dict.fromkeys(own)))
    if others := [rank for rank, used in enumerate(kernels) if used != kernels[0]]:
        problem = f"Worker {others[0]} uses {kernels[others[0]]}"
        yield Message(f"{problem}, so the workers differ in speed and in rounding.", warning=True)


def check_scores_are_there(config: Config, train_state: TrainState, has_scores: bool) -> None:
    needs = "train.patience" if config.train.patience else None
    if any(scheduler.takes_score for scheduler in train_state.schedulers):
        needs = "The task's scheduler"
    if needs and not has_scores:
        splits = " or ".join(config.eval.splits)
        raise InputError(f"{needs} needs validation scores, but the task's dataset() has no {splits} split.")


def ranking_notes(cadence: Cadence, has_scores: bool) -> Iterator[Message]:
    config = cadence.config
    if config.monitor is None or not has_scores:
        return
    yield Message(
        f"The best checkpoint has the {'highest' if config.mode == 'max' else 'lowest'} {config.monitor}."
    )
    if config.checkpoint.mode is None and direction_of(config.monitored_name) is None:
        problem = f"The metric {config.monitored_name} is not a known one, so lower is taken to be better"
        yield Message(f"{problem}. Set checkpoint.mode, or the task's metric_modes.", warning=True)
    if config.checkpoint.every != "auto" and (share := cadence.share_of_validations_saved()) < 0.5:
        problem = f"Only {share:.0%} of the validations fall on a save, so the best step may not be kept"
        yield Message(
            f"{problem}. In a new run, checkpoint.every=auto saves each one that is among the best.",
            warning=True,
        )


class AverageQualityCheck:
    """Warns, once for each, of an average whose loss is far above the base's.

    It waits until the average has forgotten the starting weights, or else until the last step.
    """

    def __init__(self, cadence: Cadence, averages: Mapping[str, EMA]) -> None:
        self._cadence, self._config, self._averages = cadence, cadence.config, averages
        self._warned: set[str] = set()
        self._base_losses: deque[float] = deque(maxlen=2)  # an average lags, so the one before counts too

    def notes(self, step: int, scores: Mapping[str, float]) -> Iterator[Message]:
        split = next((name for name in self._config.eval.splits if f"{name}/base/loss" in scores), None)
        if split is None or not math.isfinite(base := scores[f"{split}/base/loss"]):
            return
        self._base_losses.append(base)
        reference = max(self._base_losses)
        # With more left than this at the end, `too_slow` has warned already.
        most_left = TOO_MUCH_LEFT if self._cadence.is_last(step) else WARMED_UP
        for name, settings in self._config.averages.items():
            loss = scores.get(f"{split}/{name}/loss", base)
            if name in self._warned or loss - reference <= FAR_WORSE * abs(reference):
                continue
            if self._cadence.decay(settings).start_left(self._averages[name].step) < most_left:
                self._warned.add(name)
                problem = f"The average {name} has a {split} loss of {loss:.4g}, beside the base's {base:.4g}"
                fix = "If the model has buffers that must not be averaged, name them in ema.copy_buffers"
                yield Message(
                    f"{problem}. {fix}; else try a lower decay, or export --weights base.", warning=True
                )


def lane_notes(order: SampleOrder, nodes: int) -> Iterator[Message]:
    if order.fingerprint and order.shuffle and nodes > order.lanes:
        problem = f"{nodes} nodes read {order.lanes} lanes, so each shard is fetched by several of them"
        yield Message(f"{problem}. For a new run, set data.lanes={nodes}.", warning=True)


def too_slow(key: str, average: Decay, steps: int) -> str | None:
    """A warning if the average would end the run with much of its starting value."""
    if average.start_step >= steps:
        return f"{key}.start_step is not below the run's {steps:,} steps, so this average is only a copy."
    left = average.start_left(steps)
    if left <= TOO_MUCH_LEFT:
        return None
    length = steps - average.start_step
    share = float(f"{min(0.9, TIME_CONSTANTS / length):.1g}")
    if average.every > length:
        fix = f"{key}.every=1"
    elif average.half_life is not None:
        fix = f"{key}.half_life={math.ceil(math.log(2) / share * (average.batch_size or 1))}"
    else:
        fix = f"{key}.decay={1 - share:.10g}"
    problem = f"{left:.0%} of it will still be the starting weights"
    return f"{key} is too slow for {steps:,} steps: {problem}. Try {fix}."
