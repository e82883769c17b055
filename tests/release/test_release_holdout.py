"""A run that a release has prepared keeps that release's split, in training and in `raywake eval`."""

import json

import pytest

from held_out_samples import CASES, sides

pytestmark = pytest.mark.slow


@pytest.fixture(scope="module")
def prepared(release, tmp_path_factory):
    release.run_script("held_out_samples.py", folder := tmp_path_factory.mktemp("held-out"))
    return folder


@pytest.mark.parametrize("name", CASES)
def test_each_side_has_the_samples_that_it_had(prepared, monkeypatch, name):
    monkeypatch.chdir(prepared)
    released = json.loads((prepared / "sides.json").read_text())[name]
    assert all(released)
    assert sides(name) == sides(name, restoring=True) == released
