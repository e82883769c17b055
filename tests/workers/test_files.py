"""`raywake.files`, and that recipes need no other way to their files."""

import ast
import bz2
import gzip
import subprocess
import sys
from pathlib import Path

import pyarrow as pa
import pytest
from pyarrow import fs

import raywake.recipes
from raywake import InputError
from raywake.files import StoragePath, cache_directory, find_files, open_bytes, read_lines, read_text, streams

TEXT = "é 😀\n\nlast"
FORMS = {
    "plain": TEXT.encode(),
    "marked": TEXT.encode("utf-8-sig"),
    "windows": TEXT.replace("\n", "\r\n").encode("utf-16"),
    "big-endian": ("\ufeff" + TEXT).encode("utf-16-be"),
    "old mac": TEXT.replace("\n", "\r").encode(),
    "gzip, joined": gzip.compress(TEXT[:2].encode(), mtime=0) + gzip.compress(TEXT[2:].encode(), mtime=0),
    "bzip2": bz2.compress(TEXT.encode("utf-16")),
    "zstd": pa.compress(TEXT.encode(), "zstd", asbytes=True),
}


@pytest.fixture(params=[1, 2**20])
def file(request, tmp_path, monkeypatch):
    """A path, which is decoded a byte at a time or all at once."""
    unpacked = streams.unpacked_chunks

    def in_pieces(stream):
        data = b"".join(unpacked(stream))
        return (data[start : start + request.param] for start in range(0, len(data), request.param))

    monkeypatch.setattr("raywake.files.text.unpacked_chunks", in_pieces)
    return tmp_path / "a.txt"


def remote(folder):
    """A local folder, reached as an object store is."""
    return StoragePath(fs.LocalFileSystem(), str(folder), "mock://")


@pytest.mark.parametrize("form", FORMS)
def test_text_reads_the_same_however_it_was_saved(file, form):
    file.write_bytes(FORMS[form])
    for location in (file, str(file), file.as_uri(), remote(file)):
        assert read_text(location) == TEXT
        assert list(read_lines(location)) == [(1, "é 😀"), (2, ""), (3, "last")]


@pytest.mark.parametrize(
    "data", [b"a\nb\ncaf\xe9\nd", b"a\rb\r\xff", b"a\r\nb\r\n\xc3", "a\nb\nc".encode("utf-16")[:-1]]
)
def test_an_undecodable_file_is_named_with_the_line_after_the_lines_before_it(file, data):
    file.write_bytes(data)
    lines = read_lines(file)
    assert [next(lines), next(lines)] == [(1, "a"), (2, "b")]
    for read in (lambda: next(lines), lambda: read_text(file)):
        with pytest.raises(InputError, match=r"a\.txt, line 3: not UTF-8 text\. Save the file as UTF-8\."):
            read()


@pytest.mark.parametrize(
    ("data", "message"),
    [
        (None, r"Cannot read \S+a\.txt"),
        (gzip.compress(TEXT.encode() * 9, mtime=0)[:-12], r"Cannot read \S+a\.txt"),
        ("ab".encode("utf-16-le"), "line 1: not UTF-8 text, since it has a NUL byte"),
    ],
)
def test_a_missing_cut_off_or_binary_file_is_refused(tmp_path, data, message):
    if data:
        (tmp_path / "a.txt").write_bytes(data)
    with pytest.raises(InputError, match=message):
        list(read_lines(tmp_path / "a.txt"))


def test_a_read_from_an_object_store_is_retried_where_it_failed():
    class Flaky:
        failures = 2

        def open_input_file(self, path):
            return self

        def size(self):
            return 10

        def read_at(self, count, offset):
            if offset and self.failures:
                self.failures -= 1
                raise ConnectionResetError(104, "Connection reset")
            return b"0123456789"[offset:][: min(count, 4)]

    with open_bytes(StoragePath(store := Flaky(), "a", "mock://")) as stream:
        assert (stream.read(), store.failures) == (b"0123456789", 0)


def test_files_are_found_in_order_without_hidden_ones(tmp_path):
    visible = ["_b.txt", "a [1].PNG", "a-b/c.png", "a/z.png"]
    for name in [*visible, ".git/x.png", "a/.y.png", "__MACOSX/z.png"]:
        (tmp_path / name).parent.mkdir(exist_ok=True)
        (tmp_path / name).touch()

    def names(*arguments):
        return [Path(file.path).relative_to(tmp_path).as_posix() for file in find_files(*arguments)]

    for folder in (tmp_path, remote(tmp_path)):
        assert names(folder) == visible
        assert names(folder, [".png"]) == visible[1:]
        assert names(folder, [".jpg"]) == []
    assert names(tmp_path / "a [1].PNG", [".jpg"]) == ["a [1].PNG"]
    assert names(f"{tmp_path}/a*/**") == visible[2:]
    with pytest.raises(InputError, match="There is no file or folder"):
        find_files(tmp_path / "b*")


def test_the_cache_is_where_xdg_says(monkeypatch, tmp_path):
    monkeypatch.setenv("XDG_CACHE_HOME", str(tmp_path))
    assert cache_directory() == tmp_path / "raywake"
    monkeypatch.setenv("XDG_CACHE_HOME", "")
    assert cache_directory() == Path.home() / ".cache/raywake"


def test_it_imports_no_heavy_library():
    code = "import sys, raywake.files; print(sorted({'torch', 'ray', 'pydantic'} & set(sys.modules)))"
    assert subprocess.check_output([sys.executable, "-c", code], text=True) == "[]\n"


def test_recipes_import_only_public_names_and_what_they_have_in_common():
    root = Path(raywake.recipes.__file__).parent
    for path in root.glob("*/*.py"):
        own = "raywake.recipes.common", f"raywake.recipes.{path.parent.name}"
        for node in ast.walk(ast.parse(path.read_bytes())):
            if not isinstance(node, ast.ImportFrom) or not node.module.startswith("raywake"):
                continue
            if not node.module.startswith(own):
                assert node.module in ("raywake", "raywake.files", "raywake.streaming", "raywake.data"), path
                public = __import__(node.module, fromlist=["__all__"]).__all__
                assert {alias.name for alias in node.names} <= set(public), path
