import io
import json
import shutil

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq
import pytest
import torch
from PIL import Image

from harness import column, make_job, train, weights
from raywake import InputError
from raywake.recipes.classification.images import ImageFormat
from raywake.recipes.classification.task import Classification
from raywake.training import preflight

COLOURS = {"blue": (0, 0, 200), "red": (200, 0, 0)}
BRIEF = "train.max_steps=2", "train.batch_size=4"


def picture(name, seed, size=(10, 10)):
    noise = np.random.default_rng(seed).integers(0, 50, (*size, 3))
    return (noise + COLOURS[name]).astype(np.uint8)


def png(pixels):
    Image.fromarray(pixels).save(file := io.BytesIO(), "png")
    return file.getvalue()


@pytest.fixture
def folder(tmp_path):
    for name in COLOURS:
        (tmp_path / "images" / name).mkdir(parents=True)
        for seed in range(20):
            file = tmp_path / "images" / name / f"{seed}.{('png', 'JPG')[seed % 2]}"
            Image.fromarray(picture(name, seed, (10, 10 + seed))).save(file)
        (tmp_path / "images" / name / "._0.png").write_bytes(b"not an image")
    return tmp_path / "images"


def test_an_image_folder_from_training_to_predictions(cli, tmp_path, folder):
    settings = "task.train=images", "task.flip=true", "task.shift=2", "train.max_steps=24", "eval.every=12"
    run = train(tmp_path / "run", "classification", *settings, workers=2, directory=tmp_path)
    assert column(run, "val/base/accuracy")[24] == column(run, "val/ema/accuracy")[24] == 1
    cli("export", run.path, "-o", tmp_path / "model")
    shutil.rmtree(run.path)
    shutil.move(folder / "red", tmp_path / "new")
    shutil.rmtree(folder)
    assert cli("predict", tmp_path / "model", tmp_path / "new", "-o", tmp_path / "out.jsonl")[0] == 0
    assert [json.loads(line)["label"] for line in (tmp_path / "out.jsonl").read_text().splitlines()] == [
        "red"
    ] * 20


def test_an_asset_of_a_newer_version_or_a_damaged_one_is_named(tmp_path):
    task = Classification(Classification.Config(train="images"))
    for text, problem in {'{"version": 3}': "has format version 3", "{": "is missing or damaged"}.items():
        (tmp_path / "classification.json").write_text(text)
        with pytest.raises(InputError, match=f"assets/classification.json {problem}"):
            task.load_assets(tmp_path)


FORMS = {
    "bytes": lambda images: pa.array(map(png, images)),
    "hugging face": lambda images: pa.array({"bytes": png(image), "path": None} for image in images),
    "lists": lambda images: pa.array(images.tolist()),
    "floats, channels first": lambda images: pa.array((images.transpose(0, 3, 1, 2) / 255).tolist()),
    "tensors": lambda images: pa.FixedShapeTensorArray.from_numpy_ndarray(images),
}


@pytest.mark.ray
@pytest.mark.parametrize("form", FORMS)
def test_parquet_in_any_form_gives_the_same_pixels(cluster, tmp_path, form):
    names = ["red", "blue"] * 20
    images = np.stack([picture(name, seed) for seed, name in enumerate(names)])
    table = pa.table({"other": range(40), "kind": names, "image": FORMS[form](images)})
    pq.write_table(table[:25], tmp_path / "a.parquet")
    pq.write_table(table[25:], tmp_path / "b.parquet")
    task = Classification(Classification.Config(train=str(tmp_path), label_column="kind", val_fraction=0.25))
    task.prepare()
    splits = [task.dataset(split).take_all() for split in ("train", "val")]
    assert 0 < len(splits[1]) < len(splits[0])
    found = [
        (row["image"].transpose(1, 2, 0).tobytes(), task.classes[row["label"]])
        for rows in splits
        for row in rows
    ]
    assert sorted(found) == sorted(zip((image.tobytes() for image in images), names, strict=True))


