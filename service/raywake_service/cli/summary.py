"""What the terminal shows of a run. Names and paths go through `Text`, so none is read as markup."""

import shlex
from collections.abc import Mapping, Sequence
from typing import Any

from rich import box
from rich.console import Console
from rich.table import Table
from rich.text import Text

from raywake.checkpoint import store
from raywake.data.sampling.skips import Skips
from raywake_service.pages.views import Summary
from raywake_service.runs.run import StoredRun


def _number(value: float | None) -> str:
    return "-" if value is None else f"{value:.4f}"


def _scores(row: Mapping[str, Any]) -> dict[str, Any]:
    return {
        name: value for name, value in row.items() if name.count("/") >= 2 and name.split("/")[0] != "train"
    }


def print_scores(scores: Mapping[str, float | None]) -> None:
    """A row for each metric and a column for each set of weights; the other way round if there are many."""
    cells = {}
    for full_name, value in scores.items():
        split, weights, name = full_name.split("/", 2)
        cells[f"{split} {name}", "EMA" if weights == "ema" else weights] = value
    rows, columns = (list(dict.fromkeys(labels)) for labels in zip(*cells, strict=True))
    if len(columns) > max(3, len(rows)):
        rows, columns, cells = columns, rows, {key[::-1]: value for key, value in cells.items()}
    table = Table("", box=box.SIMPLE_HEAD, show_edge=False)
    for label in columns:
        table.add_column(Text(label), justify="right")
    for label in rows:
        table.add_row(Text(label), *(_number(cells.get((label, column))) for column in columns))
    Console().print(table)


def print_run(run: StoredRun) -> None:
    console = Console(soft_wrap=True, highlight=False)

    def say(text: str = "", style: str = "") -> None:
        console.print(Text(text, style))

    say(f"{run.path}: {run.status} at step {run.step}", "bold")
    if run.stop_reason:
        say(f"It ended early: {run.stop_reason}")
    if run.record.error:
        say(run.record.error, "red")
    if run.record.rollbacks or run.record.skips:
        say()
        print_rollbacks(run)
    test = run.record.test
    if validated := [row for row in run.history if _scores(row)]:
        say(f"\nScores at step {validated[-1]['step']}", "bold")
        print_scores(_scores(validated[-1]))
    if test:
        say(f"\nTest with the best checkpoint, of step {test['step']}", "bold")
        print_scores(_scores(test))
    for problem in store.problems(run.folder, run.config) if run.status != "running" else ():
        say(f"\nWarning: {problem}", "yellow")
    if not run.checkpoints:
        say("\nThere is no checkpoint.")
        return

    monitor = run.config.monitor
    ranked = any(item.score(monitor) is not None for item in run.checkpoints)
    best = "highest" if run.config.mode == "max" else "lowest"
    say(
        f"\nCheckpoints (the best, with the {best} {monitor}, is step {run.best_step})"
        if ranked
        else "\nCheckpoints",
        "bold",
    )
    width = len(str(run.checkpoints[-1].step))
    for item in run.checkpoints:
        score = (
            f"{_number(item.score(monitor)):>8} {'best' if item.step == run.best_step else '':4}"
            if ranked
            else ""
        )
        say(f"  step {item.step:>{width}} {score} {item.path}")
    if final := run.final:
        say(f"\nFinal model, of step {final.step}", "bold")
        say(f"  {final.path}")
    say("\nNext", "bold")
    if run.config.posthoc:
        say(f"  raywake eval {shlex.quote(run.path)} --sigma-rel 0.02,0.05,0.1,0.2")
    say(f"  raywake export {shlex.quote(run.path)} -o model.safetensors")


def print_rollbacks(run: StoredRun) -> None:
    for item in run.record.rollbacks:
        skipping = f", skipping the batches of steps {Skips.of(item.steps)}" if item.steps else ""
        print(f"Rolled back from step {item.from_step} to step {item.step}{skipping}.")
        print(f"  The later steps are in {(run.folder / item.folder).address}")
    if skips := run.record.skips:
        print(f"Batches skipped in all: {len(skips)} ({skips})")


def print_runs(runs: Sequence[Summary]) -> None:
    rows = [("RUN", "STATUS", "STEP", "TASK", "BEST")]
    for run in runs:
        best = (
            ""
            if run.best_score is None
            else f"{run.monitor} {_number(run.best_score)} at step {run.best_step}"
        )
        rows.append((run.name, run.status, str(run.step), run.task or "", best))
    print_table(rows)


def print_table(rows: Sequence[Sequence[str]]) -> None:
    """Lines are never wrapped, so that a path can be copied."""
    widths = [max(map(len, column)) for column in zip(*rows, strict=True)]
    for row in rows:
        print("  ".join(cell.ljust(width) for cell, width in zip(row, widths, strict=True)).rstrip())
