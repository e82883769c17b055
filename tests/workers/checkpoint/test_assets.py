"""Assets that were edited, cut or lost, in a run and in an export."""

import hashlib
import json
import shutil

import pytest

from harness import contents, make_job, train
from raywake import InputError
from raywake.checkpoint.assets import fetch_assets, store_assets
from raywake.storage.path import StoragePath
from raywake.training import preflight

MANIFEST = "assets-manifest.json"
DAMAGE = {
    "edited": (lambda path: path.write_text("3.5"), "does not match its hash"),
    "cut": (lambda path: path.write_text("2"), "does not match its hash"),
    "missing": (lambda path: path.unlink(), "is missing"),
    "no folder": (lambda path: shutil.rmtree(path.parent), "is missing"),
}


@pytest.fixture
def run(tmp_path):
    train(tmp_path / "run", "Prepared", f"task.file={tmp_path / 'calls'}", "train.max_steps=3")
    return tmp_path / "run"


@pytest.mark.parametrize("kind", DAMAGE)
def test_a_damaged_asset_is_named(cli, run, tmp_path, kind):
    damage, problem = DAMAGE[kind]
    export = tmp_path / "export"
    assert cli("export", run, "-o", export)[0] == 0
    before = contents(export)
    damage(run / "assets/scale.json")
    message = f"{run}/assets/scale.json {problem}"
    with pytest.raises(InputError, match=message):  # what the driver does before it starts workers
        preflight.ray_datasets(make_job(run, "Prepared"), tmp_path / "fetched", 1, print)
    for arguments in (["eval", run], ["export", run, "-o", export]):
        status, _, err = cli(*arguments)
        assert (status, message in err) == (2, True)
    assert contents(export) == before
    assert cli("export", run, "-o", tmp_path / "weights.safetensors")[0] == 0

    damage(export / "assets/scale.json")
    status, _, err = cli("eval", export)
    assert (status, f"{export}/assets/scale.json {problem}" in err) == (2, True)


def test_what_has_no_manifest_still_opens(cli, run, tmp_path):
    export, scores = tmp_path / "export", cli("eval", run, "--weights", "ema")[1]
    (run / MANIFEST).unlink()
    assert cli("export", run, "-o", export)[0] == 0
    record = json.loads((export / MANIFEST).read_text())
    assert (record["format"], record["version"]) == ("raywake.assets", 1)
    assert record["files"] == {"scale.json": {"bytes": 3, "sha256": hashlib.sha256(b"2.5").hexdigest()}}
    assert train(run, "Prepared", f"task.file={tmp_path / 'calls'}").checkpoint("last").step == 6

    (export / MANIFEST).unlink()
    assert cli("eval", export)[:2] == (0, scores)
    (export / "assets/scale.json").unlink()
    assert f"{export}/assets/scale.json is missing" in cli("eval", export)[2]


@pytest.fixture
def stored(tmp_path):
    (tmp_path / "made/deep").mkdir(parents=True)
    (tmp_path / "made/deep/é.txt").write_text("a")
    (tmp_path / "made/empty").touch()
    store_assets(StoragePath.at(tmp_path / "home"), tmp_path / "made")
    return tmp_path / "home"


def test_the_task_gets_what_it_saved_and_nothing_else(stored, tmp_path):
    (stored / "assets/added_tokens.json").write_text("{}")
    fetch_assets(StoragePath.at(stored), tmp_path / "got")
    assert contents(tmp_path / "got") == contents(tmp_path / "made")


@pytest.mark.parametrize(
    ("change", "problem"),
    [
        ({"files": {}}, "does not match its hash"),
        ({"files": None}, "does not match its hash"),
        ({"version": 2}, "has format version 2"),
        ({"format": "other"}, "is not a raywake.assets file"),
    ],
)
def test_a_changed_manifest_is_named(stored, tmp_path, change, problem):
    (stored / MANIFEST).write_text(json.dumps(json.loads((stored / MANIFEST).read_text()) | change))
    with pytest.raises(InputError, match=f"{MANIFEST} {problem}"):
        fetch_assets(StoragePath.at(stored), tmp_path / "got")
