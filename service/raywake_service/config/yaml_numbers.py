"""Refuses the numbers that YAML 1.1 reads in another base than they seem to have."""

import re

import yaml

from raywake.errors import InputError

_OCTAL = re.compile(r"([-+]?)0[0_]*([1-7]_*[0-7][0-7_]*)")  # below 8, both bases agree
_BASE_60 = re.compile(r"[-+]?([1-9][0-9_]*(:[0-5]?[0-9])+|[0-9][0-9_]*(:[0-5]?[0-9])+\.[0-9_]*)")


def check_numbers(text: str, name: str) -> None:
    for event in yaml.parse(text, yaml.SafeLoader):
        if not isinstance(event, yaml.ScalarEvent) or event.style or event.tag:
            continue
        if octal := _OCTAL.fullmatch(event.value):
            problem = f"is octal in YAML. Write {octal[1]}{octal[2]}"
        elif _BASE_60.fullmatch(event.value):
            problem = "is a number in base 60 in YAML. Write the plain number"
        else:
            continue
        line = f", line {event.start_mark.line + 1}" if event.start_mark and "\n" in text else ""
        raise InputError(f"{name}{line}: {event.value} {problem}, or put it in quotes if it is text.")
