"""The docs' examples, as they are written."""

from textwrap import indent

import pytest

from harness import blocks, train


def final_scores(folder, task):
    settings = "train.max_steps=300 train.batch_size=32 eval.every=300 checkpoint.every=null optim.lr=0.02"
    return train(folder / "run", task, *settings.split(), directory=folder).metrics[-1]


@pytest.mark.parametrize("page", ["docs/ema.md", "docs/data.md", "docs/shards.md"])
def test_library_examples_run(page, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    examples, names = blocks(page, "python"), {}
    assert examples
    for block in examples:
        exec(block, names if page == "docs/data.md" else {})


@pytest.mark.parametrize(
    ("page", "task"), [("README.md", "my_module:MyTask"), ("docs/tasks.md", "classify:Signs")]
)
def test_example_tasks_learn(tmp_path, page, task):
    (tmp_path / f"{task.partition(':')[0]}.py").write_text(blocks(page, "python")[0])
    assert final_scores(tmp_path, task)["test/ema/loss"] < 0.2


def test_the_model_on_the_meta_device_trains(tmp_path):
    methods = indent(blocks("docs/scaling.md", "python")[0], "    ")
    (tmp_path / "on_meta.py").write_text(f"""{blocks("README.md", "python")[0]}

class MyModel(torch.nn.Module):
    def __init__(self):
        super().__init__()
        self.layers = torch.nn.Sequential(torch.nn.Linear(8, 8), torch.nn.Linear(8, 1))

    def forward(self, x):
        return self.layers(x)

class Large(MyTask):
{methods}""")
    assert final_scores(tmp_path, "on_meta:Large")["test/ema/loss"] < 0.2


def test_the_fragments_for_a_counted_loss_and_a_summed_metric_work(tmp_path):
    whole, loss, metric = blocks("docs/tasks.md", "python")[:3]
    (tmp_path / "fragments.py").write_text(f"""{whole}

class Counted(Signs):
    def loss(self, model, batch):
        logits, targets = model(batch["x"]), batch["y"]
{indent(loss, "        ")}
{indent(metric, "    ")}""")
    assert final_scores(tmp_path, "fragments:Counted")["test/ema/f1"] > 0.9
