"""The classification recipe on WebDataset tars, and on Parquet that is read where it lies."""

import io
import json
import tarfile

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq
import pytest

from harness import assert_same_weights, train
from image_files import saved, turned
from raywake import BadSampleError, InputError
from raywake.recipes.classification.task import Classification

PIXELS = np.random.default_rng(0).integers(256, size=(12, 8, 8, 3), dtype=np.uint8)
FILES = [saved(pixels, "PNG") for pixels in PIXELS]
BRIEF = "train.batch_size=4", "train.max_steps=4", "task.width=4"


def write_tar(path, samples):
    with tarfile.open(path, "w") as tar:
        for number, sample in enumerate(samples):
            for ending, data in sample.items():
                (member := tarfile.TarInfo(f"s{number}.{ending}")).size = len(data)
                tar.addfile(member, io.BytesIO(data))
    return str(path)


def prepared(**keys):
    (task := Classification(Classification.Config(val_fraction=0, **keys))).prepare()
    return task


def assert_reads(task, labels):
    samples = list(task.dataset("train"))
    assert np.array_equal([sample["image"].transpose(1, 2, 0) for sample in samples], PIXELS)
    assert [task.classes[sample["label"]] for sample in samples] == labels


@pytest.mark.parametrize("labels", [[10, 2, 0] * 4, ["cat", "007", "dog"] * 4], ids=["numbers", "names"])
def test_a_tar_of_mixed_image_formats(tmp_path, labels):
    images = [{"png": data} for data in FILES]
    images[1] = {"BMP": saved(PIXELS[1], "BMP")}
    images[2] = {"webp": saved(np.rot90(PIXELS[2]), "WEBP", lossless=True, exif=turned(6))}
    other = {"seg.png": FILES[0], "pyd": b"never unpickled"}
    samples = [
        image | other | {"cls": f"{label}\n".encode()} for image, label in zip(images, labels, strict=True)
    ]
    write_tar(tmp_path / "a-0.tar", samples[:5])
    write_tar(tmp_path / "a-1.tar", samples[5:])
    for location in (tmp_path, tmp_path / "a-*.tar", tmp_path / "a-{0..1}.tar"):
        assert_reads(prepared(train=str(location)), labels)


def test_a_tars_columns_can_be_chosen_and_what_is_wrong_is_named(tmp_path):
    samples = [{"left.png": data, "txt": b"ab"[at % 2 :]} for at, data in enumerate(FILES)]
    keys = {"train": write_tar(tmp_path / "a.tar", samples), "image_column": "left", "label_column": "txt"}
    assert_reads(prepared(**keys), ["ab", "b"] * 6)
    for wrong, problem in (
        ({"image_column": "image"}, r"no column image\. Set task\.image_column to one of: .*left\.png"),
        ({"label_column": "label"}, r"no column label\. Set task\.label_column to one of: .*txt"),
        ({"val": write_tar(tmp_path / "b.tar", [samples[0] | {"txt": b"c"}])}, r"b\.tar has the class c"),
        ({"train": write_tar(tmp_path / "d.tar", [*samples, {"left.png": b""}])}, "s12 of .* the label None"),
    ):
        with pytest.raises(InputError, match=problem):
            prepared(**keys | wrong)
    task = prepared(**keys | {"train": write_tar(tmp_path / "c.tar", [*samples, {"txt": b"b"}])})
    with pytest.raises(BadSampleError, match=r"sample s12 of .* is missing"):
        task.dataset("train")[12]


def test_an_archive_beside_folders_of_images_is_passed_over(tmp_path):
    for number, data in enumerate(FILES):
        (tmp_path / "ab"[number // 6]).mkdir(exist_ok=True)
        (tmp_path / "ab"[number // 6] / f"{number:02}.png").write_bytes(data)
    write_tar(tmp_path / "download.tar", [{"png": FILES[0]}])
    assert_reads(prepared(train=str(tmp_path)), ["a"] * 6 + ["b"] * 6)


def test_hugging_faces_parquet_keeps_its_order_and_may_name_files(tmp_path):
    features = {"image": {"_type": "Image"}, "label": {"_type": "ClassLabel", "names": ["z", "a"]}}

    def write(images):
        metadata = {"huggingface": json.dumps({"info": {"features": features}})}
        pq.write_table(pa.table({"image": images, "label": [0, 1] * 6}, metadata=metadata), tmp_path / "a.pq")
        return str(tmp_path / "a.pq")

    location = write([{"bytes": data, "path": "gone.png"} for data in FILES])
    assert_reads(prepared(train=location), ["z", "a"] * 6)
    assert_reads(prepared(train=location, classes=2), ["z", "a"] * 6)
    with pytest.raises(InputError, match=r"has the class z, which task\.classes lacks"):
        prepared(train=location, classes=["a", "b"])
    (tmp_path / "a.png").write_bytes(FILES[0])
    assert prepared(train=write([{"bytes": None, "path": str(tmp_path / "a.png")}] * 12)).image.size == 8


def test_tars_and_parquet_train_alike_resume_exactly_and_predict_alike(cli, tmp_path):
    labels = [0] * 6 + [1] * 6
    write_tar(tmp_path / "a.tar", [{"png": FILES[at], "cls": b"%d" % labels[at]} for at in range(12)])
    pq.write_table(pa.table({"image": FILES, "label": labels}), tmp_path / "a.parquet")
    settings = "classification", *BRIEF, "task.val=a.tar"
    run = train(tmp_path / "tar", *settings, "task.train=a.tar", directory=tmp_path)
    train(tmp_path / "cut", *settings, "task.train=a.parquet", directory=tmp_path, stop_at=2)
    assert_same_weights(run, train(tmp_path / "cut", *settings, "task.train=a.parquet", directory=tmp_path))
    found = []
    for name in ("a.tar", "a.parquet"):
        assert cli("predict", run.path, tmp_path / name, "-o", tmp_path / "out.jsonl")[0] == 0
        found.append(list(map(json.loads, (tmp_path / "out.jsonl").read_text().splitlines())))
    assert [row.pop("key") for row in found[0]] == [f"s{row.pop('row')}" for row in found[1]]
    assert found[0] == found[1]
