"""Parquet and WebDataset tars in place, beside Hugging Face's streaming, the webdataset package and torch.

    python -P benchmarks/formats.py [--only parquet photos folder scale]

Contenders take turns in one process, and each one's best shuffled epoch counts. Run it on an idle machine.
"""

import argparse
import io
import os
import shlex
import shutil
import subprocess
import sys
import tarfile
import tempfile
import time
from collections.abc import Callable, Iterable
from pathlib import Path
from typing import Any

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq
import torch
from PIL import Image
from torch.utils.data import DataLoader

from raywake.data import Loader
from raywake.streaming import ShardWriter, StreamingDataset

BATCH = 64
ROWS, LENGTH, VOCABULARY = 40_000, 1024, 50_000
PHOTOS, TARS, SIDE = 640, 4, 224
Epoch = Callable[[], Iterable[Any]]


def best_rates(contenders: dict[str, Epoch], samples: int, rounds: int) -> dict[str, float]:
    """Samples a second, from making the dataset to its last batch."""
    rates = dict.fromkeys(contenders, 0.0)
    for _ in range(rounds):
        for name, epoch in contenders.items():
            os.sync()
            started = time.perf_counter()
            count = sum(len(batch["tokens"] if isinstance(batch, dict) else batch) for batch in epoch())
            rates[name] = max(rates[name], count / (time.perf_counter() - started))
            if count != samples:
                raise SystemExit(f"{name} gave {count} samples of {samples}.")
    return rates


def show(title: str, rates: dict[str, float]) -> None:
    """Each rate, and the first one's ratio to it."""
    print(f"| {title} | Samples a second | Raywake's ratio |\n|---|---|---|")
    for name, rate in rates.items():
        print(f"| {name} | {rate:,.0f} | {next(iter(rates.values())) / rate:.2f}x |")
    print(flush=True)


