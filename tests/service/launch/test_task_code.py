"""Tasks that are passed as classes, and task files that are edited while Python runs."""

import importlib
import os
import subprocess
import sys
import threading
import uuid

import pytest
import torch

import raywake
import raywake_service
import tasks
from harness import SUPPORT, assert_same_weights, column, config_for, train
from raywake.source_code import SourceCode
from raywake_service import Run

TASK = """
import tasks
from {name}_middle import OFFSET

class Offset(tasks.{base}):
    def loss(self, model, batch):
        self.context.log("offset", OFFSET)
        return super().loss(model, batch)
"""


class Project:
    """A task that gets a constant from another file, through a third."""

    def __init__(self, folder, base="Regression"):
        self.folder, self.name, self.runs = folder, f"project_{uuid.uuid4().hex}", 0
        (folder / f"{self.name}.py").write_text(TASK.format(name=self.name, base=base))
        (folder / f"{self.name}_middle.py").write_text(f"from {self.name}_values import OFFSET")
        self.edit(1)

    def edit(self, offset):
        (self.folder / f"{self.name}_values.py").write_text(f"OFFSET = {offset}")

    def offsets(self, count=0, task=None):
        """What a new run's loss sees."""
        self.runs += 1
        keys = config_for(self.folder / f"run-{self.runs}", f"{self.name}:Offset")
        run = raywake_service.train(keys, [f"workers.count={count}"], task=task)
        return set(column(run, "train/offset").values())


