"""Object stores that are slow, throttle, refuse credentials or break off a transfer."""

import itertools
import pickle
import threading
from collections import Counter
from concurrent.futures import ProcessPoolExecutor
from dataclasses import replace

import pytest

from gateway import DROP, never
from harness import PROCESSES, steps, train
from raywake import InputError, RaywakeError
from raywake.errors import StorageError
from raywake.storage import object_store
from raywake.storage.path import StoragePath
from raywake.storage.retry import RetryPolicy, retrying_for
from raywake.storage.transfer import COPY_BYTES
from stores import azure_account_options, azure_options

LARGE = bytes(range(251)) * 140_000  # four parts, and five ranges


def patient(location, seconds=60):
    with retrying_for(seconds):
        return StoragePath.at(location)


def first(count, fault, applies=lambda method, path: True):
    """Fails the first `count` of the requests that it applies to."""
    seen = itertools.count()
    return lambda method, path: applies(method, path) and next(seen) < count and fault


def test_a_large_file_arrives_whole_and_a_fault_repeats_only_one_request(bucket):
    def is_a_later_part(method, path):
        if "upload_id" in path:  # Google's parts have no number
            return method == "PUT" and sum("upload_id" in seen for _, seen in bucket.requests) > 1
        return "partNumber=3" in path or "blockid=MDAwMDIt" in path

    folder = patient(bucket.at("folder"))
    bucket.fails = first(3 if bucket.uri.startswith("s3") else 1, True, is_a_later_part)
    folder.write("large", LARGE[:5], memoryview(LARGE)[5:])
    assert not bucket.fails("PUT", "partNumber=3 blockid=MDAwMDIt"), "the faults were not used up"
    begun = [path for method, path in bucket.requests if method == "POST" and "uploadId" not in path]
    parts = Counter(path for _, path in bucket.requests if "blockid=MDAwMDAt" in path)
    assert len(begun) + parts.total() == 1
    assert folder.read("large") == LARGE


