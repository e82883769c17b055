import pytest

from releases import RELEASES, Release, in_history


@pytest.fixture(scope="session", params=RELEASES)
def release(request, need, tmp_path_factory):
    commit = request.param
    need(in_history(commit), f"needs git, and a clone whose history has commit {commit}")
    return Release.install(commit, tmp_path_factory.mktemp(f"release-{commit}"))
