"""A config that would expand without end, or whose numbers are not what they seem, is refused."""

import pytest
import yaml

from raywake import InputError
from raywake_service.config.compose import compose, load_config
from raywake_service.server.safe_yaml import read_config

TASK = "task: {name: language_model}\n"


def levels(first, link):
    return {"a0": first} | {f"a{n}": link(f"a{n - 1}") for n in range(1, 12)}


BOMBS = {
    "text": levels("x" * 10, lambda key: f"${{{key}}}" * 10),
    "long text": levels("x" * 100_000, lambda key: f"${{{key}}}" * 10),
    "no text": levels("", lambda key: f"${{{key}}}" * 10),
    "lists": levels(["x"] * 9, lambda key: [f"${{{key}}}"] * 9),
    "relative": {"in": levels("x", lambda key: f"${{.{key}}}" * 10)},
    "select": levels("x", lambda key: f"${{oc.select:{key},y}}" * 10),
    "computed key": {f"to_a{n}": f"a{n}" for n in range(12)}
    | levels("x", lambda key: f"${{${{to_{key}}}}}" * 10),
    "in extends": {"extends": "${a11}"} | levels("x", lambda key: f"${{{key}}}" * 10),
}


@pytest.mark.timeout(60)
@pytest.mark.parametrize("name", BOMBS)
def test_interpolations_that_multiply_are_refused(tmp_path, name):
    (tmp_path / "job.yaml").write_text(TASK + yaml.safe_dump(BOMBS[name], sort_keys=False))
    for source in (tmp_path / "job.yaml", BOMBS[name]):
        with pytest.raises(InputError, match=r"a\d+ expands to over [\d,]+ (values|characters)"):
            load_config(source)


@pytest.mark.timeout(60)
def test_overrides_and_extends_are_bounded_too(tmp_path):
    with pytest.raises(InputError, match=r"overrides:\n.* expands to over"):
        load_config("lm-tiny", [f"{key}={text}" for key, text in BOMBS["text"].items()])
    (tmp_path / "0.yaml").write_text(TASK)
    for n in range(1, 12):
        (tmp_path / f"{n}.yaml").write_text(f"extends: {[f'{n - 1}.yaml'] * 9}")
    with pytest.raises(InputError, match="extends leads to over 100 files"):
        load_config(tmp_path / "11.yaml")


def test_ordinary_interpolations_and_their_errors_stay():
    keys = {"sizes": {"small": [1, 2]}, "size": "small", "a": "${sizes.${size}}", "b": "${a[1]}-${.size}"}
    assert compose(keys, [])[0] == keys | {"a": [1, 2], "b": "2-small"}
    with pytest.raises(InputError, match="Recursive"):
        compose({"a": "${b}", "b": "${a}"}, [])


@pytest.mark.parametrize(
    ("number", "fix"), [("0100", "Write 100"), ("-010", "Write -10"), ("1:30", "base 60")]
)
def test_a_number_in_another_base_is_named(tmp_path, number, fix):
    (tmp_path / "job.yaml").write_text(text := f"{TASK}train: {{max_steps: {number}}}\n")
    with pytest.raises(InputError, match=rf"job\.yaml, line 2: {number} .*{fix}"):
        load_config(tmp_path / "job.yaml")
    with pytest.raises(InputError, match=f"line 2: {number} .*{fix}"):
        read_config(text, [])
    with pytest.raises(InputError, match=rf"task\.sizes: {number} .*{fix}"):
        compose("lm-tiny", [f"task.sizes=[{number}]"])


def test_numbers_that_are_what_they_seem_stay(tmp_path):
    (tmp_path / "job.yaml").write_text("a: [0, 07, 0.010, '0100', 0x10, 100, 1_000]")
    assert compose(tmp_path / "job.yaml", [])[0]["a"] == [0, 7, 0.01, "0100", 16, 100, 1000]
    assert load_config("lm-tiny", ["train.max_steps=0100"]).train.max_steps == 100