def parquet(scratch: Path, rounds: int) -> None:
    import datasets

    # Ids whose frequency falls as one over their rank, as words' do.
    tokens = (VOCABULARY ** np.random.default_rng(0).random((ROWS, LENGTH), np.float32)).astype(np.int32)
    files = [scratch / f"tokens/{number}.parquet" for number in range(8)]
    files[0].parent.mkdir()
    for file, part in zip(files, np.split(tokens, len(files)), strict=True):
        pq.write_table(pa.table({"tokens": list(part)}), file, row_group_size=1000)
    for size in ("4MB", "64MB"):
        with ShardWriter(scratch / size, {"tokens": f"ndarray:int32:{LENGTH}"}, size_limit=size) as writer:
            for row in tokens:
                writer.write({"tokens": row})

    def ours(cache: str | Path) -> Loader:
        return Loader(StreamingDataset(scratch / "tokens", cache), BATCH)

    def hugging_face(workers: int) -> Epoch:
        def epoch() -> DataLoader:
            stream = datasets.IterableDataset.from_parquet(list(map(str, files)), cache_dir=str(scratch))
            shuffled = stream.shuffle(seed=0, buffer_size=10_000).with_format("torch")
            return DataLoader(shuffled, BATCH, num_workers=workers)

        return epoch

    def all_in_memory() -> Iterable[np.ndarray]:
        parts = [pq.read_table(file)["tokens"].combine_chunks().values.to_numpy() for file in files]
        rows = np.concatenate(parts).reshape(ROWS, LENGTH)
        return (rows[chosen] for chosen in np.random.default_rng(0).permutation(ROWS).reshape(-1, BATCH))

    cold = {
        "Raywake": lambda: ours(tempfile.mkdtemp(dir=scratch)),
        "Hugging Face streaming": hugging_face(0),
        "The same with 2 workers": hugging_face(2),
        "pyarrow into memory, and a gather": all_in_memory,
    }
    show("Token Parquet, empty cache", best_rates(cold, ROWS, rounds))
    warm = {
        "Raywake": lambda: ours(scratch / "warm"),
        "MDS, in shards of a row group's 4 MB": lambda: Loader(StreamingDataset(scratch / "4MB"), BATCH),
        "MDS, in shards of 64 MB": lambda: Loader(StreamingDataset(scratch / "64MB"), BATCH),
    }
    show("Token Parquet, warm cache", best_rates(warm, ROWS, 5 * rounds))

    state = ours(scratch / "warm").state_dict() | {"batch": ROWS // BATCH * 99 // 100}
    for cache in ("warm", "empty"):
        started = time.perf_counter()
        loader = ours(scratch / cache)
        loader.load_state_dict(state)
        next(iter(loader))
        print(f"From opening to the first batch at 99%, {cache} cache: {time.perf_counter() - started:.2f} s")
    print()


def cropped(image: Image.Image) -> np.ndarray:
    margin = (image.width - image.height) / 2
    box = margin, 0, image.width - margin, image.height
    return np.array(image.resize((SIDE, SIDE), Image.Resampling.BILINEAR, box))


class FilesInMemory(torch.utils.data.Dataset):
    def __init__(self, files: list[bytes]) -> None:
        self.files = files

    def __len__(self) -> int:
        return len(self.files)

    def __getitem__(self, index: int) -> np.ndarray:
        return cropped(Image.open(io.BytesIO(self.files[index])))


def photos(scratch: Path, rounds: int) -> None:
    for size in ((1600, 1200), (500, 375)):
        show(
            f"JPEGs of {size[0]} x {size[1]}, to {SIDE} pixels",
            photo_rates(scratch / f"{size[0]}", size, rounds),
        )


def photo_rates(folder: Path, size: tuple[int, int], rounds: int) -> dict[str, float]:
    import webdataset
    from sklearn.datasets import load_sample_images

    files = []
    for pixels in load_sample_images().images:
        Image.fromarray(pixels).resize(size).save(file := io.BytesIO(), "JPEG", quality=90)
        files.append(file.getvalue())
    files *= PHOTOS // len(files)
    folder.mkdir()
    for part in range(TARS):
        with tarfile.open(folder / f"{part}.tar", "w") as tar:
            for number in range(part, PHOTOS, TARS):
                member = tarfile.TarInfo(f"{number}.jpg")
                member.size = len(files[number])
                tar.addfile(member, io.BytesIO(files[number]))

    def transform(sample: dict[str, Any]) -> np.ndarray:
        return cropped(sample["jpg"])

    def package() -> DataLoader:
        tars = webdataset.WebDataset(list(map(str, folder.iterdir())), shardshuffle=TARS)
        return DataLoader(tars.shuffle(100).decode("pil").map(transform), BATCH, num_workers=2)

    contenders: dict[str, Epoch] = {
        "Raywake": lambda: Loader(StreamingDataset(folder, min_image_size=SIDE, transform=transform), BATCH),
        "DataLoader, 2 workers": lambda: DataLoader(FilesInMemory(files), BATCH, shuffle=True, num_workers=2),
        "webdataset, 2 workers": package,
    }
    return best_rates(contenders, PHOTOS, rounds)


def photo_folder(scratch: Path, rounds: int) -> None:
    """The peak memory of a whole `classification` run, which is one process."""
    from sklearn.datasets import load_sample_images

    print("| An epoch of 600 photos | Seconds | Peak MB |\n|---|---|---|")
    for size in ((4000, 3000), (64, 48)):
        folder = scratch / str(size[0])
        for label, pixels in enumerate(load_sample_images().images):
            (folder / str(label)).mkdir(parents=True)
            Image.fromarray(pixels).resize(size).save(photo := folder / f"{label}/0.jpg", quality=90)
            for number in range(1, 300):
                os.link(photo, folder / f"{label}/{number}.jpg")
        keys = f"task.train={folder}", f"run.dir={folder}-run", "workers.count=0", "train.epochs=1"
        command = [sys.executable, "-m", "raywake_service", "train", "digits", *keys]
        started = time.perf_counter()
        with subprocess.Popen(command, stdout=subprocess.DEVNULL, stderr=subprocess.DEVNULL) as process:
            peak = 0
            while process.poll() is None:  # the kernel's own figure at exit would count this process too
                status = Path(f"/proc/{process.pid}/status").read_text()
                peak = max(peak, int(status.partition("VmHWM:")[2].partition("kB")[0] or 0))
                time.sleep(0.1)
        if process.returncode:
            raise SystemExit(f"This failed: {shlex.join(command)}")
        print(f"| {size[0]} x {size[1]} | {time.perf_counter() - started:.0f} | {peak / 1024:.0f} |")
    print()


FIRST_BATCHES = """
import sys, time, itertools, pyarrow, raywake.data, raywake.streaming
def private():
    return next(int(line.split()[1]) for line in open("/proc/self/status") if line.startswith("RssAnon"))
make, before, started = raywake.data.Loader, private(), time.perf_counter()
batches = iter(make(raywake.streaming.StreamingDataset(*sys.argv[1:]), 64))
next(batches)
seconds, _ = time.perf_counter() - started, list(map(len, itertools.islice(batches, 200)))
peak = pyarrow.default_memory_pool().max_memory()
print(f"{seconds:.1f} | {(private() - before) / 1024:.0f} | {peak / 2**20:.0f}")
"""


def scale(scratch: Path, rounds: int) -> None:
    """Each case is a process of its own."""
    tokens = np.random.default_rng(0).integers(VOCABULARY, size=(2**18, LENGTH), dtype=np.int32)
    table = pa.table({"tokens": pa.FixedSizeListArray.from_arrays(tokens.ravel(), LENGTH)})
    pq.write_table(table, scratch / "large.parquet", row_group_size=len(table))
    (scratch / "many").mkdir()
    pq.write_table(table[:16], scratch / "small.parquet")
    for number in range(10_000):
        shutil.copy(scratch / "small.parquet", scratch / f"many/{number}.parquet")
    print("| Parquet | Seconds to the first batch | 200 batches on: private MB | Arrow's peak MB |")
    print("|---|---|---|---|")
    for title, name in {"One row group of 1 GB": "large.parquet", "10,000 files": "many"}.items():
        for cache in ("empty", "warm"):
            command = [sys.executable, "-c", FIRST_BATCHES, scratch / name, scratch / "cache"]
            print(f"| {title}, {cache} cache | {subprocess.check_output(command, text=True).strip()} |")


def main() -> None:
    parts = {"parquet": parquet, "photos": photos, "folder": photo_folder, "scale": scale}
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("--only", choices=parts, nargs="+", default=list(parts))
    parser.add_argument("--rounds", type=int, default=3)
    options = parser.parse_args()
    torch.set_num_threads(1)
    for name in options.only:
        with tempfile.TemporaryDirectory(prefix="raywake-") as scratch:
            os.environ["XDG_CACHE_HOME"] = scratch
            parts[name](Path(scratch), options.rounds)


if __name__ == "__main__":
    main()
