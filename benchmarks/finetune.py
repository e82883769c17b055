"""LoRA on SmolLM2-135M-Instruct beside TRL's SFTTrainer, from the same weights and on the same batches.

pip install --no-deps --target /tmp/trl trl==1.20.0    # it then runs on our torch, transformers and peft
PYTHONPATH=/tmp/trl python benchmarks/finetune.py

Both train in fp32 on the CPU, with no activation checkpointing, and only Raywake keeps an EMA. TRL tokenizes
the chats and finds their answers itself. With packing, it is then told which chats share a row.
The exit status is 1 if a step's losses differ by 1% or more.
"""

import argparse
import ast
import json
import multiprocessing
import statistics
import sys
import sysconfig
import tempfile
import time
from concurrent.futures import ProcessPoolExecutor
from pathlib import Path
from typing import Any, NamedTuple

import torch

MODEL = "HuggingFaceTB/SmolLM2-135M-Instruct"
LORA = {"r": 8, "lora_alpha": 16, "target_modules": "all-linear"}
LR, CONTEXT = 3e-4, 512
WARM_UP = 1  # steps that are not timed


class Layout(NamedTuple):
    is_packed: bool
    batch_size: int
    micro_batch_size: int


LAYOUTS = {"padded": Layout(False, 4, 4), "packed": Layout(True, 2, 1)}


class Steps(NamedTuple):
    losses: list[float]
    seconds: list[float]


def write_chats(path: Path) -> None:
    """Questions on the functions of Python's standard library, which their docstrings answer."""
    chats = []
    for file in sorted(Path(sysconfig.get_path("stdlib")).glob("[a-f]*.py")):
        for node in ast.walk(ast.parse(file.read_bytes())):
            if isinstance(node, ast.FunctionDef) and 80 < len(answer := ast.get_docstring(node) or "") < 800:
                question = f"What does {node.name}({ast.unparse(node.args)}) in Python's {file.stem} do?"
                chats.append(
                    [{"role": "user", "content": question}, {"role": "assistant", "content": answer}]
                )
    path.write_text("".join(json.dumps({"messages": chat}) + "\n" for chat in chats))


def config(folder: Path, layout: Layout, steps: int, threads: int) -> dict[str, Any]:
    task = {"model": MODEL, "files": str(folder / "chats.jsonl"), "lora": LORA, "val_fraction": 0}
    return {
        "run": {"dir": str(folder / "run")},
        "task": {"name": "language_model", "context": CONTEXT, "packing": layout.is_packed, **task},
        "workers": {"count": 0, "threads": threads, "gpu": False},
        "data": {"shuffle": False},
        "train": {
            "batch_size": layout.batch_size,
            "micro_batch_size": layout.micro_batch_size,
            "max_steps": steps,
        },
        "optim": {"lr": LR, "weight_decay": 0},
        "ema": {"decay": 0.9, "warmup": "ratio"},
        "eval": {"every": None},
        "checkpoint": {"every": None, "every_seconds": None},
        "log": {"every": 1, "tensorboard": False},
    }


def start(folder: Path, layout: Layout) -> list[list[int]]:
    """Save the adapter that Raywake starts from. Returns the chats of each of its rows."""
    import raywake_service
    from raywake import Context
    from raywake.recipes.language_model.task import LanguageModel

    keys = config(folder, layout, 0, 1)
    raywake_service.train(keys, overwrite=True)
    raywake_service.load(folder / "run", "base").save_pretrained(folder / "adapter")
    with tempfile.TemporaryDirectory() as work:
        task = LanguageModel(LanguageModel.Config(**keys["task"]), Context(work_dir=work))
        task.prepare()
        rows = task.dataset("train")
        return [rows.numbers(index) for index in range(len(rows))]


def raywake(folder: Path, layout: Layout, steps: int, threads: int) -> tuple[Steps, list[float]]:
    """Also each step's tokens, without padding."""
    import raywake_service

    raywake_service.train(config(folder, layout, steps, threads), overwrite=True)
    rows = raywake_service.Run(folder / "run").metrics
    return (
        Steps([row["train/loss"] for row in rows], [1 / row["train/steps_per_s"] for row in rows]),
        [row["train/tokens_per_sample"] * layout.batch_size for row in rows],
    )


