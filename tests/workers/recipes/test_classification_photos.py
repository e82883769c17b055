"""The classification recipe on photos: what it holds in memory, and what stored runs keep."""

import io
import json
import weakref
import zlib

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq
import pytest
from PIL import Image, ImageOps

from image_files import saved
from raywake.recipes.classification import images
from raywake.recipes.classification.task import Classification
from raywake.streaming import ShardWriter

PHOTO = saved(np.random.default_rng(0).integers(256, size=(512, 640, 3), dtype=np.uint8), "JPEG")


def write_photos(folder, kind):
    if kind == "folder":
        for number in range(12):
            (folder / str(number % 2)).mkdir(exist_ok=True)
            (folder / f"{number % 2}/{number}.jpg").write_bytes(PHOTO)
    elif kind == "parquet":
        pq.write_table(pa.table({"image": [PHOTO] * 12, "label": [0, 1] * 6}), folder / "a.parquet")
    else:
        with ShardWriter(folder, {"image": "jpeg", "label": "int"}) as writer:
            for number in range(12):
                writer.write({"image": PHOTO, "label": number % 2})
    return Classification.Config(train=str(folder))


def stored_by_the_release(config, folder, size):
    fields = {"classes": [0, 1], "image": {"size": size, "channels": 3, "white": 255.0}}
    (folder / "classification.json").write_text(
        json.dumps({"version": 1, "mean": [0.5], "std": [0.25], **fields})
    )
    (task := Classification(config)).load_assets(folder)
    return task


def fitted(image, size):
    return np.asarray(ImageOps.fit(image, (size, size), Image.Resampling.BICUBIC)).transpose(2, 0, 1)


@pytest.mark.parametrize("kind", ["folder", "parquet", "shards"])
def test_photos_are_looked_at_one_at_a_time(tmp_path, monkeypatch, kind):
    opened, held, real = [], [], Image.open

    def counting(*arguments, **options):
        held.append(sum(image() is not None for image in opened))
        opened.append(weakref.ref(image := real(*arguments, **options)))
        return image

    task = Classification(write_photos(tmp_path, kind))
    monkeypatch.setattr(Image, "open", counting)
    task.prepare()
    assert task.image == images.ImageFormat(64, 3, 255.0, reduced=True)
    assert len(held) >= 12
    assert max(held) <= 2


@pytest.mark.parametrize("kind", ["folder", "shards"])
def test_only_new_runs_decode_smaller(tmp_path, tmp_path_factory, kind):
    config, assets = write_photos(tmp_path, kind), tmp_path_factory.mktemp("assets")
    whole, small = Image.open(io.BytesIO(PHOTO)), Image.open(io.BytesIO(PHOTO))
    small.draft(None, (64, 64))
    assert not np.array_equal(fitted(small, 64), fitted(whole, 64))
    old = stored_by_the_release(config, assets, 64)
    assert np.array_equal(old.dataset("train")[0]["image"], fitted(whole, 64))
    (first := Classification(config)).prepare()
    first.save_assets(assets)
    (new := Classification(config)).load_assets(assets)
    assert np.array_equal(new.dataset("train")[0]["image"], fitted(small, 64))


@pytest.mark.ray
def test_a_stored_run_on_parquet_keeps_its_split_though_transparency_now_shows(cluster, tmp_path):
    drawings = np.random.default_rng(0).integers(256, size=(40, 4, 4, 4), dtype=np.uint8)
    drawings[..., 3] = [0, 255, 255, 255]
    table = pa.table({"image": [saved(drawing, "PNG") for drawing in drawings], "label": [0, 1] * 20})
    pq.write_table(table, tmp_path / "a.parquet")
    task = stored_by_the_release(Classification.Config(train=str(tmp_path), val_fraction=0.5), tmp_path, 4)
    colours = drawings[..., :3].transpose(0, 3, 1, 2).copy()
    held = colours[[zlib.crc32(pixels.tobytes()) < 2**31 for pixels in colours]]
    held[..., 0] = 255
    assert sorted(row["image"].tobytes() for row in task.dataset("val").take_all()) == sorted(
        map(bytes, held)
    )
