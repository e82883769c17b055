"""The real W&B client, offline: what `wandb sync` would send."""

import json
import os
from importlib.util import find_spec

import pytest

from harness import train
from raywake_service.launch import tracking
from tracked import KEYS, SECRET, TASK, comparable, killed_after, pictures, points, until

pytestmark = pytest.mark.slow
FILE_HEADER, PIECE_HEADER, BLOCK = 7, 7, 32768
WHOLE, LAST = 1, 4


@pytest.fixture(autouse=True)
def _offline(need, tmp_path, monkeypatch):
    need(find_spec("wandb"), "needs wandb")
    for name in [name for name in os.environ if name.startswith("WANDB_")]:
        monkeypatch.delenv(name)
    monkeypatch.setenv("WANDB_MODE", "offline")
    for name in ("DIR", "CACHE_DIR", "CONFIG_DIR", "DATA_DIR"):
        monkeypatch.setenv(f"WANDB_{name}", str(tmp_path))
    monkeypatch.setattr(tracking, "LAST_SECONDS", 240)  # for a busy machine


def records(file):
    """The file is a LevelDB log: blocks of pieces, each with a checksum, a length and a kind."""
    from wandb.proto.wandb_internal_pb2 import Record

    data, at, record = file.read_bytes(), FILE_HEADER, b""
    while at < len(data):
        if (room := BLOCK - at % BLOCK) < PIECE_HEADER:
            at += room
            continue
        start, kind = at + PIECE_HEADER, data[at + 6]
        at = start + int.from_bytes(data[at + 4 : at + 6], "little")
        record += data[start:at]
        if kind in (WHOLE, LAST):
            yield Record.FromString(record)
            record = b""


def plain(items):
    return {item.key or " ".join(item.nested_key): json.loads(item.value_json) for item in items}


def test_one_folder_holds_the_whole_run_after_a_kill_and_a_resume(tmp_path):
    folder, record = tmp_path / "run", tmp_path / "run/trackers/wandb.sink.json"
    with killed_after(5, folder, "log.sinks=wandb"):
        until(lambda: record.exists() and json.loads(record.read_text())["sent"])
    run_id = json.loads(record.read_text())["run_id"]
    (stranger := tmp_path / "wandb/offline-run-20250101_000000-another").mkdir()
    run = train(folder, TASK, *KEYS, "log.sinks=wandb")

    (copy,) = set(tmp_path.glob("wandb/offline-run-*")) - {stranger}
    found = list(records(copy / f"run-{run_id}.wandb"))
    rows = [plain(item.history.item) for item in found if item.HasField("history")]
    logged = [(name, row["step"], value) for row in rows for name, value in row.items()]
    metrics = [item for item in logged if "/" in item[0] and not item[0].partition(" ")[0].endswith("/step")]
    assert comparable(metrics) == points(run)
    images = [(name.split()[0], step, file) for name, step, file in logged if name.endswith("/step path")]
    assert sorted((name, step) for name, step, _ in images) == pictures(run)
    assert all((copy / "files" / file).exists() for *_, file in images)

    start = next(item.run for item in found if item.HasField("run"))
    assert (start.display_name, plain(start.config.update)["optim"]["lr"]) == ("run", 0.01)
    summary = plain(update for item in found for update in item.summary.update)
    assert (summary["raywake/status"], summary["raywake/best_step"]) == ("finished", run.best_step)
    assert [item.exit.exit_code for item in found if item.HasField("exit")] == [0]
    assert (SECRET in str(found), stranger.exists()) == (False, True)
