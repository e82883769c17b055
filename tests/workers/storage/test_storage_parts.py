"""The parts of storage that need no server: URIs, the retry clock, logs, and work shared between ranks."""

import threading
import time
from types import SimpleNamespace

import pytest
import torch
from pyarrow import fs

from harness import make_job, on_ranks, train
from raywake.checkpoint import shared_work
from raywake.checkpoint.manifest import Checkpoint
from raywake.checkpoint.scan import VERIFIED_BEFORE_PRUNING, CheckpointScan
from raywake.distributed import Ranks, collectives_begun
from raywake.errors import StorageError
from raywake.storage import log_parts, retry
from raywake.storage.path import StoragePath
from raywake.storage.retry import RetryPolicy
from raywake.streaming import ShardWriter, StreamingDataset, remote
from stores import NOWHERE

SIGNED = "sv=1&sig=a%2Bb"


@pytest.mark.parametrize(
    ("root", "options", "name"),
    [
        ("s3://key:secret@bucket", f"region=eu-west-1&endpoint_override={NOWHERE}", "s3://bucket"),
        ("gs://anonymous@bucket", f"endpoint_override={NOWHERE}", "gs://bucket"),
        *((root, SIGNED, root) for root in ("abfs://box@account.dfs.core.windows.net", "abfs://account@box")),
        *(
            (root, SIGNED, root)
            for root in ("abfss://account.blob.core.windows.net/box", f"abfs://a@{NOWHERE}/box")
        ),
    ],
    ids=["s3", "gcs", "azure-dfs", "azure-short", "azure-blob", "azurite"],
)
def test_a_uri_survives_as_text_and_a_name_can_be_added_to_it(root, options, name):
    """No request is made."""
    folder = StoragePath.at(f"{root}/a run/?{options}")
    assert (folder / "b").uri == f"{root}/a run/b?{options}#"
    assert str(folder / "b") == f"{name}/a run/b"
    joined = StoragePath.at(f"{folder.uri}/b/c")
    assert (joined.uri, joined.path) == ((folder / "b/c").uri, f"{folder.path}/b/c")
    assert "secret" not in joined.address
    assert "sig=" not in joined.address


def test_an_s3_option_that_pyarrow_cannot_copy_is_given_to_it_again(monkeypatch):
    folder = StoragePath.at(f"s3://bucket/run?endpoint_override={NOWHERE}&tls_verify_certificates=false")
    opened, files = [], SimpleNamespace(from_uri=lambda uri: (opened.append(uri), ""))
    monkeypatch.setattr(fs, "FileSystem", files)
    folder.store.connect(60)
    assert opened == [f"s3://bucket?endpoint_override={NOWHERE}&tls_verify_certificates=false"]


@pytest.fixture
def clock(monkeypatch):
    """The time of `RetryPolicy`, which passes only in `sleep`."""
    clock = SimpleNamespace(now=0.0, monotonic=lambda: clock.now)
    clock.sleep = lambda seconds: setattr(clock, "now", clock.now + seconds)
    monkeypatch.setattr(retry, "time", clock)
    return clock


def transfer(policy, clock, faults):
    """Takes ten minutes, and fails at its end so many times."""
    tries = []

    def minutes():
        for _ in range(10):
            clock.sleep(60)
            yield

    def send():
        tries.append(list(policy.moving(minutes())))
        if len(tries) <= faults:
            raise OSError("AWS Error SLOW_DOWN")

    policy.attempt(send, "write a")
    return len(tries)


def test_the_time_in_which_a_transfer_moves_does_not_count_as_failing(clock):
    assert transfer(RetryPolicy(120), clock, faults=3) == 4


def test_a_transfer_that_always_fails_at_its_end_is_given_up(clock):
    with pytest.raises(StorageError, match="has been failing"):
        transfer(RetryPolicy(120), clock, faults=retry.RESTARTS + 1)


def test_even_a_brief_wait_outlasts_the_lease_that_a_killed_delete_leaves_on_azure(clock):
    def delete():
        if clock.now < 15:
            raise OSError("Failed to acquire a lease on a blob. Azure Error: [LeaseAlreadyPresent] 409")

    RetryPolicy().attempt(delete, "delete a")


def test_an_index_and_a_tasks_files_are_waited_for_as_long_as_the_run_says(tmp_path, clock, monkeypatch):
    with ShardWriter(tmp_path / "shards", columns={"id": "int"}) as writer:
        writer.write({"id": 1})
    opened = remote.FolderRemote.open

    def throttled(self, name):
        if clock.now < 60:
            raise OSError("AWS Error SLOW_DOWN")
        return opened(self, name)

    monkeypatch.setattr(remote.FolderRemote, "open", throttled)
    with make_job(tmp_path / "run", "Regression", "run.retry_seconds=90").task_environment():
        assert len(StreamingDataset(tmp_path / "shards")) == 1
        assert StoragePath.at(tmp_path).retry.seconds == 90


def test_a_growing_log_is_stored_whole_and_each_upload_stays_small(tmp_path, monkeypatch):
    monkeypatch.setattr(log_parts, "PART_BYTES", 100)
    folder, source, sizes, write = (
        StoragePath.at(tmp_path / "logs"),
        tmp_path / "1.log",
        [],
        StoragePath.write,
    )
    monkeypatch.setattr(StoragePath, "write", lambda *given: (sizes.append(len(given[2])), write(*given)))
    uploader, text = log_parts.LogUploader(source), b""
    for number in range(60):
        source.write_bytes(text := text + f"línea {number}\n".encode())
        uploader.flush(folder)
        uploader.flush(folder)
        ((name, parts),) = log_parts.logs_in(folder).items()
        assert (name, log_parts.read_end(folder, parts, 10**6)) == ("1.log", text)
        assert log_parts.read_end(folder, parts, 150) == text[-150:]
    assert len(sizes) == 60
    assert max(sizes) < 110


def share_a_long_job():
    shared_work.MEET_SECONDS, ranks = 0.01, Ranks(torch.device("cpu"))

    def until_the_ranks_have_met_often():
        begun, give_up = collectives_begun(), time.monotonic() + 60
        while collectives_begun() < begun + 5 and time.monotonic() < give_up:
            threading.Event().wait(0.01)
        return collectives_begun() >= begun + 5

    return shared_work.share(ranks, [until_the_ranks_have_met_often, *[lambda: ranks.rank] * 4])


def test_files_are_dealt_over_the_ranks_and_a_long_one_does_not_look_like_a_stall():
    assert on_ranks(3, share_a_long_job) == [[True, 1, 2, 0, 1]] * 3


def test_pruning_at_a_start_verifies_a_bounded_number_of_checkpoints(tmp_path, monkeypatch):
    settings = "checkpoint={every: 1, keep: null, monitor: null}", "eval.every=null", "train.max_steps=12"
    train(tmp_path, "Regression", *settings)
    job, verified = make_job(tmp_path, "Regression", *settings, "checkpoint.keep=11"), []
    monkeypatch.setattr(Checkpoint, "verify_own_files", lambda self: verified.append(self.step))
    assert [item.step for item in CheckpointScan(job.run, job.config).to_prune()] == [1]
    assert verified == list(range(12, 12 - VERIFIED_BEFORE_PRUNING, -1))