def test_a_large_file_is_read_over_several_connections_and_a_range_is_retried_alone(s3):
    (folder := patient(s3.uri)).write("large", LARGE)
    ranges, together = itertools.count(), threading.Barrier(4, timeout=60)

    def fails(method, path):
        number = next(ranges) if method == "GET" else -1
        if 1 <= number <= 4:
            together.wait()
        return 4 <= number < 8 and (400, "RequestTimeoutOfTheTests")

    s3.fails = fails
    assert folder.read("large") == LARGE
    assert not together.broken
    assert next(ranges) == -(-len(LARGE) // COPY_BYTES) + 4


def test_a_store_that_is_slow_to_complete_an_upload_is_waited_for(s3, monkeypatch):
    monkeypatch.setattr(object_store, "SILENT_SECONDS", 1)
    completions = []

    def delays(method, path):
        if method == "POST" and "uploadId" in path:
            completions.append(path)
            threading.Event().wait(11)  # curl takes some 9 s to notice a limit of 1 s or 3 s

    s3.fails = delays
    patient(s3.uri, 0).write("large", LARGE[: 2 * COPY_BYTES])
    assert len(completions) == 1


def test_a_run_outlasts_throttling_a_dropped_connection_and_a_refusal_that_passes(bucket):
    faults = {
        "step-00000003/model-EMA": first(4 if bucket.uri.startswith("s3") else 1, (429, "SlowDown")),
        "step-00000006/model-EMA": first(1, DROP),
        "step-00000006/state.json": first(2, (403, "AccessDenied")),
    }

    def fails(method, path):
        path = path.replace("/.", "/")
        return method != "GET" and any_of(
            fault(method, path) for name, fault in faults.items() if name in path
        )

    bucket.fails = fails
    run = train(bucket.at("run"), "Regression")
    assert not any(fault("PUT", "") for fault in faults.values()), "the faults were not used up"
    assert steps(run) == [3, 6]
    for checkpoint in run.checkpoints:
        checkpoint.verify()


def any_of(values):
    return next(filter(None, values), False)


def test_credentials_that_have_expired_are_named(bucket):
    expired = {"s3": (400, "ExpiredToken"), "gs": (401, ""), "ab": (403, "AuthenticationFailed")}
    (folder := patient(bucket.at("folder"), 0.3)).write("a", b"a")
    bucket.fails = lambda method, path: expired[bucket.uri[:2]]
    with pytest.raises(InputError, match=r"^Cannot read \S+/a: the store has refused it for .* not expired"):
        folder.read("a")
    with pytest.raises(InputError, match=r"^Cannot write \S+/a\. Check .* not expired"):
        pickle.loads(pickle.dumps(folder)).write("a", b"b")  # a new process is told at once


def test_azures_own_refusal_of_an_old_signature_is_named(bucket_on):
    folder = StoragePath.at(f"{bucket_on('azure').uri}?{azure_options('2001-01-01T00:00:00Z')}")
    with pytest.raises(InputError, match="not expired"):
        folder.entries()


def test_a_run_whose_credentials_expire_says_so_and_keeps_its_checkpoints(s3):
    def expired(method, path):
        return any("step-00000006/state" in seen for _, seen in s3.requests) and (400, "ExpiredToken")

    s3.fails = expired
    with pytest.raises(RaywakeError, match=r"^Step 6 could not be saved.*not expired.*of step 3, is kept"):
        train(s3.uri, "Regression", "run.retry_seconds=0.5")


@pytest.mark.parametrize("kind", ["gcs", "azure"])  # SeaweedFS makes any bucket that is written to
def test_a_missing_bucket_is_named(bucket_on, kind):
    bucket = bucket_on(kind)
    options = azure_account_options() if kind == "azure" else bucket.options
    with pytest.raises(InputError, match=r"Check the bucket's name.*(NoSuchBucket|ContainerNotFound)"):
        patient(f"{bucket.root}-none/a?{options}", 0).write("a", b"a")


def test_googles_client_does_not_retry_for_longer_than_the_run_would(bucket_on):
    bucket = bucket_on("gcs")
    bucket.fails = first(4, True)
    with pytest.raises(StorageError, match="has been failing"):
        patient(bucket.at("folder"), 0).entries()


def test_a_write_that_breaks_off_at_any_request_leaves_the_old_file_or_the_new(bucket):
    folder, found, said = patient(bucket.at("folder"), 0), [], ""
    # Arrow closes a failed stream again while it holds the GIL, so the gateway must be in another process.
    with ProcessPoolExecutor(1, PROCESSES) as writer:
        for count in itertools.count():
            folder.write(name := f"file-{count}", b"old")
            seen = itertools.count()
            bucket.fails = lambda method, path: next(seen) >= count and (403, "Refused")  # noqa: B023
            if (error := writer.submit(folder.write, name, b"the new").exception()) is None:
                break
            bucket.fails = never
            said += str(error)
            found.append(folder.read(name))
    assert "sig=" not in said
    assert b"old" in found
    assert set(found) <= {b"old", b"the new"}


def test_a_small_file_is_one_request_to_s3(s3):
    StoragePath.at(s3.uri).write("a", b"a")
    assert [method for method, _ in s3.requests] == ["PUT"]


def test_a_model_that_s3_cannot_hold_is_refused_before_training(s3, monkeypatch):
    monkeypatch.setattr(object_store.S3, "LARGEST_FILE", 10**5)
    with pytest.raises(StorageError, match="can write at most"):
        replace(StoragePath.at(s3.uri), retry=RetryPolicy(0)).write("a", bytes(10**5 + 1))
    assert not s3.requests
    with pytest.raises(StorageError, match=r"final/model.safetensors would have .* can write at most"):
        train(s3.uri, "storage_tasks:Wide", "checkpoint.every=1")
    assert not [path for method, path in s3.requests if method == "PUT" and "/checkpoints/" in path]
