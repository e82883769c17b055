"""What a release has stored opens, whole, with today's code. The reference is always the release's own."""

import json
import re
import shutil
from pathlib import Path

import pytest
import torch
from safetensors.torch import load_file

import raywake
import release_program as program
from harness import contents, train
from raywake.streaming import StreamingDataset
from release_program import RUNS, SHARDS, STEPS, STOP, TO_PREDICT
from releases import COMMAND, call

pytestmark = pytest.mark.slow  # the release first has to store its runs
TIMINGS = "train/steps_per_s", "train/samples_per_s", "train/data_wait", "train/prefetch_depth"
# Later keys whose default changes the results on a GPU, where these tests cannot see it. A run that was
# stored without such a key must resume with the value that does what its release did.
WITHOUT_THE_KEY = {".train.tf32": None}


@pytest.fixture(scope="module")
def stored(release, tmp_path_factory):
    release.run_script("store_with_release.py", folder := tmp_path_factory.mktemp("stored"))
    return folder


@pytest.fixture(autouse=True)
def _in_the_users_directory(stored, monkeypatch):
    monkeypatch.chdir(stored)
    monkeypatch.syspath_prepend(stored)  # Raywake would put it there, and leave it for later tests


@pytest.fixture
def output(cli):
    """What a command that must succeed prints."""

    def run(*arguments):
        status, printed, said = cli(*arguments)
        assert status == 0, said
        return printed

    return run


def read(path):
    return json.loads(Path(path).read_text("utf-8"))


def leaves(value, path=""):
    """Each plain value by its path, and each list's length."""
    if isinstance(value, dict):
        return {at: leaf for key in value for at, leaf in leaves(value[key], f"{path}.{key}").items()}
    if isinstance(value, list):
        return {f"{path}.length": len(value)} | leaves(dict(enumerate(value)), path)
    return {path: value}


def assert_holds(found, released, tolerance=0):
    """Today's mappings may have further keys."""
    found, released = leaves(found), leaves(released)
    assert released
    for path, value in released.items():
        expected = pytest.approx(value, rel=tolerance, abs=tolerance) if isinstance(value, float) else value
        assert found.get(path, "(missing)") == expected, path


def assert_same_tensors(file, released):
    torch.testing.assert_close(load_file(file), load_file(released), rtol=0, atol=0)


def assert_exports_as_released(output, run, name, folder):
    for file, options in program.exports(name).items():
        output("export", run, "-o", folder / file, *options)
        assert_same_tensors(folder / file, f"expected/{name}/{file}")


def assert_ends_as_released(output, run, name, folder):
    """Against the release's uninterrupted run: the settings, each step's metrics, and the weights."""
    found, released = json.loads(output("show", run, "--json")), read(f"expected/{name}/show-finished.json")
    del released["config"]["run"]["dir"]
    assert_holds(found["config"], released["config"])
    settings = leaves(found["config"])
    for key in WITHOUT_THE_KEY.keys() & settings.keys() - leaves(released["config"]).keys():
        assert settings[key] == WITHOUT_THE_KEY[key], key
    assert (found["status"], found["step"]) == ("finished", STEPS)
    rows = [{key: row[key] for key in row if key not in TIMINGS} for row in released["metrics"]]
    assert_holds(found["metrics"], rows, tolerance=1e-6)
    assert_exports_as_released(output, run, name, folder)


@pytest.mark.parametrize("name", RUNS)
def test_runs_show_what_the_release_showed(output, name):
    for kind, step in {"finished": STEPS, "stopped": STOP}.items():
        run = f"{kind}/{name}"
        assert_holds(json.loads(output("show", run, "--json")), read(f"expected/{name}/show-{kind}.json"))
        assert_holds(program.describe_run(run), read(f"expected/{name}/run-{kind}.json"))
        text = output("show", run)
        assert f"{kind} at step {step}" in text
        assert "Warning" not in text


@pytest.mark.parametrize("name", RUNS)
def test_runs_export_what_the_release_exported(output, tmp_path, name):
    assert_exports_as_released(output, f"finished/{name}", name, tmp_path)
    output("export", f"finished/{name}", "-o", folder := tmp_path / "folder")
    assert contents(folder).keys() >= contents(f"exports/{name}").keys()
    assert_same_tensors(folder / "model.safetensors", f"exports/{name}/model.safetensors")
    assert read(folder / "export.json").keys() >= read(f"exports/{name}/export.json").keys()


@pytest.mark.parametrize("name", RUNS)
def test_released_exports_score_and_predict_as_they_did(output, tmp_path, name):
    scores = json.loads(output("eval", f"exports/{name}", "--json"))
    assert_holds(scores, read(f"expected/{name}/scores.json"), tolerance=1e-6)
    if name in TO_PREDICT:
        files = tmp_path / "predictions.jsonl", Path(f"expected/{name}/predictions.jsonl")
        output("predict", f"exports/{name}", TO_PREDICT[name], "-o", files[0])
        found, released = ([*map(json.loads, file.read_bytes().splitlines())] for file in files)
        assert released
        assert_holds(found, released, tolerance=1e-5)


