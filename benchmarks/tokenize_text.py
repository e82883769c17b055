"""Text through a tokenizer: `language_model`'s preparation, beside one call and Hugging Face's datasets.

python benchmarks/tokenize_text.py [--megabytes 500] [--tokenizer NAME]

Each runs in a process of its own. Memory is the peak of that process and its children together, with pages
that they share counted once. Time starts after the imports.
"""

import argparse
import multiprocessing
import os
import tempfile
import time
from collections.abc import Callable
from contextlib import suppress
from importlib.util import find_spec
from multiprocessing.connection import Connection
from pathlib import Path
from typing import Any

import psutil

ONE_CALL_BYTES = 8 * 10**6  # more would not fit in memory
Work = Callable[[], int]  # gives the number of tokens


def raywake(folder: Path, text: Path) -> Work:
    from raywake import Context
    from raywake.recipes.language_model.task import LanguageModel

    config = LanguageModel.Config(files=[str(text)], tokenizer=str(folder / "tokenizer"), val_fraction=0)
    task = LanguageModel(config, Context(work_dir=str(folder / "prepared")))
    load_tokenizer(folder)

    def work() -> int:
        task.prepare()
        (folder / "assets").mkdir()
        task.save_assets(folder / "assets")
        return len(task.dataset("train") or ()) * task.window

    return work


def resumed(folder: Path, text: Path) -> Work:
    from raywake import Context
    from raywake.recipes.language_model.task import LanguageModel

    config = LanguageModel.Config(files=[str(text)], tokenizer=str(folder / "tokenizer"), val_fraction=0)
    task = LanguageModel(config, Context(work_dir=str(folder / "prepared")))
    task.load_assets(folder / "assets")
    return lambda: len(task.dataset("train") or ()) * task.window


def one_call(folder: Path, text: Path) -> Work:
    tokenizer = load_tokenizer(folder)
    return lambda: len(tokenizer.encode(text.read_text("utf-8"), add_special_tokens=False, verbose=False))


def datasets_map(folder: Path, text: Path) -> Work:
    """As transformers' run_clm.py does it, a line at a time, with a process for each core."""
    import datasets
    import pyarrow.compute as pc

    datasets.disable_progress_bars()
    tokenizer = load_tokenizer(folder)

    def encode(rows: dict[str, list[str]]) -> dict[str, list[list[int]]]:
        return {"ids": tokenizer(rows["text"], add_special_tokens=False, verbose=False)["input_ids"]}

    def work() -> int:
        lines = datasets.Dataset.from_text(str(text), cache_dir=str(folder / "cache"), keep_linebreaks=True)
        tokens = lines.map(encode, batched=True, num_proc=os.cpu_count(), remove_columns=["text"])
        return pc.sum(pc.list_value_length(tokens.data["ids"])).as_py()

    return work


def load_tokenizer(folder: Path) -> Any:
    import transformers

    return transformers.AutoTokenizer.from_pretrained(folder / "tokenizer")


def write_inputs(folder: Path, size: int, name: str | None) -> None:
    """The standard library's source, repeated. Without a name, a byte-level BPE is trained on it."""
    import tokenizers
    import transformers

    from raywake.recipes.language_model.text import standard_library

    source = "".join(path.read_text("utf-8") for path in standard_library())
    data = source.encode()
    for file, total in {"text.txt": size, "start.txt": min(size, ONE_CALL_BYTES)}.items():
        with (folder / file).open("wb") as text:
            for start in range(0, total, len(data)):
                text.write(data[: total - start].decode(errors="ignore").encode())
    if name:
        tokenizer = transformers.AutoTokenizer.from_pretrained(name)
    else:
        trained = tokenizers.ByteLevelBPETokenizer()
        trained.train_from_iterator(source.splitlines(keepends=True), vocab_size=16_000, show_progress=False)
        trained.save(str(folder / "tokenizer.json"))
        tokenizer = transformers.PreTrainedTokenizerFast(tokenizer_file=str(folder / "tokenizer.json"))
    tokenizer.save_pretrained(folder / "tokenizer")


def timed(contender: Callable[[Path, Path], Work], folder: Path, text: Path, results: Connection) -> None:
    work = contender(folder, text)
    began = time.perf_counter()
    tokens = work()
    seconds = time.perf_counter() - began
    own_peak = int(Path("/proc/self/status").read_text().partition("VmHWM:")[2].split()[0]) * 1024
    results.send((tokens, seconds, own_peak))


def measure(name: str, contender: Callable[[Path, Path], Work], folder: Path, text: Path) -> None:
    processes = multiprocessing.get_context("spawn")
    ours, theirs = processes.Pipe()
    process = processes.Process(target=timed, args=(contender, folder, text, theirs))
    process.start()
    peak = 0
    while process.is_alive():
        with suppress(psutil.Error):
            parent = psutil.Process(process.pid)
            if children := parent.children(recursive=True):
                peak = max(peak, sum(item.memory_full_info().pss for item in (parent, *children)))
        process.join(0.25)
    if process.exitcode:
        raise SystemExit(f"{name} failed.")
    tokens, seconds, own_peak = ours.recv()
    size = text.stat().st_size / 1e6
    print(
        f"{name:<18} {size:5.0f} MB {tokens / 1e6:7.2f}M tokens {seconds:8.2f} s {size / seconds:9.2f} MB/s "
        f"peak {max(peak, own_peak) / 1e6:6,.0f} MB",
        flush=True,
    )


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--megabytes", type=float, default=500)
    parser.add_argument("--tokenizer", help="a Hugging Face name or folder")
    options = parser.parse_args()
    with tempfile.TemporaryDirectory() as temporary:
        folder = Path(temporary)
        write_inputs(folder, int(options.megabytes * 1e6), options.tokenizer)
        measure("Raywake", raywake, folder, folder / "text.txt")
        measure("Raywake, resumed", resumed, folder, folder / "text.txt")
        measure("One call", one_call, folder, folder / "start.txt")
        if find_spec("datasets"):
            measure("datasets.map", datasets_map, folder, folder / "text.txt")
        else:
            print("datasets.map is left out: it needs `pip install datasets`.")


if __name__ == "__main__":
    main()
