"""Runs under a release. Fills the present directory with what a user stores, and `expected/` with what the
release itself makes of that."""

import base64
import json
import shutil
from itertools import islice
from pathlib import Path

import numpy as np
import torch
from PIL import Image

import harness
import release_program as program
from raywake.streaming import ShardWriter, StreamingDataset
from releases import command, imported_files

COLOURS = {"red": (200, 0, 0), "blue": (0, 0, 200)}


class Host(harness.PlainHost):
    """Stops after step `stop_at`, however often the validations before it have asked."""

    def stop_requested(self):
        return any(getattr(event, "step", 0) + 1 == self.stop_at for event in self.events)


harness.PlainHost = Host  # in each rank too, which imports this file


def write(path, text):
    Path(path).parent.mkdir(parents=True, exist_ok=True)
    Path(path).write_text(text, "utf-8")


def make_inputs():
    from encoders import HAN, tiny_encoder  # late: each rank imports this file

    chance = np.random.default_rng(0)
    tiny_encoder(Path("encoder"), words=COLOURS)
    write("text.txt", "".join(f"{number} squared is {number**2}.\n" for number in range(200)))
    write("queries.txt", "red\nblue\n")

    for name, colour in COLOURS.items():
        Path("pictures", name).mkdir(parents=True)
        for number in range(15):
            pixels = chance.integers(0, 50, (8, 8, 3)) + colour
            Image.fromarray(pixels.astype(np.uint8)).save(f"pictures/{name}/{number}.png")

    entities = f"{HAN[0]} B-PER\n{HAN[1]} E-PER\n", f"{HAN[2]} S-LOC\n"
    write("tags.conll", "\n".join(f"{HAN[10 + at]} O\n{entities[at % 2]}" for at in range(20)))
    write("vectors.txt", f"{HAN[:2]} 0.1 0.7 -1\n{HAN[11] + HAN[2]} 0.9 0.2 1\n")
    write("sentences.txt", f"{HAN[10]}{HAN[:2]}\n{HAN[11]}{HAN[2]}\n")

    def encoded(values):
        return base64.b64encode(np.asarray(values, "<f4").tobytes()).decode()

    for split, count in {"train": 20, "dev": 4}.items():
        features = [encoded(np.eye(6)[at % 2] + chance.normal(0, 0.3, (2, 6))) for at in range(count)]
        start = f"100\t50\t2\t{encoded([(0, 0, 10, 10)] * 2)}"
        rows = [f"{split}{at}\t{start}\t{item}\t{encoded([1, 1])}\n" for at, item in enumerate(features)]
        write(f"pairs/{split}.features.tsv", "".join(rows))
        rows = [f"{split}{at}\t{[*COLOURS][at % 2]} {chr(ord('a') + at)}\n" for at in range(count)]
        write(f"pairs/{split}.captions.tsv", "".join(rows))


def store_shards():
    for name, options in {**program.SHARDS, "cached": {"compression": "zstd"}}.items():
        with ShardWriter(f"shards/{name}", program.COLUMNS, size_limit=1000, **options) as writer:
            for sample in program.samples():
                writer.write(sample)
    list(StreamingDataset("shards/cached", "cache"))
    for file in Path("shards/cached").glob("shard.*"):
        file.unlink()  # so that only the cache has the samples
    write("expected/shard-info.json", command("shard", "info", "shards/zstd", "--json"))


def store_positions():
    positions, rests = {}, {}
    for name, loader in program.loaders().items():
        list(loader)
        batches = iter(loader)
        list(islice(batches, 3))
        positions[name] = loader.state_dict()
        rests[name] = [[*map(program.ids, batches)], [*map(program.ids, loader)]]
    write("positions.json", json.dumps(positions))
    write("expected/batches.json", json.dumps(rests))


def store_own_loop():
    torch.save(program.own_loop(range(program.STOP))[0], "own-loop.pt")
    torch.save(program.own_loop(range(program.STEPS))[1], "expected/own-loop.pt")


def store_run(name, task, workers, overrides):
    """`finished/NAME` is never interrupted, and `stopped/NAME` is the same job."""
    here, expected = Path.cwd(), Path("expected", name)
    for kind, stop_at in {"finished": None, "stopped": program.STOP}.items():
        path = here / kind / name
        run = harness.train(path, task, *overrides, workers=workers, stop_at=stop_at, directory=here)
        assert (run.status, run.step) == (kind, stop_at or program.STEPS)
        assert task != program.OWN or f"Raywake is at {program.raywake.__file__}" in run.notes
        write(expected / f"show-{kind}.json", command("show", path, "--json"))
        write(expected / f"run-{kind}.json", json.dumps(program.describe_run(path)))
    for file, options in program.exports(name).items():
        command("export", f"finished/{name}", "-o", expected / file, *options)
    command("export", f"finished/{name}", "-o", f"exports/{name}")
    write(expected / "scores.json", command("eval", f"exports/{name}", "--json"))
    if source := program.TO_PREDICT.get(name):
        command("predict", f"exports/{name}", source, "-o", expected / "predictions.jsonl")


if __name__ == "__main__":
    torch.set_num_threads(1)
    shutil.copy(program.__file__, ".")
    make_inputs()
    store_shards()
    store_positions()
    store_own_loop()
    for name, job in program.RUNS.items():
        store_run(name, *job)
    print(imported_files())
