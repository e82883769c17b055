"""The settings of a sweep's next trial. They follow from its record, so a search has no state of its own."""

import math
from importlib.util import find_spec
from random import Random
from typing import Any

from raywake.errors import InputError
from raywake_service.runs.sweep_record import SweepRecord
from raywake_service.sweep.space import Choice, Range, Space

SEARCHES = ("grid", "random", "optuna")
DEFAULT_TRIALS = 16
RANDOM_TRIALS = 5  # with a score, before Optuna's model of the scores is used
DRAWS = 100  # for settings that no trial has had


def choose_search(space: Space, search: str | None, trials: int | None) -> tuple[str, int]:
    """The search, and the number of trials. A space of choices is a grid, unless fewer trials are wanted."""
    ranges = [key for key, item in space.items() if isinstance(item, Range)]
    size = math.inf if ranges else math.prod(len(item.examples) for item in space.values())
    search = search or ("grid" if not ranges and (trials or size) >= size else "random")
    if search not in SEARCHES:
        raise InputError(f"--search: choose from {', '.join(SEARCHES)}; got {search}.")
    if search == "grid" and ranges:
        raise InputError(f"--search grid needs a list of values for {ranges[0]}, as in choice(0.001,0.01).")
    return search, int(min(size, trials or (size if search == "grid" else DEFAULT_TRIALS)))


def check_installed(search: str) -> None:
    if search == "optuna" and not find_spec("optuna"):
        fix = "`pip install 'raywake[optuna]'`, or for a cluster add --pip optuna"
        raise InputError(f"--search optuna needs Optuna: {fix}.")


def next_settings(space: Space, record: SweepRecord, seed: int) -> dict[str, str]:
    number = len(record.trials)
    if record.search == "grid":
        return _grid_point(space, number)
    random, tried = Random(f"{seed} {number}"), [trial.settings for trial in record.trials]
    settings = _by_optuna(space, record, random.getrandbits(32)) if record.search == "optuna" else None
    for _ in range(DRAWS):
        if settings is not None and settings not in tried:
            return settings
        settings = {key: item.draw(random) for key, item in sorted(space.items())}
    assert settings is not None
    return settings


def _grid_point(space: Space, number: int) -> dict[str, str]:
    """The last key changes fastest."""
    settings = {}
    for key, item in reversed(space.items()):
        number, place = divmod(number, len(item.examples))
        settings[key] = item.examples[place]
    return settings


def _by_optuna(space: Space, record: SweepRecord, seed: int) -> dict[str, str]:
    """From its TPE sampler. A pruned trial counts with its best score, and one with no score as the worst."""
    import optuna

    def distribution(item: Choice | Range) -> Any:
        kinds = optuna.distributions
        if isinstance(item, Choice):
            return kinds.CategoricalDistribution(item.values)
        if item.kind == "randint":
            return kinds.IntDistribution(int(item.low), int(item.high))
        return kinds.FloatDistribution(item.low, item.high, log=item.kind == "loguniform")

    optuna.logging.set_verbosity(optuna.logging.WARNING)
    distributions = {key: distribution(item) for key, item in space.items()}
    study = optuna.create_study(sampler=optuna.samplers.TPESampler(seed=seed, n_startup_trials=RANDOM_TRIALS))
    for trial in record.trials:
        if trial.has_ended or trial.status == "failed":
            params = {
                key: text if isinstance(space[key], Choice) else float(text)
                for key, text in trial.settings.items()
            }
            value = math.inf if trial.score is None else record.sign * trial.score
            study.add_trial(optuna.create_trial(params=params, distributions=distributions, value=value))
    asked = study.ask(distributions).params
    return {
        key: asked[key] if isinstance(item, Choice) else item.text(asked[key]) for key, item in space.items()
    }
