"""Each name, argument, config key, flag and route of a release is still there."""

import json
import re
from pkgutil import resolve_name

import pytest

import release_surface as surface
from release_surface import UNKNOWN

pytestmark = pytest.mark.slow  # the release first has to be installed
BY_POSITION, BY_NAME = ("POSITIONAL_ONLY", "POSITIONAL_OR_KEYWORD"), ("POSITIONAL_OR_KEYWORD", "KEYWORD_ONLY")


@pytest.fixture(scope="module")
def released(release, tmp_path_factory):
    release.run_script("describe_release.py", folder := tmp_path_factory.mktemp("surface"))
    return json.loads((folder / "surface.json").read_text())


def exists(path):
    package, _, name = path.partition(":")
    try:
        resolve_name(path)
    except (AttributeError, ImportError):
        return False
    return name.partition(".")[0] in resolve_name(package).__all__


def test_public_names_with_their_members_and_bases(released):
    names, instances, gone = released["names"], surface.instances(), []
    assert {"raywake:Task.loss", "raywake.optim:AdamW", "raywake_service:Client.submit"} <= names.keys()
    for path, before in names.items():
        if not exists(path):
            gone.append(path)
        elif "bases" in before:
            bases, name = [base.__name__ for base in resolve_name(path).__mro__], path.partition(":")[2]
            gone += [f"{path}({base})" for base in before["bases"] if base not in bases]
            gone += [f"{path}().{key}" for key in before["attributes"] if not hasattr(instances[name], key)]
    assert gone == []


def broken_calls(before, now):
    """Why a call that fitted `before` would fail or mean something else now."""
    for name, old in before.items():
        if name.startswith("_"):  # a dataclass's private field
            continue
        if old["kind"].startswith("VAR_"):
            if old["kind"] not in [new["kind"] for new in now.values()]:
                yield f"*{name} has gone"
        elif (new := now.get(name)) is None:
            yield f"{name} has gone"
        elif old["kind"] in BY_NAME and new["kind"] not in BY_NAME:
            yield f"{name} cannot be named"
        elif old["kind"] in BY_POSITION and (
            new["kind"] not in BY_POSITION or new["position"] != old["position"]
        ):
            yield f"{name} has moved"
        elif old["default"] not in (None, new["default"]):
            yield f"{name} had the default {old['default']}, and has {new['default']}"
    for name, new in now.items():
        if name not in before and new["default"] is None and not new["kind"].startswith("VAR_"):
            yield f"{name} is new and required"


def test_arguments_keep_their_names_places_and_defaults(released):
    names = released["names"]
    functions = {path: item["parameters"] for path, item in names.items() if item["parameters"] is not None}
    assert "max_grad_norm" in functions["raywake.optim:AdamW"]
    problems = []
    for path, before in functions.items():
        now = surface.parameters(resolve_name(path))
        problems += [f"{path}: {problem}" for problem in broken_calls(before, now)]
        if path.startswith("raywake:Task.") and now.keys() != before.keys():
            problems.append(f"{path}: a user's override of it takes only {', '.join(before)}")
    assert problems == []


@pytest.fixture
def refused(cli, tmp_path, monkeypatch):
    """What `raywake train` says of each key that it refuses. An unknown one keeps it from training."""
    monkeypatch.chdir(tmp_path)

    def run(keys):
        (config := tmp_path / "job.yaml").write_text(json.dumps(keys))
        status, _, said = cli("train", config)
        assert status == 2, said
        return dict(re.findall(r"^(?:Error: )?([a-z][\w.]*): (.*)", said, re.MULTILINE))

    return run


def with_lists(tree):
    if not isinstance(tree, dict):
        return tree
    return [with_lists(tree[0])] if 0 in tree else {key: with_lists(item) for key, item in tree.items()}


def assert_accepted(refused, keys, recipe):
    """Each round gives every key its next value. With an unknown key in each section, the keys are checked
    one by one, and no rule that spans several refuses the mixture."""
    for round_ in range(max(len(key["values"]) for key in keys)):
        tree, unknown = {"task": {"name": recipe}}, set()
        for key in keys:
            (*sections, name), values, section = key["path"], key["values"], tree
            for part in sections:
                section = section.setdefault(part, {})
            section[name], section[UNKNOWN] = values[round_ % len(values)], 1
            unknown.add(".".join(map(str, [*sections, UNKNOWN])))
        problems = refused(with_lists(tree))
        assert {key: problem for key, problem in problems.items() if key not in unknown} == {}
        assert problems.keys() == unknown  # so each section has been checked


def test_config_keys_take_the_values_that_they_took(released, refused):
    keys = [key for key in released["keys"] if not key["is_section"]]
    values = {".".join(map(str, key["path"])): key["values"] for key in keys}
    assert "fsdp" in values["workers.strategy"]
    assert {"optim.groups.0.match", "ema.averages.named.decay", "ema.posthoc.every"} <= values.keys()
    assert_accepted(refused, keys, "language_model")
    for key in released["keys"]:  # short forms of a whole section, such as `ema: null`
        if key["is_section"] and key["values"]:
            assert_accepted(refused, [key], "language_model")


def test_each_recipes_keys_take_the_values_that_they_took(released, refused):
    assert released["recipes"].keys() >= {"language_model", "classification", "tagging", "retrieval"}
    for recipe, keys in released["recipes"].items():
        assert_accepted(refused, keys, recipe)


def test_ready_configs(released, refused):
    assert "lm-tiny" in released["ready_configs"]
    for name in released["ready_configs"]:
        assert refused({"extends": name, UNKNOWN: 1}).keys() == {UNKNOWN}, name


def broken_command_lines(before, now):
    for flag, old in before["flags"].items():
        if (new := now["flags"].get(flag)) is None:
            yield f"{flag} has gone"
        elif new["takes_value"] != old["takes_value"] or old["default"] not in (None, new["default"]):
            yield f"{flag} was {old}, and is {new}"
    for flag, new in now["flags"].items():
        if new["required"] and not before["flags"].get(flag, {}).get("required"):
            yield f"{flag} is now required"
    if len(now["arguments"]) < len(before["arguments"]):
        yield "an argument has gone"
    for at, new in enumerate(now["arguments"]):
        old = (before["arguments"][at:] or [{"required": False, "many": False}])[0]
        if new["required"] > old["required"] or new["many"] < old["many"]:
            yield f"argument {at + 1} was {old}, and is {new}"


def test_commands_with_their_arguments_and_flags(released):
    before, now = released["commands"], surface.commands()
    assert before["raywake shard write"]["arguments"] == [{"required": True, "many": True}]
    assert before["raywake export"]["flags"]["-o"] == {"takes_value": True, "required": True, "default": None}
    assert before.keys() - now.keys() == set()
    assert [
        f"{name}: {item}" for name in before for item in broken_command_lines(before[name], now[name])
    ] == []


def test_routes_with_what_they_take_and_give(released):
    before, now, problems = released["routes"], surface.routes(), []
    assert "header Idempotency-Key" in before["POST /v1/runs"]["takes"]
    assert "201 application/json.job.id" in before["POST /v1/runs"]["gives"]
    assert before.keys() - now.keys() == set()
    for route, old in before.items():
        takes, gives = now[route]["takes"], now[route]["gives"]
        problems += [f"{route} does not take {item}" for item in old["takes"] if item not in takes]
        problems += [
            f"{route} requires {item}" for item in takes if takes[item] and not old["takes"].get(item)
        ]
        problems += [f"{route} does not give {item}" for item in old["gives"] if item not in gives]
    assert problems == []
