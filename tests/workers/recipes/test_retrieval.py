"""The retrieval recipe, on tiny encoders, against brute force and float64."""

import gzip
import json
import math
import random
import re
import shutil

import numpy as np
import pytest
import torch
import transformers
from hypothesis import given
from hypothesis import strategies as st
from PIL import Image

from encoders import tiny_backbone, tiny_encoder
from harness import REPOSITORY, assert_same_weights, column, train
from image_files import turned
from raywake import Context, InputError
from raywake.recipes.retrieval import ranking
from raywake.recipes.retrieval.loss import circle_loss
from raywake.recipes.retrieval.pictures import Backbone
from raywake.recipes.retrieval.regions import looks_like_features, read_regions
from raywake.recipes.retrieval.task import Retrieval
from raywake.task import recorded
from raywake.training import evaluation
from retrieval_files import COLOURS, WORDS, line, write_split


@pytest.fixture
def files(tmp_path):
    (data := tmp_path / "data").mkdir()
    for split, images in {"train": 12, "dev": 19, "test": 4}.items():
        write_split(data, split, images)
    encoder = str(tiny_encoder(tmp_path / "encoder", words=WORDS))
    return {"data": str(data), "encoder": encoder, "negative_images": 3, "negative_captions": 2}


def keys(files):
    return [f"task.{key}={value}" for key, value in files.items()]


def by_hand(tmp_path, **settings):
    task = Retrieval(Retrieval.Config(**settings), Context(work_dir=str(tmp_path / "work")))
    task.prepare()
    return task


def records(path):
    return [json.loads(row) for row in path.read_text().splitlines()]


def test_regions_get_locations_a_global_one_first_and_a_cap(tmp_path):
    text = line("a", [[1, 2], [3, 4], [8, 0]], [(10, 10, 60, 35), (0, 0, 120, 50), (1, 1, 2, 2)])
    (path := tmp_path / "f.tsv").write_text(f"image_id\tw\th\tnum_boxes\tboxes\tfeatures\r\n{text}\n")
    [(name, regions)] = read_regions(str(path), 2)
    assert (name, regions.features.tolist()) == ("a", [[4, 2], [1, 2], [3, 4]])
    np.testing.assert_allclose(
        regions.locations, [[0, 0, 1, 1, 1], [0.1, 0.2, 0.6, 0.7, 0.25], [0, 0, 1, 1, 1]]
    )


@pytest.mark.parametrize(
    ("second", "problem"),
    [
        (line("b", [[1, 2]]).replace("AACAPwAA", "AAC*PwAA"), "not base64"),
        (line("b", [[1, 2]] * 2, count=1), "the number of boxes is 1, but the data holds 2"),
        (line("b", [[1, 2]] * 2, count=3), "the number of boxes is 3, but the boxes are 8 numbers"),
        (line("b", [[1, 2, 3]]), "width 3, and those of line 1 have 2"),
        (line("b", [[1, math.nan]]), "NaN"),
        (line("a", [[1, 2]]), "is on line 1 too"),
        (line("b", [[1, 2]]).replace("\t100", "\t0"), "above 0"),
        ("b\t100\t50\n", "has 3 columns"),
    ],
    ids=range(8),
)
def test_bad_features_are_refused_with_file_and_line(tmp_path, second, problem):
    (path := tmp_path / "f.tsv").write_text(line("a", [[1, 2]]) + second)
    with pytest.raises(InputError, match=f"{re.escape(str(path))}, line 2: .*{problem}"):
        list(read_regions(str(path), 100))


def test_captions_in_each_format_give_the_same_scores(tmp_path, files):
    task = by_hand(tmp_path, **files)
    model, ids = task.build_model().eval(), task.tokenizer("picture of red")["input_ids"]
    tokenised = ";".join(" ".join(map(str, row)) for row in (ids, [0] * len(ids), range(len(ids))))
    forms = [
        "test1\tpicture of red\n",
        "\ufeffimage_id\tcaption\r\n\r\ntest1\t picture of red\t\r\n",
        '{"image": "test1", "text": "picture of red"}',
        '{"image_id": "test1", "captions": ["picture of red"]}',
        f"{tokenised};test1;0\n",
    ]
    found = []
    for number, form in enumerate(forms):
        (path := tmp_path / f"{number}.txt").write_text(form, "utf-8")
        other = by_hand(tmp_path / str(number), **files, test=str(path))
        found.append(model(other.collate([other.dataset("test")[0]])).item())
    assert found == pytest.approx([found[0]] * len(forms), abs=1e-6)