def trl(folder: Path, layout: Layout, steps: int, threads: int, rows: list[list[int]]) -> Steps:
    import datasets
    import peft
    import transformers
    from trl import SFTConfig, SFTTrainer

    torch.set_num_threads(threads)
    datasets.disable_progress_bars()
    seconds: list[float] = []

    class Clock(transformers.TrainerCallback):
        def on_step_begin(self, *arguments: Any, **keywords: Any) -> None:
            self.began = time.perf_counter()

        def on_step_end(self, *arguments: Any, **keywords: Any) -> None:
            seconds.append(time.perf_counter() - self.began)

    base = transformers.AutoModelForCausalLM.from_pretrained(MODEL, dtype="float32")
    settings = SFTConfig(
        str(folder / "trl"),
        assistant_only_loss=True,
        max_length=CONTEXT + 1,
        pad_to_multiple_of=None,
        per_device_train_batch_size=layout.micro_batch_size,
        gradient_accumulation_steps=layout.batch_size // layout.micro_batch_size,
        train_sampling_strategy="sequential",
        max_steps=steps,
        learning_rate=LR,
        lr_scheduler_type="constant",
        use_cpu=True,
        bf16=False,
        gradient_checkpointing=False,
        logging_steps=1,
        save_strategy="no",
        report_to="none",
        disable_tqdm=True,
    )
    trainer = SFTTrainer(
        peft.PeftModel.from_pretrained(base, folder / "adapter", is_trainable=True),
        settings,
        train_dataset=datasets.Dataset.from_list([*map(json.loads, (folder / "chats.jsonl").open())]),
        callbacks=[Clock()],
    )
    trainer.remove_callback(transformers.PrinterCallback)
    if layout.is_packed:
        chats = list(trainer.train_dataset)
        trainer.train_dataset = datasets.Dataset.from_list(
            [joined([chats[at] for at in row]) for row in rows]
        )
    trainer.train()
    return Steps([entry["loss"] for entry in trainer.state.log_history if "loss" in entry], seconds)


def joined(chats: list[dict[str, Any]]) -> dict[str, list[int]]:
    """A row as TRL's own packing makes it."""
    row = {name: [item for chat in chats for item in chat[name]] for name in ("input_ids", "labels")}
    return row | {"seq_lengths": [len(chat["input_ids"]) for chat in chats]}


def apart(function: Any, *arguments: Any) -> Any:
    """In a new process, so that neither trainer gets the other's settings or memory."""
    with ProcessPoolExecutor(1, multiprocessing.get_context("spawn")) as pool:
        return pool.submit(function, *arguments).result()


def compare(name: str, steps: int, rounds: int, threads: int) -> bool:
    layout, rates, worst = LAYOUTS[name], [], 0.0
    with tempfile.TemporaryDirectory() as temporary:
        write_chats((folder := Path(temporary)) / "chats.jsonl")
        rows = apart(start, folder, layout)
        for _ in range(rounds):
            ours, tokens = apart(raywake, folder, layout, steps, threads)
            theirs = apart(trl, folder, layout, steps, threads, rows)
            rates.append([sum(tokens[WARM_UP:]) / sum(run.seconds[WARM_UP:]) for run in (ours, theirs)])
            worst = max(worst, *(abs(a / b - 1) for a, b in zip(ours.losses, theirs.losses, strict=True)))
    for label, run, column in zip(("Raywake", "TRL"), (ours, theirs), zip(*rates, strict=True), strict=True):
        losses = " ".join(f"{loss:.4f}" for loss in run.losses)
        print(f"{name}, {label}: {statistics.median(column):,.0f} tokens/s; losses {losses}")
    ratios = [mine / peers for mine, peers in rates]
    speed = f"{statistics.median(ratios):.2f}x ({min(ratios):.2f}-{max(ratios):.2f})"
    print(f"{name}: {speed} the tokens a second; the losses differ by at most {worst:.4%}", flush=True)
    return worst < 0.01


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("--only", choices=LAYOUTS)
    parser.add_argument("--steps", type=int, default=6)
    parser.add_argument("--rounds", type=int, default=3)
    parser.add_argument("--threads", type=int, default=torch.get_num_threads())
    options = parser.parse_args()
    if options.steps <= WARM_UP:
        parser.error(f"--steps must be more than {WARM_UP}, which is not timed")
    names = [options.only] if options.only else LAYOUTS
    agreed = [compare(name, options.steps, options.rounds, options.threads) for name in names]
    sys.exit(0 if all(agreed) else 1)


if __name__ == "__main__":
    main()
