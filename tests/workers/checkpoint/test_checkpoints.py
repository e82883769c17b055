"""What a checkpoint holds, and its format."""

import functools
import hashlib
import json
from pathlib import Path

import numpy as np
import pytest
import torch
from pyarrow import fs
from safetensors.torch import load, save

import tasks
from harness import assert_same_weights, column, train, weights
from raywake import InputError, RaywakeError
from raywake.checkpoint import save_load
from raywake.checkpoint.manifest import list_checkpoints
from raywake.checkpoint.serialization import encode
from raywake.checkpoint.state_tree import pack, unpack
from raywake.storage.metrics_log import SEGMENT_ROWS, HistoryWriter, read_history
from raywake.storage.path import StoragePath
from raywake_service import Run


def test_a_checkpoint_is_safetensors_and_json_with_a_manifest(tmp_path):
    run = train(tmp_path, "Noisy", workers=2)
    folder = Path(run.checkpoint("last").path)
    manifest = json.loads((folder / "manifest.json").read_text())
    assert (manifest["version"], manifest["step"]) == (3, 6)
    assert manifest["metrics"]["val/ema/loss"] == column(run, "val/ema/loss")[6]
    stored = {path.name: path.read_bytes() for path in folder.iterdir() if path.name != "manifest.json"}
    assert set(stored) == {"model.safetensors", "model-EMA.safetensors", "state.safetensors", "state.json"}
    for name, data in stored.items():
        assert manifest["files"][name] == {"bytes": len(data), "sha256": hashlib.sha256(data).hexdigest()}
    for name in ("base", "ema"):
        tasks.Noisy().build_model().load_state_dict(weights(run, name), strict=True)


def test_a_newer_format_is_refused(tmp_path):
    manifest = Path(train(tmp_path, "Regression").checkpoint().path, "manifest.json")
    manifest.write_text(json.dumps(json.loads(manifest.read_text()) | {"version": 99}))
    with pytest.raises(InputError, match=r"version 99\. Upgrade"):
        Run(tmp_path)


def test_state_survives_json_and_nothing_is_pickled():
    state = {1: (torch.ones(2), [None, -float("inf")]), "$tensor": {"a": np.arange(3)}}
    tensors = {}
    back = unpack(json.loads(json.dumps(pack(state, tensors), allow_nan=False)), tensors)
    assert repr(back) == repr(state)
    with pytest.raises(RaywakeError, match="no pickles"):
        pack({"a": object()}, {})


def test_storage_that_is_not_a_local_path(tmp_path):
    remote = StoragePath(fs.SubTreeFileSystem(str(tmp_path), fs.LocalFileSystem()), "run", "store://")
    for name in ("metrics", "checkpoints/one"):
        (tmp_path / "run" / name).mkdir(parents=True)  # an object store needs no directories
    contents = save_load.CheckpointState({"base": {"w": torch.ones(3)}}, {"part": {"n": 1}})
    save_load.save(remote / "checkpoints/one", 1, {}, contents)
    (found,) = list_checkpoints(remote)
    assert found.path == "store://run/checkpoints/one"
    torch.testing.assert_close(vars(save_load.load(found)), vars(contents))

    first = HistoryWriter(remote, 0)
    for step in range(1, SEGMENT_ROWS + 20):
        first.add({"step": step, "attempt": 1})
    first.flush()
    second = HistoryWriter(remote, SEGMENT_ROWS + 5)
    second.add({"step": SEGMENT_ROWS + 6, "attempt": 2})
    second.flush()
    assert [row["attempt"] for row in read_history(remote)] == [1] * (SEGMENT_ROWS + 5) + [2]


def test_our_safetensors_files_are_the_librarys():
    base = torch.arange(24).view(2, 3, 4)
    kinds = torch.float64, torch.bfloat16, torch.bool, torch.int16, torch.uint8, torch.complex64
    tensors = {str(kind): base.to(kind) for kind in (*kinds, torch.float8_e4m3fn)}
    tensors |= {"scalar": torch.tensor(3.0), "naïve/turned": base.permute(2, 0, 1), "one": base[:1, 0, 0]}
    tensors |= {"expanded": torch.ones(1).expand(3), "conjugate": torch.tensor([1j]).conj()}
    ours = b"".join(encode(tensors))
    plain = {name: tensor.resolve_conj().clone().contiguous() for name, tensor in tensors.items()}
    torch.testing.assert_close(load(ours), load(save(plain)), rtol=0, atol=0)
    assert int.from_bytes(ours[:8], "little") % 8 == 0


def test_a_run_with_only_the_required_fields_of_version_1_resumes(tmp_path):
    def drop(path, *routes):
        record = json.loads(path.read_text())
        for *way, last in (route.split(".") for route in routes):
            del functools.reduce(dict.get, way, record)[last]
        path.write_text(json.dumps(record))

    straight = train(tmp_path / "straight", "Noisy", "train.precision=fp16")
    folder = Path(train(tmp_path / "run", "Noisy", "train.precision=fp16", stop_at=2).checkpoint().path)
    drop(folder / "state.json", "components.optimizer.name", "components.scaler.initial")
    drop(folder / "manifest.json", "name", "sha256")
    manifest, state = json.loads((folder / "manifest.json").read_text()), (folder / "state.json").read_bytes()
    manifest["files"]["state.json"] = {"bytes": len(state), "sha256": hashlib.sha256(state).hexdigest()}
    (folder / "manifest.json").write_text(json.dumps(manifest))
    keys = "init", "run.retry_seconds", "checkpoint.name", "checkpoint.final", "ema.restart_if_missing"
    drop(tmp_path / "run/run.json", *(f"config.{key}" for key in keys))
    resumed = train(tmp_path / "run", "Noisy", "train.precision=fp16")
    assert "Resuming from step 2" in resumed.notes
    assert_same_weights(straight, resumed)