@pytest.mark.parametrize(
    ("text", "problem"),
    [
        ("test0\tred\nnone\tred\n", "the image 'none' is not in .*test.features.tsv.gz"),
        ("test0\tred\ntest1 red\n", "two columns"),
        ('{"image": "test0", "text": "red"}\n{"text": "red"}\n', "no image id"),
        ("2 3;0 0;0 1;test0;0\n2 9999;0 0;0 1;test0;1\n", "the token id 9999"),
        ("2 3;0 0;0 1;test0;0\n2 3;0;0 1;test0;1\n", "as many numbers"),
    ],
)
def test_bad_captions_are_refused_with_file_and_line(tmp_path, files, text, problem):
    (tmp_path / "data/test.captions.tsv").write_text(text)
    with pytest.raises(InputError, match=f"test.captions.tsv, line 2: .*{problem}"):
        train(tmp_path / "run", "retrieval", *keys(files))


@pytest.mark.parametrize("scale", [1, 20, 4000])
def test_circle_loss_equals_its_formula_in_float64(scale):
    scores = torch.rand(5, 7, requires_grad=True)
    counted = torch.arange(6) < torch.tensor([6, 3, 1, 0, 6])[:, None]
    found = circle_loss(scores[:, 0], scores[:, 1:], counted, 0.2, scale)
    assert found.isfinite().all()
    assert found[3] == 0
    if scale < 100:  # beyond that the plain formula overflows
        p, n = scores[:, 0].double(), scores[:, 1:].double()
        pull = (-scale * (1.2 - p).detach() * (p - 0.8)).exp()
        wanted = (1 + pull * ((scale * (n + 0.2).detach() * (n - 0.2)).exp() * counted).sum(1)).log().float()
        torch.testing.assert_close(found, wanted)
        torch.testing.assert_close(*(torch.autograd.grad(loss.sum(), scores) for loss in (found, wanted)))


