"""A sweep's search space, as the command line gives it: `optim.lr=loguniform(1e-4,1e-2)`."""

import math
import re
from collections.abc import Sequence
from dataclasses import dataclass
from difflib import get_close_matches
from random import Random

import yaml

from raywake.errors import InputError

KINDS = ("choice", "uniform", "loguniform", "randint")
DIGITS = 4  # of a number that is drawn, so that a command can give it exactly
# These say where a trial is, what it needs and how it is ranked, which all trials must share.
SHARED_KEYS = re.compile(r"(run\.(dir|resume)|checkpoint\.(monitor|mode)|workers\..*)")
_CALL = re.compile(r"([\w.\[\]-]+)=\s*([A-Za-z_.]+)\((.*)\)\s*", re.DOTALL)
_NAMES_ELSEWHERE = {"grid": "choice", "grid_search": "choice", "normal": "uniform", "range": "randint"}


@dataclass(frozen=True)
class Choice:
    values: tuple[str, ...]  # each as it was typed

    def __str__(self) -> str:
        return f"choice({','.join(self.values)})"

    @property
    def examples(self) -> Sequence[str]:
        """Values to check a config with."""
        return self.values

    def draw(self, random: Random) -> str:
        return random.choice(self.values)


@dataclass(frozen=True)
class Range:
    """Both ends are in it."""

    kind: str
    low: float
    high: float

    def __str__(self) -> str:
        return f"{self.kind}({self.low!r},{self.high!r})"

    @property
    def examples(self) -> Sequence[str]:
        """Values to check a config with. The last shows a key that takes only whole numbers."""
        return [
            self.text(self.low),
            self.text(self.high),
            self.text(self.low + (self.high - self.low) / math.pi),
        ]

    def draw(self, random: Random) -> str:
        if self.kind == "randint":
            return self.text(random.randint(int(self.low), int(self.high)))
        if self.kind == "loguniform":
            return self.text(math.exp(random.uniform(math.log(self.low), math.log(self.high))))
        return self.text(random.uniform(self.low, self.high))

    def text(self, value: float) -> str:
        """A narrow range, such as that of a decay, keeps more digits."""
        if self.kind == "randint":
            return str(round(value))
        shared_digits = max(0, round(math.log10(max(abs(self.low), abs(self.high)) / (self.high - self.low))))
        rounded = float(f"{value:.{DIGITS + shared_digits}g}")
        return repr(float(min(max(rounded, self.low), self.high)))


Space = dict[str, Choice | Range]


def split_arguments(arguments: Sequence[str]) -> tuple[Space, list[str]]:
    """The keys that vary, and the plain overrides."""
    space: Space = {}
    overrides = []
    for argument in arguments:
        found = _CALL.fullmatch(argument)
        if found is None:
            if re.match(rf"[^=]+=\s*({'|'.join(KINDS)})\(", argument):
                raise InputError(
                    f"{argument}: the closing bracket is missing. Put the whole argument in quotes."
                )
            overrides.append(argument)
            continue
        key, kind, inner = found.groups()
        if SHARED_KEYS.fullmatch(key):
            raise InputError(f"{key} must be the same in all trials. Give it one value.")
        if key in space:
            raise InputError(f"{key} is given twice. Leave one out.")
        space[key] = _dimension(argument, kind, inner)
    if not space:
        raise InputError("Give at least one key to vary, as in 'optim.lr=loguniform(1e-4,1e-2)'.")
    if twice := space.keys() & {item.partition("=")[0] for item in overrides}:
        raise InputError(f"{min(twice)} is given twice. Leave one out.")
    return space, overrides


def _dimension(argument: str, kind: str, inner: str) -> Choice | Range:
    if kind not in KINDS:
        name = kind.rpartition(".")[2]
        near = _NAMES_ELSEWHERE.get(name) or next(iter(get_close_matches(name, KINDS, 1)), None)
        hint = f" Did you mean {near}?" if near else ""
        fix = f"The kinds are {', '.join(KINDS)}.{hint} If the value is text, put it in double quotes."
        raise InputError(f"{argument}: {kind} is not a kind of range. {fix}")
    values = _items(argument, inner)
    if kind == "choice":
        if len(values) == 1 and values[0].startswith("["):
            raise InputError(f"{argument}: give the values without the square brackets, as in choice(1,2).")
        if not values or len(set(values)) < len(values):
            raise InputError(f"{argument}: give each value once, as in choice(0.9,0.99).")
        return Choice(values)
    try:
        low, high = map(int if kind == "randint" else float, values)
    except ValueError:
        numbers = "whole numbers" if kind == "randint" else "numbers"
        raise InputError(f"{argument}: {kind} takes two {numbers}, the lowest and the highest.") from None
    if not -math.inf < low < high < math.inf:
        raise InputError(f"{argument}: both ends must be finite, and the first must be the lower.")
    if kind == "loguniform" and low <= 0:
        raise InputError(f"{argument}: loguniform needs ends above 0. Use uniform, or a small lower end.")
    return Range(kind, low, high)


def _items(argument: str, inner: str) -> tuple[str, ...]:
    """Split at the commas that are outside brackets and quotes."""
    text = f"[{inner}]"
    try:
        parsed = yaml.compose(text, yaml.SafeLoader)
    except yaml.YAMLError:
        parsed = None
    if not isinstance(parsed, yaml.SequenceNode):
        raise InputError(f"{argument}: the values are not a list. Put text with odd signs in quotes.")
    return tuple(text[node.start_mark.index : node.end_mark.index] for node in parsed.value)