@pytest.mark.parametrize("name", RUNS)
def test_stopped_runs_end_as_the_releases_uninterrupted_ones(output, stored, tmp_path, name):
    task, workers, overrides = RUNS[name]
    run = shutil.copytree(f"stopped/{name}", tmp_path / "run")
    resumed = train(run, task, *overrides, f"workers.count={workers}", workers=workers, directory=stored)
    # A run that began again would end with the same weights, but with other timings.
    assert_holds(resumed.metrics[:STOP], read(f"expected/{name}/show-stopped.json")["metrics"])
    assert_ends_as_released(output, run, name, tmp_path)


def test_a_released_run_rolls_back_and_the_release_then_refuses_it(release, output, tmp_path):
    run = shutil.copytree("stopped/ddp", tmp_path / "run")
    output("rollback", run, "--skip", f"{STOP + 1}-{STOP + 2}")
    assert json.loads(output("show", run, "--json"))["skipped_batches"] == [[STOP + 1, STOP + 2]]
    with pytest.raises(AssertionError, match=r"has format version 2\. Upgrade"):
        call(*COMMAND, "show", run, env=release.environment)


@pytest.mark.parametrize("name", TO_PREDICT)
def test_the_same_command_leaves_a_finished_run_alone(cli, tmp_path, name):
    """A default or a ready config that has changed since must not count as a change to the run."""
    config, workers, overrides = RUNS[name]
    before = contents(run := shutil.copytree(f"finished/{name}", tmp_path / "run"))
    status, _, said = cli("train", config, *overrides, f"workers.count={workers}", f"run.dir={run}")
    assert status == 0, said
    assert "nothing to do" in said
    assert contents(run) == before


@pytest.mark.ray
def test_the_same_command_resumes_a_ready_config_with_its_stored_settings(output, tmp_path):
    config, _, overrides = RUNS["language_model"]
    run = shutil.copytree("stopped/language_model", tmp_path / "run")
    said = call(*COMMAND, "train", config, *overrides, f"run.dir={run}").stderr
    assert "changes from" not in said
    assert f"from step {STOP}" in said
    assert_ends_as_released(output, run, "language_model", tmp_path)


@pytest.mark.ray
def test_a_run_of_the_released_command_goes_on_with_the_releases_defaults(release, output, tmp_path):
    """It has all that Ray and the driver store, and its config does not say how many workers."""
    task, _, overrides = RUNS["ddp"]
    (config := tmp_path / "job.yaml").write_text(json.dumps({"task": {"name": task}}))
    command = *COMMAND, "train", config, *overrides, f"run.dir={tmp_path / 'run'}"
    said = call(*command, "train.max_steps=8", env=release.environment).stderr
    assert f"Raywake is at {release.site}" in said
    said = call(*command).stderr
    assert f"Raywake is at {raywake.__file__}" in said
    assert re.findall(r"(\S+) changes from", said) == ["train.max_steps"]
    assert "from step 8" in said
    assert_ends_as_released(output, tmp_path / "run", "ddp", tmp_path)


def plain(samples):
    return [sample | {"x": sample["x"].tolist()} for sample in samples]


@pytest.mark.parametrize("name", SHARDS)
def test_shards_give_the_samples_that_were_written(output, name):
    output("shard", "verify", f"shards/{name}")
    dataset = StreamingDataset(f"shards/{name}")
    assert plain(dataset) == plain(program.samples())
    assert (dataset.columns, dataset.metadata) == (program.COLUMNS, SHARDS[name].get("metadata", {}))


def test_shard_info_says_what_it_said(output):
    assert_holds(
        json.loads(output("shard", "info", "shards/zstd", "--json")), read("expected/shard-info.json")
    )


def test_a_cache_still_serves_shards_whose_source_has_gone():
    assert [file.name for file in Path("shards/cached").iterdir()] == ["index.json"]
    assert plain(StreamingDataset("shards/cached", "cache", retry_seconds=0)) == plain(program.samples())


def test_loaders_go_on_from_their_positions_with_the_releases_batches():
    positions, found = read("positions.json"), {}
    for name, loader in program.loaders().items():
        loader.load_state_dict(positions[name])
        found[name] = [[*map(program.ids, loader)] for _ in ("the rest of the epoch", "the next")]
    assert found == read("expected/batches.json")


def test_an_optimizer_and_an_ema_go_on_from_their_state():
    _, weights = program.own_loop(range(STOP, STEPS), torch.load("own-loop.pt"))
    torch.testing.assert_close(weights, torch.load("expected/own-loop.pt"), rtol=0, atol=0)
