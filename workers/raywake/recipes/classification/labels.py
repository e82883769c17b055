"""Labels, and the names that their numbers stand for. It runs in Ray Data's tasks too, so it avoids torch."""

from collections import Counter
from collections.abc import Iterable, Sequence
from typing import Any

from raywake import InputError

Label = str | int


def as_label(value: Any, where: str, names: Sequence[Label] = ()) -> Label:
    """With `names`, a number becomes the name that it stands for."""
    if isinstance(value, float) and value.is_integer():
        value = int(value)
    if not isinstance(value, str | int):
        raise InputError(f"{where} has the label {value!r}. Each row needs a whole number or a name.")
    if isinstance(value, str) or not names:
        return value
    if value == -1:
        raise InputError(
            f"{where} has the label -1, which marks a sample without a label. Remove those rows. If the "
            "whole split is so, leave it out of the run, and label it with `raywake predict`."
        )
    if not 0 <= value < len(names):
        raise InputError(
            f"{where} has the label {value}, and only 0 to {len(names) - 1} have a class name. Correct it."
        )
    return names[value]


def require_distinct(names: Sequence[Label], where: str) -> None:
    if twice := [name for name, count in Counter(names).items() if count > 1]:
        raise InputError(f"{where} has two classes named {twice[0]}. Rename one.")


def by_name(given: Sequence[Label], names: Sequence[Label]) -> Sequence[Label]:
    """`task.classes`, which may give named classes by their numbers."""
    if not names or {*map(str, given)} <= {*map(str, names)} or not are_numbers(given):
        return given
    return [as_label(number, "task.classes", names) for number in given]


def ordered(labels: Iterable[Label], names: Sequence[Label]) -> list[Label]:
    """As in `names`, and then the others, sorted."""
    places = {str(name): at for at, name in enumerate(names)}
    return sorted(
        set(labels), key=lambda label: (places.get(str(label), len(names)), isinstance(label, str), label)
    )


def are_numbers(labels: Iterable[Label]) -> bool:
    return all(isinstance(label, int) for label in labels)