def test_images_are_turned_upright_and_brought_to_8_bits():
    grey = np.arange(16, dtype=np.uint8).reshape(4, 4) * 16
    image = Image.fromarray(np.rot90(grey))
    (exif := image.getexif())[0x0112] = 6
    image.save(turned := io.BytesIO(), "png", exif=exif)
    for data in (turned.getvalue(), png(grey.astype(np.uint16) * 257), grey.ravel()):
        assert ImageFormat(4, 1)(data, "here")[0].tolist() == grey.tolist()


def test_bad_data_is_named(tmp_path, folder):
    def refused(message, *settings):
        with pytest.raises(InputError, match=message):
            train(tmp_path / "run", "classification", *settings, directory=tmp_path)

    pq.write_table(pa.table({"img": [b"", b""], "label": [0, 1], "gaps": [0, None]}), tmp_path / "a.parquet")
    refused(r"a\.parquet has no column image\. Set task\.image_column", "task.train=a.parquet")
    refused(r"a\.parquet has the label None", "task.train=a.parquet", "task.label_column=gaps")
    refused(r"0\.png as Parquet", "task.train=images/red/0.png")
    refused("has no class", "task.train=images/red")
    refused("neither `convnet` nor", "task.train=images", "task.model=images")
    shutil.copytree(folder / "red", tmp_path / "more/green")
    refused("has the class green", "task.train=images", "task.val=more")
    (folder / "red/0.png").write_bytes(b"broken")
    refused(r"red/0\.png: not an image", "task.train=images")


def test_a_hugging_face_model_from_a_folder(cli, tmp_path, folder):
    transformers = pytest.importorskip("transformers")
    sizes = {"hidden_size": 16, "intermediate_size": 16, "num_hidden_layers": 1, "num_attention_heads": 2}
    pretrained = transformers.ViTForImageClassification(
        transformers.ViTConfig(image_size=16, patch_size=4, **sizes)
    )
    pretrained.save_pretrained(tmp_path / "vit")
    settings = f"task.train={folder}", f"task.model={tmp_path / 'vit'}", "task.image_size=8", "optim.lr=0"
    run = train(tmp_path / "run", "classification", *settings, *BRIEF)
    name = "vit.embeddings.cls_token"
    assert torch.equal(weights(run)[name], pretrained.state_dict()[name])
    shutil.rmtree(tmp_path / "vit")
    assert cli("export", run.path, "-o", tmp_path / "model")[0] == 0
    loaded = transformers.AutoModelForImageClassification.from_pretrained(tmp_path / "model")
    torch.testing.assert_close(dict(loaded.state_dict()), weights(run, "ema", "best"), rtol=0, atol=0)
    assert "red" in loaded.config.label2id
    assert json.loads(cli("eval", run.path, "--json")[1]) == pytest.approx(run.checkpoint().metrics)


@pytest.mark.slow
def test_a_hugging_face_model_by_name(tmp_path, folder, need):
    from huggingface_hub import try_to_load_from_cache
    from safetensors.torch import load_file

    file = try_to_load_from_cache("microsoft/resnet-50", "model.safetensors")
    need(isinstance(file, str), "needs a download: hf download microsoft/resnet-50")
    settings = f"task.train={folder}", "task.model=microsoft/resnet-50", "task.image_size=64", "optim.lr=1e-5"
    trained = weights(train(tmp_path / "run", "classification", *settings, *BRIEF), "ema")
    name = "resnet.embedder.embedder.convolution.weight"
    assert 0 < (trained[name] - load_file(file)[name]).abs().max() < 1e-4
    assert trained["classifier.1.weight"].shape == (2, 2048)
    assert json.loads((tmp_path / "run/assets/classification.json").read_text())["mean"] == [
        0.485,
        0.456,
        0.406,
    ]


@pytest.mark.ray
def test_a_broken_image_deep_in_parquet_is_named(cluster, tmp_path):
    images = [png(picture("red", 0))] * 300 + [b"broken"]
    pq.write_table(pa.table({"image": images, "label": [0, 1] * 150 + [0]}), tmp_path / "a.parquet")
    job = make_job(tmp_path / "run", "classification", "task.train=a.parquet", directory=tmp_path)
    preflight.prepare(job)
    with pytest.raises(
        InputError, match=r"^Cannot read the image in \S+a\.parquet: not an image file[^\n]*$"
    ):
        preflight.ray_datasets(job, tmp_path / "assets", 1, print)