@pytest.fixture
def project(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    monkeypatch.syspath_prepend(tmp_path)
    monkeypatch.setattr(sys, "dont_write_bytecode", False)  # stale bytecode is one way to run old code
    return Project(tmp_path)


@pytest.mark.parametrize("as_class", [False, True])
def test_an_edit_between_two_calls_is_imported(project, capfd, as_class):
    task = importlib.import_module(project.name).Offset if as_class else None
    assert project.offsets(task=task) == {1}
    project.edit(2)
    assert project.offsets(task=task) == {2}
    assert f"after an edit of {project.folder}/{project.name}_values.py" in capfd.readouterr().err
    assert project.offsets(task=task) == {2}
    assert "after an edit" not in capfd.readouterr().err


def test_an_edit_that_cannot_be_imported_is_never_replaced_by_the_old_code(project):
    assert project.offsets() == {1}
    project.edit("1 / 0")
    for _ in range(2):
        with pytest.raises(ZeroDivisionError):
            project.offsets()
    project.edit(3)
    assert project.offsets() == {3}
    assert importlib.reload(sys.modules[project.name]).OFFSET == 3


def test_a_new_task_can_use_what_an_edit_has_added_to_an_imported_file(project):
    assert project.offsets() == {1}
    project.edit("1; ADDED = 5")
    text = TASK.format(name=project.name, base="Regression")
    project.name += "_second"
    (project.folder / f"{project.name}.py").write_text(
        text.replace("_middle import", "_values import ADDED as")
    )
    assert project.offsets() == {5}


def test_a_class_that_cannot_be_imported_again_is_refused_after_an_edit(project):
    base = importlib.import_module(project.name).Offset
    task = type("Typed", (base,), {"__module__": "__main__"})
    assert project.offsets(task=task) == {1}
    project.edit(2)
    with pytest.raises(raywake.InputError, match=r"Typed uses .*_values.py, edited since"):
        project.offsets(task=task)
    assert not (project.folder / "run-2").exists()


def test_a_resume_names_the_code_that_has_changed(project, capfd):
    def resume(stop_at):
        train(project.folder / "run", f"{project.name}:Offset", stop_at=stop_at, directory=project.folder)
        return capfd.readouterr().err

    assert "code has changed" not in resume(1) + resume(1)
    project.edit(2)
    assert f"code has changed since this run last trained: {project.name}_values." in resume(1)
    assert "code has changed" not in resume(None)
    project.edit(3)
    assert "nothing to do.\nWarning: The task's code has changed" in resume(None)
    raywake_service.load(project.folder / "run")
    assert "The model is built by the new code" in capfd.readouterr().err


def test_a_module_that_a_function_will_import_counts_as_the_tasks_code(project):
    (project.folder / f"{project.name}_middle.py").write_text(
        f"OFFSET = 0\ndef later(): import {project.name}_values"
    )
    task = importlib.import_module(project.name).Offset
    before = SourceCode(task).digests()
    project.edit(2)
    assert {name for name, _ in SourceCode(task).digests().items() - before.items()} == {
        f"{project.name}_values"
    }


def test_a_run_of_a_scripts_class_goes_on_with_that_class_in_a_module(tmp_path):
    typed = type("Noisy", (tasks.Noisy,), {"__module__": "__main__"})
    keys = config_for(tmp_path / "run", "Noisy")
    raywake_service.train(keys, ["workers.count=0", "workers.threads=1", "train.max_steps=3"], task=typed)
    with pytest.raises(raywake.InputError, match="Pass task=Noisy"):
        raywake_service.load(tmp_path / "run")
    assert_same_weights(train(tmp_path / "run", "Noisy"), train(tmp_path / "straight", "Noisy"))


@pytest.mark.parametrize("task", [tasks.Regression(), torch.nn.Linear, "tasks:Regression"])
def test_what_is_no_task_class_is_refused(tmp_path, task):
    with pytest.raises(raywake.InputError, match="is not a subclass of"):
        raywake_service.train(config_for(tmp_path, "Regression"), task=task)


def test_a_class_that_cannot_be_pickled_is_refused_before_anything_is_written(tmp_path):
    lock = threading.Lock()

    class Locked(tasks.Regression):
        def loss(self, model, batch):
            with lock:
                return super().loss(model, batch)

    with pytest.raises(raywake.InputError, match=r"Locked cannot be sent to the workers.*lock"):
        raywake_service.train(config_for(tmp_path / "run", "Regression"), ["workers.count=1"], task=Locked)
    assert not (tmp_path / "run").exists()


@pytest.mark.ray
@pytest.mark.quick
def test_a_script_trains_its_own_class_on_two_workers_of_a_private_ray(tmp_path):
    """The quick tier's one run on Ray. The script is not in the current directory, nor is its helper."""
    (tmp_path / "code").mkdir()
    (tmp_path / "code/helper.py").write_text("def same(value):\n    return value")
    (tmp_path / "code/script.py").write_text(f"""
import pydantic, raywake_service, tasks, torch
from helper import same

SCALE = 1.0

class Mine(tasks.Noisy):
    class Config(tasks.Noisy.Config):
        scale: float = 0.0

    def loss(self, model, batch):
        return same(super().loss(model, batch)) * SCALE * self.config.scale

keys = ["workers.count=2", "workers.threads=1", "task.scale=1"]
run = raywake_service.train({config_for(tmp_path / "run", "Noisy")}, keys, task=Mine)
print(type(raywake_service.load(run.path, task=Mine)).__name__)
""")
    variables = os.environ | {"PYTHONPATH": str(SUPPORT)}
    out = subprocess.check_output([sys.executable, "code/script.py"], cwd=tmp_path, env=variables, text=True)
    assert out == "Sequential\n"
    assert_same_weights(Run(tmp_path / "run"), train(tmp_path / "gloo", "Noisy", workers=2))


@pytest.mark.ray
def test_ray_workers_run_the_edited_code(cluster, project):
    assert project.offsets(count=1) == {1}
    project.edit(2)
    assert project.offsets(count=1) == {2}


@pytest.mark.ray
def test_an_edit_is_refused_while_ray_data_has_the_old_code(cluster, project):
    project = Project(project.folder, base="FromRay")
    assert project.offsets() == {1}
    project.edit(2)
    for _ in range(2):
        with pytest.raises(raywake.InputError, match=r"still have the old code of .*_values"):
            project.offsets()
