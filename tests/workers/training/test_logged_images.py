"""`context.log_image` as files in the run."""

import io

import numpy as np
import pytest
import torch
from PIL import Image

from harness import make_job, train
from raywake import InputError
from raywake.storage.path import StoragePath
from raywake.training.metrics import logger as logging
from raywake_service.runs.overwrite import clear_run
from tasks import Regression

TASK = "test_logged_images:Drawing"


class Drawing(Regression):
    def evaluate(self, model, batch):
        self.context.log_image("step", torch.full((2, 3), self.context.step, dtype=torch.uint8))
        return {}


def stored(run):
    folder = StoragePath.at(run) / "images"
    return {name: Image.open(io.BytesIO(folder.read(name))) for name in folder.entries()}


def check_run(location):
    train(location, TASK, "log.tensorboard=false")
    images = stored(location)
    for step in (3, 6):
        for weights in ("base", "ema"):
            image = images[f"step-{step:08d}-val.{weights}.step.png"]
            assert (image.size, image.getpixel((0, 0))) == ((3, 2), (step,) * 3)
    clear_run(StoragePath.at(location), make_job(location, TASK).config)
    assert not stored(location)


def test_images_are_stored_without_tensorboard_and_cleared_with_the_run(tmp_path):
    check_run(tmp_path)


def test_on_an_object_store(s3):
    check_run(s3.uri)


@pytest.fixture
def logger(tmp_path, monkeypatch):
    monkeypatch.setattr(logging, "FLUSH_SECONDS", 60)
    logger = logging.MetricsLogger(StoragePath.at(tmp_path), 0, tensorboard=False)
    yield logger
    logger.close()


def test_any_name_gets_a_file_of_its_own(tmp_path, logger):
    names = [
        "a/b",
        "a.b",
        "a_b",
        "a b",
        "A/b",
        "../../x",
        "/x",
        "a\\b",
        "a\n\0",
        "猫" * 200,
        "x" * 300,
        "x" * 301,
    ]
    logger.add_images(1, dict.fromkeys(names, np.zeros((1, 1))))
    logger.flush()
    images = stored(tmp_path)
    assert sorted(image.text["Title"] for image in images.values()) == sorted(names)
    assert len({name.lower() for name in images}) == len(names)
    assert {path.name for path in tmp_path.iterdir()} == {"images", "metrics"}


def test_a_resume_drops_the_images_of_lost_steps(tmp_path, logger):
    pixels = np.zeros((3, 1, 1), np.uint8)
    for step in (2, 3, 4):
        logger.add_images(step, {"a": pixels})
        pixels += 1  # the logger has a copy
    assert not stored(tmp_path)
    logger.flush()
    Image.new("L", (1, 1)).save(tmp_path / "images/mine.png")
    logging.MetricsLogger(StoragePath.at(tmp_path), 3, tensorboard=False).close()
    assert {name: np.max(image) for name, image in stored(tmp_path).items()} == {
        "mine.png": 0,
        "step-00000002-a.png": 0,
        "step-00000003-a.png": 1,
    }


@pytest.mark.parametrize("shape", [(4, 4, 3), (0, 4)])
def test_a_wrong_shape_is_named(logger, shape):
    with pytest.raises(InputError, match=r"log_image\('a'\) got shape"):
        logger.add_images(1, {"a": np.zeros(shape)})
