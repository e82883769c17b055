"""WebDataset tars, as `tar` and the webdataset package write them."""

import io
import os
import pickle
import random
import shutil
import subprocess
import tarfile

import numpy as np
import pytest
import torch
from PIL import Image

from raywake import InputError
from raywake.data import Loader
from raywake.streaming import ShardWriter, StreamingDataset, image_threads
from shards import FIXTURES, flip, picture, write_tar


def test_the_sample_of_the_webdataset_package(need):
    path = FIXTURES.parents[1] / "cases/data/files/sample.tgz"
    need(path.exists(), "needs sample.tgz of the webdataset package")
    with tarfile.open(path) as tar:
        files = {member.name: tar.extractfile(member).read() for member in tar}
    dataset = StreamingDataset(path)
    assert 2 * len(dataset) == len(files)
    for sample in dataset:
        assert sample["cls"] == int(files[f"{sample['__key__']}.cls"])
        assert sample["png"].tobytes() == Image.open(io.BytesIO(files[f"{sample['__key__']}.png"])).tobytes()


def test_members_are_decoded_by_their_endings(tmp_path):
    members = {
        "v1.0/a.left.PNG": picture("red"),
        "v1.0/a.cls": b"7\n",
        "v1.0/._a.cls": b"resource fork",
        "README": b"no sample",
        "v1.0/b.json": b'{"boxes": [1, 2]}',
        "v1.0/b.txt": "\ufeffcafé\n".encode(),
        "v1.0/b.flac": b"",
        "v1.0/a.txt": b"apart from its sample",
        "v1.0/b.pyd": pickle.dumps({1, 2}),
    }
    write_tar(tmp_path / "a.tar", members.items())
    with pytest.raises(InputError, match="pyd is pickled"):
        StreamingDataset(tmp_path)
    first, second = StreamingDataset(tmp_path, allow_pickle=True)
    assert (first.pop("left.png").getpixel((0, 0)), second.pop("left.png")) == ((255, 0, 0), None)
    lacking = dict.fromkeys(["cls", "json", "flac", "pyd"])
    assert first == lacking | {"__key__": "v1.0/a", "cls": 7, "txt": "apart from its sample"}
    values = {"json": {"boxes": [1, 2]}, "txt": "café\n", "flac": b"", "pyd": {1, 2}}
    assert second == lacking | {"__key__": "v1.0/b"} | values
    own = StreamingDataset(tmp_path, columns=["txt", "cls"], decoders={"txt": len, "cls": "bytes"})
    assert own[0] == {"txt": 21, "cls": b"7\n"}


def test_a_folder_that_tar_has_packed_with_links_and_long_names(tmp_path, need):
    need(shutil.which("tar"), "needs tar")
    folder = tmp_path / "files" / ("é" * 100)
    folder.mkdir(parents=True)
    (folder / "a.txt").write_text("one")
    os.link(folder / "a.txt", folder / "b.txt")
    os.symlink("a.txt", folder / "c.txt")
    subprocess.run(["tar", "cf", "../a.tar", "."], cwd=folder.parent, check=True)
    found = {sample["__key__"]: sample["txt"] for sample in StreamingDataset(tmp_path / "a.tar")}
    assert found == {f"./{folder.name}/{name}": "one" for name in "abc"}

    os.symlink("/elsewhere", folder / "d.txt")
    subprocess.run(["tar", "cf", "../a.tar", "."], cwd=folder.parent, check=True)
    with pytest.raises(InputError, match=r"d\.txt is a link to /elsewhere"):
        StreamingDataset(tmp_path / "a.tar")


def test_joined_tars_are_read_whole_and_no_sample_is_lost_in_silence(tmp_path):
    path = tmp_path / "a.tar"
    whole = write_tar(path, [("0.txt", b"a"), ("1.txt", b"b")]).read_bytes()
    path.write_bytes(whole * 2)
    assert [sample["txt"] for sample in StreamingDataset(path)] == list("abab")

    flip(path, 1024)  # in the second member's header
    with pytest.raises(InputError, match="bad header, at byte 1024"):
        StreamingDataset(path)
    path.write_bytes(whole[:1024])
    with pytest.raises(InputError, match="cut off"):
        StreamingDataset(path)
    with pytest.raises(InputError, match=r"0\.txt twice"):
        StreamingDataset(write_tar(path, [("0.txt", b"a"), ("0.txt", b"b")]))
    with pytest.raises(InputError, match=r"sample 0 of \S+a\.tar: its column jpg \(of cat\) does not decode"):
        list(Loader(StreamingDataset(write_tar(path, [("cat.jpg", b"a")])), 1))


def augmented(sample):
    return np.asarray(sample["jpg"]) + random.random() + np.random.random() + torch.rand(()).item()


@pytest.mark.parametrize("form", ["tar", "mds"])
def test_photos_decoded_in_threads_and_smaller_keep_their_seeds(tmp_path, monkeypatch, form):
    photos = []
    for number in range(12):
        noise = np.random.default_rng(number).integers(256, size=(240, 320, 3), dtype=np.uint8)
        Image.fromarray(noise).save(file := io.BytesIO(), "JPEG")
        photos.append(file.getvalue())
    if form == "tar":
        write_tar(tmp_path / "a.tar", [(f"{number}.jpg", data) for number, data in enumerate(photos)])
    else:
        with ShardWriter(tmp_path, {"jpg": "jpeg"}) as writer:
            for data in photos:
                writer.write({"jpg": data})

    class Plain:
        def __len__(self):
            return len(photos)

        def __getitem__(self, index):
            image = Image.open(io.BytesIO(photos[index]))
            image.draft("RGB", (80, 60))
            return augmented({"jpg": image})

    counts = []
    monkeypatch.setattr(image_threads, "_thread_count", lambda: counts.append(2) or 2)
    (found,) = Loader(StreamingDataset(tmp_path, min_image_size=50, transform=augmented), 12, shuffle=False)
    assert (found.shape, counts) == ((12, 60, 80, 3), [2])
    assert torch.equal(found, next(iter(Loader(Plain(), 12, shuffle=False))))
