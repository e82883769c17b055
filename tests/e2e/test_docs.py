"""The docs' examples, as they are written."""

from textwrap import indent

import pytest
import yaml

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


def test_the_fragments_for_teachers_phases_and_controls_work(tmp_path):
    (teacher, gan), (controls,) = blocks("docs/methods.md", "python"), blocks("docs/controls.md", "python")
    (tmp_path / "methods.py").write_text(f"""{blocks("docs/tasks.md", "python")[0]}

class Controlled(Signs):
{indent(controls, "    ")}

class Taught(Signs):
    metric_names, evaluate = (), raywake.Task.evaluate

    def dataset(self, split):
        return torch.randn(64, 2)

{indent(teacher, "    ")}

class Gan(Taught):
    def build_model(self):
        return nn.ModuleDict({{"generator": nn.Linear(2, 2), "critic": nn.Linear(2, 1)}})

{indent(gan, "    ")}""")

    def run(name, *keys):
        return train(tmp_path / name, f"methods:{name}", *keys, directory=tmp_path)

    schedule, phases, _ = (yaml.safe_load(text) for text in blocks("docs/methods.md", "yaml"))
    assert run("Controlled", "train.max_steps=300", "eval.every=20").stop_reason == "accurate enough"
    assert run("Taught", f"ema={schedule['ema']}").metrics[-1]["test/base/loss"] > 0
    assert "train/critic/loss" in run("Gan", *(f"{key}={item}" for key, item in phases.items())).metrics[0]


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