@pytest.mark.parametrize("negatives", ["sampled", "batch"])
def test_the_loss_is_of_pairs_scored_one_by_one_and_no_negative_is_of_the_same_image(
    tmp_path, files, negatives
):
    write_split(tmp_path / "data", "train", 2, captions=5)
    task = by_hand(tmp_path, **files | {"negative_captions": 10}, negatives=negatives)
    model, dataset = task.build_model().eval(), task.dataset("train")
    split, samples = dataset.split, [dataset[index] for index in (0, 3, 9, 5, 1)]
    torch.nn.init.normal_(model.head.score.weight)

    def score(caption, image):
        text, regions = split.captions[caption].text[0], split.store[split.images[image]]
        return plain_score(task, model, text, regions).sigmoid()

    losses = []
    for _, caption, images, captions in samples:
        own = caption // 5
        assert (images, len(captions), {other // 5 for other in captions}) == ([1 - own] * 3, 10, {1 - own})
        if negatives == "batch":
            images, captions = [1 - own], [item.caption for item in samples if item.caption // 5 != own]
        for others in [score(caption, image) for image in images], [score(other, own) for other in captions]:
            losses.append(circle_loss(score(caption, own), torch.stack(others), torch.tensor(True), 0.2, 20))
    torch.testing.assert_close(task.loss(model, task.collate(samples)), torch.stack(losses).mean())


def plain_score(task, model, ids, regions):
    """One pair through an encoder that is as Hugging Face made it, with the text before the regions."""
    encoder = transformers.AutoModel.from_pretrained(task.config.encoder).eval()
    embedded = model.head.embed(*map(torch.tensor, regions))[None]
    last_alone = encoder.encoder.layer[0] if task.config.joint_layers == 1 else encoder.embeddings
    last_alone.register_forward_hook(lambda *parts: torch.cat([parts[2], embedded], 1))
    hidden = encoder(torch.tensor([ids]))[0][0]
    text = hidden[: len(ids)].mean(0) if task.config.pooling == "mean" else hidden[0]
    pooled = model.head.pool_text(text).relu() * model.head.pool_image(hidden[len(ids)]).relu()
    return model.head.score(pooled)[0]


@pytest.mark.parametrize(
    ("kind", "joint_layers", "pooling"),
    [
        *((kind, None, "first") for kind in ("bert", "roberta", "electra", "distilbert")),
        ("bert", 1, "mean"),
        ("roberta", 1, "first"),
        ("electra", 1, "mean"),
        ("distilbert", 3, "mean"),
    ],
)
def test_all_pairs_are_scored_as_the_plain_encoder_scores_each(tmp_path, files, kind, joint_layers, pooling):
    files["encoder"] = str(tiny_encoder(tmp_path / kind, kind, WORDS))
    task = by_hand(tmp_path, **files, joint_layers=joint_layers, pooling=pooling)
    model, rows = task.build_model().eval(), task.dataset("val")
    with torch.no_grad():
        scores = [
            model(task.collate([rows[at] for at in range(start, len(rows))[:5]]))
            for start in range(0, len(rows), 5)
        ]
        matrix, split = rows.matrix(torch.cat(scores).numpy()), rows.split
        assert matrix.shape == (38, 19)
        for caption, image in (0, 0), (37, 18), (5, 16), (20, 2):
            wanted = plain_score(
                task, model, split.captions[caption].text[0], split.store[split.images[image]]
            )
            assert matrix[caption, image] == pytest.approx(wanted.item(), abs=1e-5)


def test_an_encoder_whose_layers_cannot_be_parted_is_refused(tmp_path, files):
    files["encoder"] = str(tiny_encoder(tmp_path / "other", "distilbert", WORDS))
    with pytest.raises(InputError, match=r"task\.joint_layers: .* distilbert .* Set it to null"):
        by_hand(tmp_path, **files, joint_layers=1)


@given(st.lists(st.integers(1, 4), min_size=1, max_size=14), st.integers(1, 30))
def test_recalls_equal_a_sort_that_puts_right_answers_last_among_ties(counts, levels):
    chance = random.Random(levels)
    owners = np.repeat(range(len(counts)), counts)
    scores = np.array([[chance.randrange(levels) for _ in counts] for _ in owners], np.float32)
    right = owners[:, None] == range(len(counts))
    found = ranking.recalls(scores, owners)
    for way, matrix, hits in ("text_to_image", scores, right), ("image_to_text", scores.T, right.T):
        orders = [sorted(zip(-row, hit, strict=True)) for row, hit in zip(matrix, hits, strict=True)]
        ranks = np.array([1 + [hit for _, hit in order].index(True) for order in orders])
        assert [found[f"{way}_r{k}"] for k in (1, 5, 10)] == [(ranks <= k).mean() for k in (1, 5, 10)]
        assert found[f"{way}_mean_rank"] == ranks.mean()
    assert found["mean_r1"] == (found["text_to_image_r1"] + found["image_to_text_r1"]) / 2


def test_equal_images_tie_however_their_scores_were_rounded(tmp_path, files):
    """The last block of images is shorter, and torch rounds its scores otherwise."""
    same = "".join(line(f"test{n}", np.ones((2, 6))) for n in range(17)) + line("test17", np.eye(6))
    (tmp_path / "data/test.features.tsv.gz").write_bytes(gzip.compress(same.encode()))
    (tmp_path / "data/test.captions.tsv").write_text("".join(f"test{n}\tred\n" for n in range(18)))
    task = by_hand(tmp_path, **files)
    task.context.split = "test"
    found = task.summarize({"scores": [torch.tensor([0.5] * 16 + [0.5000001, 0.1])]})
    assert found["text_to_image_r10"] == 0
    assert found["text_to_image_mean_rank"] == pytest.approx((17 * 17 + 18) / 18)


def test_it_says_how_many_images_it_holds_out(tmp_path, files):
    (tmp_path / "data/dev.captions.tsv").unlink()
    task = by_hand(tmp_path, **files, val_fraction=0.25)
    assert (
        "24 captions of 12 images, of which 2 images are held out"
        in recorded(task.context).take_messages()[0][0]
    )
    assert len(task.dataset("val").split.images) == 2


@pytest.mark.parametrize("name", ["absent/", "/no/such/folder"])
def test_a_missing_encoder_folder_is_named(tmp_path, files, name):
    with pytest.raises(InputError, match=f"task.encoder: {name} .* There is no such folder"):
        by_hand(tmp_path, **files | {"encoder": name})


def test_scores_that_are_not_numbers_rank_last():
    found = ranking.recalls(np.full((3, 3), np.nan, np.float32), np.arange(3))
    assert (found["mean_r1"], found["text_to_image_mean_rank"]) == (0, 3)


@pytest.mark.slow
def test_a_resume_is_exact_and_scores_are_the_same_at_any_worker_count(tmp_path, files):
    settings = *keys(files), "eval.batch_size=3"
    whole = train(tmp_path / "whole", "retrieval", *settings)
    train(tmp_path / "cut", "retrieval", *settings, stop_at=2)
    assert_same_weights(
        whole, train(tmp_path / "cut", "retrieval", *settings, "data.loader_workers=1", apart=True)
    )
    again = f"init.weights={whole.path}", "init.use=base", "init.step=6", "train.max_steps=0"
    three = train(tmp_path / "three", "retrieval", *settings, *again, workers=3).metrics[0]
    names = [f"val/base/{name}" for name in ("loss", *ranking.NAMES)]
    assert [three[name] for name in names] == [whole.metrics[-2][name] for name in names]


@pytest.mark.slow
@pytest.mark.parametrize("form", [{}, {"joint_layers": 1, "pooling": "mean"}], ids=["joint", "late"])
def test_it_trains_sharded_with_activation_checkpointing(tmp_path, files, form):
    settings = *keys(files | form), "optim.name=sgd", "task.negatives=batch", "train.batch_size=3"
    plain = train(tmp_path / "plain", "retrieval", *settings, workers=2)
    sharded = "workers.strategy=fsdp", "workers.activation_checkpointing=true"
    run = train(tmp_path / "sharded", "retrieval", *settings, *sharded, workers=2)
    assert_same_weights(plain, run, rtol=1e-3, atol=1e-4)


@pytest.mark.slow
def test_the_papers_config_trains_in_fp16_and_drops_its_rate_twice(tmp_path, files):
    small = (
        "data.loader_workers=0",
        "optim.warmup=2",
        "eval.every=40ep",
        "checkpoint.every=null",
        "log.every=1",
    )
    run = train(tmp_path / "run", "unimo-flickr30k", *keys(files), *small)
    rates = column(run, "train/lr")  # an epoch is one step here
    assert [rates[step] for step in (24, 25, 32, 33, 40)] == pytest.approx([5e-6, 5e-7, 5e-7, 5e-8, 5e-8])
    assert math.isfinite(run.checkpoint("best").metrics["val/ema/mean_r1"])


def test_eval_shows_progress_and_takes_other_files(tmp_path, files, cli, monkeypatch):
    run = train(
        tmp_path / "run", "retrieval", *keys(files), "train.precision=fp16", "train.loss_scale.initial=8"
    )
    monkeypatch.setattr(evaluation, "REPORT_SECONDS", 0)
    status, printed, error = cli("eval", run.path, "--split", "test", "--json", "-o", tmp_path / "out.jsonl")
    assert status == 0, error
    assert "Scoring the ema weights on test: 8 samples, 100%" in error
    assert json.loads(printed) == pytest.approx({k: v for k, v in run.metrics[-1].items() if k != "step"})
    ranked = records(tmp_path / "out.jsonl")
    hits = [row["images"][0]["image"] == row["image"] for row in ranked[:8]]
    assert (np.mean(hits), len(ranked)) == (run.metrics[-1]["test/ema/text_to_image_r1"], 12)
    write_split(tmp_path / "data", "test", 7)
    assert cli("eval", run.path, "--split", "test", "-o", tmp_path / "out.jsonl")[0] == 0
    assert len(records(tmp_path / "out.jsonl")) == 21


@pytest.mark.slow
def test_from_a_folder_of_pictures_to_ranked_results(tmp_path, files, cli):
    chance, captions = random.Random(0), []
    (tmp_path / "pictures/sub").mkdir(parents=True)
    for number in range(16):
        name = f"sub/{WORDS[number % 4]} {number}.png"
        Image.new("RGB", (chance.randint(20, 40), 30), COLOURS[WORDS[number % 4]]).save(
            tmp_path / "pictures" / name
        )
        captions.append(f"{name}\tpicture in {WORDS[number % 4]}\n")
    (tmp_path / "captions.tsv").write_text("".join(captions))
    for kind, name in {"resnet": "features.tsv.gz", "vit": "narrow.tsv"}.items():
        options = "--backbone", tiny_backbone(tmp_path / kind, kind), "--grid", 2
        status, _, error = cli("features", tmp_path / "pictures", "-o", tmp_path / name, *options)
        assert status == 0, error
    _, regions = next(read_regions(str(tmp_path / "features.tsv.gz"), 100))
    assert (regions.features.shape, regions.locations[2].tolist()) == ((5, 16), [0.5, 0, 1, 0.5, 0.25])

    settings = f"task.data={tmp_path}", "train.max_steps=100", "optim.lr=0.003", "task.negatives=batch"
    run = train(
        tmp_path / "run", "retrieval", *keys(files), *settings, "eval.every=100", "checkpoint.every=null"
    )
    assert cli("export", run.path, "-o", tmp_path / "model")[0] == 0
    shutil.rmtree(run.path)
    shutil.rmtree(files["encoder"])
    (tmp_path / "queries.txt").write_text("".join(f"picture in {colour}\n" for colour in COLOURS))

    def predict(source, *overrides):
        status, _, error = cli(
            "predict", tmp_path / "model", tmp_path / source, "-o", tmp_path / "o.jsonl", *overrides
        )
        return error if status else records(tmp_path / "o.jsonl")

    for colour, row in zip(COLOURS, predict("queries.txt", "task.top=4"), strict=True):
        assert [colour in found["image"] for found in row["images"]] == [True] * 4
    for row in predict("features.tsv.gz", f"task.gallery={tmp_path / 'queries.txt'}"):
        assert row["captions"][0]["caption"].split()[-1] in row["image"]
    assert "the features have width 12, and the model takes 16" in predict("narrow.tsv")
    assert "raywake features" in predict("pictures")


def test_the_emoji_set_reads_as_its_notes_describe(tmp_path, files, need):
    need((folder := REPOSITORY.parent / "shared/data/retrieval").is_dir(), "needs the emoji retrieval set")
    task = by_hand(tmp_path, **files | {"data": str(folder)})
    splits = [task.dataset(name).split for name in ("train", "val", "test")]
    assert [(len(item.images), len(item.captions)) for item in splits] == [
        (1232, 2428),
        (100, 198),
        (200, 393),
    ]
    assert splits[2].store[splits[2].images[0]].features.shape == (10, 512)


def test_files_with_every_cell_in_quotes_read_the_same(tmp_path, files):
    plain = by_hand(tmp_path / "plain", **files).dataset("val").split
    for path in (tmp_path / "data").glob("dev.*"):
        text = (gzip.decompress(path.read_bytes()) if path.suffix == ".gz" else path.read_bytes()).decode()
        path.write_text("".join('"' + row.replace("\t", '"\t"') + '"\n' for row in text.splitlines()))
    quoted = by_hand(tmp_path / "quoted", **files).dataset("val").split
    assert quoted.captions == plain.captions
    assert np.array_equal(quoted.store["dev3"].features, plain.store["dev3"].features)
    kinds = {path.name.split(".")[1]: looks_like_features(str(path)) for path in tmp_path.glob("data/dev.*")}
    assert kinds == {"captions": False, "features": True}


def test_a_photo_keeps_its_upright_size_though_it_is_decoded_smaller(tmp_path):
    backbone = Backbone(str(tiny_backbone(tmp_path / "resnet", "resnet")), 2, torch.device("cpu"))
    upright = Image.linear_gradient("L").resize((900, 1200))
    upright.save(tmp_path / "a.png")
    upright.transpose(Image.Transpose.ROTATE_90).save(tmp_path / "a.jpg", exif=turned(6), quality=95)
    (size, pixels), (same_size, same_pixels) = (backbone.read(tmp_path / name) for name in ("a.png", "a.jpg"))
    assert size == same_size == (900, 1200)
    torch.testing.assert_close(same_pixels, pixels, atol=0.05, rtol=0)
