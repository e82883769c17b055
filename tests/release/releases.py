"""The releases that today's code must keep working with, each installed from git history."""

import io
import os
import runpy
import subprocess
import sys
from contextlib import redirect_stdout
from dataclasses import dataclass
from pathlib import Path
from unittest.mock import patch

RELEASES = [
    "1c7bf3a",
]
HERE = Path(__file__).parent
COMMAND = sys.executable, "-m", "raywake_service"


def call(*command, **options):
    """The ended process. If it fails, so does the test, with all that it printed."""
    ended = subprocess.run([*map(str, command)], capture_output=True, text=True, **options)
    assert ended.returncode == 0, ended.stdout + ended.stderr
    return ended


def command(*arguments):
    """What a command prints. It runs in this process, and must succeed."""
    with patch.object(sys, "argv", ["raywake", *map(str, arguments)]), redirect_stdout(io.StringIO()) as text:
        try:
            runpy.run_module("raywake_service", run_name="__main__")
        except SystemExit as end:
            if end.code:
                raise
    return text.getvalue()


def in_history(commit):
    try:
        call("git", "cat-file", "-e", f"{commit}^{{commit}}", cwd=HERE)
    except (AssertionError, FileNotFoundError):
        return False
    return True


@dataclass(frozen=True)
class Release:
    source: Path
    site: Path

    @classmethod
    def install(cls, commit, folder):
        """Needs no network: the build tools and the dependencies are those of this Python."""
        release, archive = cls(folder / "source", folder / "site"), folder / "source.tar"
        release.source.mkdir()
        call("git", "archive", "--output", archive, commit, cwd=HERE.parents[1])
        call("tar", "-xf", archive, "-C", release.source)
        offline = "--no-deps", "--no-build-isolation", "--no-index", "--no-cache-dir", "--no-compile"
        install = sys.executable, "-m", "pip", "install", *offline, "--target", release.site, release.source
        call(*install, env=os.environ | {"PYTHONPATH": ""})
        return release

    @property
    def environment(self):
        """In it the release and its own test helpers come before today's code."""
        path = os.pathsep.join(map(str, (self.site, self.source / "tests")))
        return os.environ | {"PYTHONPATH": path, "XDG_CACHE_HOME": str(self.site.parent / "cache")}

    def run_script(self, name, folder):
        """Runs a script from this directory in `folder`. It prints `imported_files` last."""
        printed = call(sys.executable, HERE / name, cwd=folder, env=self.environment).stdout
        files = printed.splitlines()[-1].split("\t")
        assert [file for file in files if not Path(file).is_relative_to(self.site.parent)] == []


def imported_files():
    """Where this process has its Raywake and its harness from."""
    ours = "raywake", "raywake_service", "harness"
    return "\t".join(module.__file__ for name, module in sys.modules.items() if name.split(".")[0] in ours)
