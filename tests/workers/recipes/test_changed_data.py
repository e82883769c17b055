"""A resume notices data that has changed, and a run gets past a corrupt image."""

import io
import os
import shutil
import tarfile

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq
import pytest

from encoders import tiny_encoder
from harness import assert_same_weights, train
from image_files import saved
from raywake import BadSampleError, InputError
from raywake.files import read_image
from raywake.recipes.classification.sources import ParquetFiles, find_parquet
from retrieval_files import WORDS, write_split
from tagging_files import make_files

PHOTOS = [
    saved(pixels, "JPEG")
    for pixels in np.random.default_rng(0).integers(256, size=(24, 16, 16, 3), dtype=np.uint8)
]
CUT = [PHOTOS[0][:-60], *PHOTOS[1:]]
EPOCH = "task.width=4", "train.max_steps=6", "train.batch_size=4"


def write_photos(folder, kind, photos):
    folder.mkdir()
    if kind == "folder":
        for number, photo in enumerate(photos):
            (folder / str(number % 2)).mkdir(exist_ok=True)
            (folder / f"{number % 2}/{number:02}.jpg").write_bytes(photo)
    elif kind == "parquet":
        pq.write_table(pa.table({"image": photos, "label": [0, 1] * 12}), folder / "a.parquet")
    else:
        with tarfile.open(folder / "a.tar", "w") as tar:
            for number, photo in enumerate(photos):
                for ending, data in {"jpg": photo, "cls": b"%d" % (number % 2)}.items():
                    (member := tarfile.TarInfo(f"{number}.{ending}")).size = len(data)
                    tar.addfile(member, io.BytesIO(data))
    return "classification", f"task.train={folder}", *EPOCH


def test_a_corrupt_image_is_a_bad_sample_that_is_to_be_replaced():
    with pytest.raises(
        BadSampleError, match=r"in a\.jpg: .*\. Replace it with a sound one of the same name\.$"
    ):
        read_image(CUT[0], "a.jpg")


@pytest.mark.parametrize("kind", ["folder", "tar", "parquet"])
def test_a_cut_off_image_stops_a_run_or_is_skipped(tmp_path, kind):
    settings = write_photos(tmp_path / "data", kind, CUT)
    with pytest.raises(InputError, match=r"truncated.* data\.max_bad_samples=100"):
        train(tmp_path / "run", *settings)
    run = train(tmp_path / "run", *settings, "data.max_bad_samples=5")
    assert (run.status, run.notes.count("Skipping sample 0 of"), run.notes.count("Skipping")) == (
        "finished",
        1,
        1,
    )


@pytest.mark.parametrize("kind", ["folder", "tar", "parquet"])
def test_data_without_a_sound_image_is_refused(tmp_path, kind):
    with pytest.raises(InputError, match="truncated"):
        train(
            tmp_path / "run", *write_photos(tmp_path / "data", kind, CUT[:1] * 24), "data.max_bad_samples=99"
        )


def test_a_folder_may_move_and_be_mended_but_its_names_must_stay(cli, tmp_path):
    write_photos(tmp_path / "first", "folder", PHOTOS)
    (data := tmp_path / "data").symlink_to("first")
    settings = "classification", f"task.train={data}", *EPOCH
    whole = train(tmp_path / "whole", *settings)
    (data / "0/00.jpg").write_bytes(CUT[0])
    train(tmp_path / "run", *settings, "data.max_bad_samples=1", stop_at=1)
    for name, places in {"0/01.jpg": r"data/0, \S+data/1", "1/01b.jpg": "data/1"}.items():
        (data / "1/01.jpg").rename(data / name)
        with pytest.raises(InputError, match=rf"The train images have changed .*{places}\)\. Put them back"):
            train(tmp_path / "run", *settings)
        assert cli("eval", whole.path, "task.val_fraction=0.01")[0] == 0
        (data / name).rename(data / "1/01.jpg")
    shutil.copytree(tmp_path / "first", tmp_path / "second", copy_function=shutil.copy)
    data.unlink()
    data.symlink_to("second")
    (data / "0/00.jpg").write_bytes(PHOTOS[0])
    assert_same_weights(train(tmp_path / "run", *settings), whole)


def test_parquet_for_ray_data_is_known_by_its_labels(tmp_path):
    def digests(folder, photos, labels):
        (tmp_path / folder).mkdir()
        pq.write_table(pa.table({"image": photos, "label": labels}), tmp_path / folder / "a.parquet")
        return ParquetFiles(folder, find_parquet(str(tmp_path / folder)), "image", "label").digests()

    assert digests("a", CUT[:2], [0, 1]) == digests("b", PHOTOS[:2], [0, 1]) != digests("c", CUT[:2], [1, 0])


def assert_noticed(cli, run, settings, file, edited, problem):
    """An edit that keeps the file's time is refused. The file as it was, at a new time, is not."""
    before, status = file.read_bytes(), file.stat()
    assert edited != before
    file.write_bytes(edited)
    os.utime(file, ns=(status.st_atime_ns, status.st_mtime_ns))
    with pytest.raises(
        InputError, match=rf"{problem} changed since .*{file.name}\)\. Put .* another run\.dir"
    ):
        train(run, *settings)
    assert cli("eval", run)[0] == 0
    file.write_bytes(before)


def test_an_edited_sentence_or_tag_is_noticed(cli, tmp_path):
    settings = "tagging", *(f"task.{key}={value}" for key, value in make_files(tmp_path).items())
    train(run := tmp_path / "run", *settings, stop_at=2)
    for split, old, new in ("train", b"S-PER", b"O"), ("val", b" O\n", b"x O\n"):
        file = tmp_path / f"{split}.conll"
        edited = file.read_bytes().replace(old, new, 1)
        assert_noticed(cli, run, settings, file, edited, f"The {split} sentences have")
    assert train(run, *settings).status == "finished"


def test_a_changed_caption_or_feature_is_noticed(cli, tmp_path):
    for folder, images in {"other": 13, "data": 12}.items():
        (data := tmp_path / folder).mkdir()
        write_split(data, "train", images)
    write_split(data, "dev", 3)
    settings = "retrieval", f"task.data={data}", f"task.encoder={tiny_encoder(tmp_path / 'e', words=WORDS)}"
    train(run := tmp_path / "run", *settings, stop_at=2)
    file = data / "train.captions.tsv"
    edited = file.read_bytes().replace(b"green", b"black", 1)
    assert_noticed(cli, run, settings, file, edited, "The train captions have")
    edited = (tmp_path / "other/train.features.tsv.gz").read_bytes()
    assert_noticed(cli, run, settings, data / "train.features.tsv.gz", edited, "The train features have")
    (data / "dev.captions.tsv").rename(tmp_path / "aside")
    with pytest.raises(InputError, match=r"The val captions have changed .*\(they have gone\)"):
        train(run, *settings)
    (tmp_path / "aside").rename(data / "dev.captions.tsv")
    assert train(run, *settings).status == "finished"
