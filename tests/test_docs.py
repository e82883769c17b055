"""The docs' examples, as they are written."""

import re

import pytest

from harness import REPOSITORY, train


def python_blocks(page):
    return re.findall(r"```python\n(.*?)```", (REPOSITORY / page).read_text(), re.DOTALL)


@pytest.mark.parametrize("page", ["docs/ema.md", "docs/data.md", "docs/shards.md"])
def test_library_examples_run(page, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    blocks, names = python_blocks(page), {}
    assert blocks
    for block in blocks:
        exec(block, names if page == "docs/data.md" else {})


@pytest.mark.parametrize(
    ("page", "task"), [("README.md", "my_module:MyTask"), ("docs/tasks.md", "classify:Signs")]
)
def test_example_tasks_learn(tmp_path, page, task):
    (tmp_path / f"{task.partition(':')[0]}.py").write_text(python_blocks(page)[0])
    settings = (
        "train.max_steps=300",
        "train.batch_size=32",
        "eval.every=300",
        "checkpoint.every=null",
        "optim.lr=0.02",
    )
    run = train(tmp_path / "run", task, *settings, directory=tmp_path)
    assert run.metrics[-1]["test/ema/loss"] < 0.2
