"""One driver to a run."""

import os
import threading
import time
from concurrent.futures import ThreadPoolExecutor

import pytest

import raywake_service
from harness import PROCESSES, config_for, train
from raywake import InputError, RaywakeError
from raywake.storage.path import StoragePath
from raywake_service import Run
from raywake_service.runs import lock
from raywake_service.runs.lock import RunLock
from raywake_service.runs.run import RunRecord


def hasten(set_value, space=None):
    """With `space`, this process seems to be on a machine of its own."""
    for name, seconds in {"RENEW_SECONDS": 0.2, "LAPSE_SECONDS": 4, "SETTLE_SECONDS": 0.5}.items():
        set_value(lock, name, seconds)
    if space:
        set_value(lock, "process_space", lambda: space)


def drive(location, space, ready):
    hasten(setattr, space)
    with RunLock(run := StoragePath.at(location)):
        record = RunRecord.read(run)
        record.status = "running"
        record.write(run)
        ready.set()
        time.sleep(600)


@pytest.mark.parametrize("place", ["disk", "s3", "s3, from another machine"])
@pytest.mark.slow
@pytest.mark.quick("disk")
def test_a_live_driver_keeps_others_out_and_a_dead_one_does_not(request, tmp_path, monkeypatch, place):
    hasten(monkeypatch.setattr)
    location = str(tmp_path) if place == "disk" else request.getfixturevalue("s3").uri
    train(location, "Regression", stop_at=2)
    monkeypatch.setattr(lock, "LAPSE_SECONDS", 120)  # a busy machine may hold up a renewal
    ready = PROCESSES.Event()
    (first := PROCESSES.Process(target=drive, args=(location, "far" * ("," in place), ready))).start()
    try:
        assert ready.wait(60)
        with pytest.raises(InputError, match=f"Process {first.pid} on .* is training"):
            raywake_service.train(config_for(location, "Regression"))
        assert Run(location).status == "running"
    finally:
        first.kill()
        first.join()
    hasten(monkeypatch.setattr)
    with RunLock(StoragePath.at(location)):
        assert Run(location).status == "running"
    shown = Run(location).to_dict()
    assert (shown["status"], "driver was killed" in shown["error"]) == ("failed", True)


def test_a_driver_whose_claim_was_taken_stops_and_leaves_it(s3, monkeypatch):
    hasten(monkeypatch.setattr)
    run = StoragePath.at(s3.uri)
    with RunLock(run) as held:
        held.check()
        taken = run.read_record(".raywake-claim", lock.FORMAT, 1) | {"token": "theirs", "pid": 7}

        def take_over():
            for _ in range(100):  # a renewal that is under way can undo one write
                run.write_record(".raywake-claim", lock.FORMAT, 1, taken)
                time.sleep(0.3)
                held.check()

        with pytest.raises(RaywakeError, match=r"Process 7 on .* has taken over"):
            take_over()
    assert run.has(".raywake-claim")


def test_a_copy_of_a_live_run_is_not_claimed(s3, monkeypatch):
    hasten(monkeypatch.setattr)
    live, copy = StoragePath.at(f"{s3.uri}/live"), StoragePath.at(f"{s3.uri}/copy")
    with RunLock(live):
        copy.write(".raywake-claim", live.read(".raywake-claim"))
        assert (lock.has_driver(live), lock.has_driver(copy)) == (True, False)


def test_a_disk_without_locks_gets_a_lease(tmp_path, monkeypatch):
    hasten(monkeypatch.setattr)
    monkeypatch.setattr(lock, "_try_lock", lambda *_: None)
    with (
        RunLock(run := StoragePath.at(tmp_path)),
        pytest.raises(InputError, match=f"Process {os.getpid()} on"),
        RunLock(run),
    ):
        pass
    assert not lock.has_driver(run)


def drive_with_locks_of_its_own(*arguments):
    lock._try_lock = lambda *_: True
    drive(*arguments)


@pytest.mark.slow
def test_a_lock_that_other_machines_do_not_see_still_keeps_them_out(tmp_path, monkeypatch):
    hasten(monkeypatch.setattr)
    train(tmp_path, "Regression", stop_at=2)
    monkeypatch.setattr(lock, "LAPSE_SECONDS", 120)
    ready = PROCESSES.Event()
    (far := PROCESSES.Process(target=drive_with_locks_of_its_own, args=(str(tmp_path), "far", ready))).start()
    try:
        assert ready.wait(60)
        assert Run(tmp_path).status == "running"
        with pytest.raises(InputError, match=f"Process {far.pid} on .* is training"):
            train(tmp_path, "Regression")
    finally:
        far.kill()
        far.join()
    monkeypatch.setattr(lock, "LAPSE_SECONDS", 1)
    assert train(tmp_path, "Regression").status == "finished"
    monkeypatch.setattr(lock, "LAPSE_SECONDS", 120)
    monkeypatch.setattr(lock, "process_space", lambda: "a third")
    assert not lock.has_driver(StoragePath.at(tmp_path))  # a claim that was released needs no waiting for


def test_a_claim_that_is_renewed_while_it_is_read_still_counts(s3):
    run = StoragePath.at(s3.uri)
    holder = {"path": s3.uri, "host": "far", "space": "far", "pid": 7, "started": 0, "token": "theirs"}
    run.write_record(".raywake-claim", lock.FORMAT, 1, holder | {"renewed": int(time.time())})
    asked, renewed = threading.Event(), threading.Event()

    def hold_up(method, path):  # between the request for its size and the one for its bytes
        if method == "GET":
            asked.set()
            renewed.wait(60)

    s3.fails = hold_up
    with ThreadPoolExecutor() as pool:
        answer = pool.submit(lock.has_driver, run)
        assert asked.wait(60)
        run.write_record(".raywake-claim", lock.FORMAT, 1, holder | {"renewed": int(time.time()) + 0.125})
        renewed.set()
        assert answer.result()
