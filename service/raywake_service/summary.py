"""What the terminal shows of a run. Names and paths go through `Text`, so none is read as markup."""

import shlex
from collections.abc import Mapping
from typing import Any

from rich import box
from rich.console import Console
from rich.table import Table
from rich.text import Text

from raywake_service.runs import Run


def _number(value: float | None) -> str:
    return "-" if value is None else f"{value:.4f}"


def _scores(row: Mapping[str, Any]) -> dict[str, Any]:
    return {
        name: value for name, value in row.items() if name.count("/") >= 2 and name.split("/")[0] != "train"
    }


def score_table(scores: Mapping[str, float | None]) -> Table:
    """A row for each metric, and a column for each set of weights."""
    cells: dict[str, dict[str, float | None]] = {}
    for full_name, value in scores.items():
        split, weights, name = full_name.split("/", 2)
        cells.setdefault(f"{split} {name}", {})[weights] = value
    columns = list(dict.fromkeys(weights for row in cells.values() for weights in row))
    table = Table("", box=box.SIMPLE_HEAD, show_edge=False)
    for weights in columns:
        table.add_column(Text("EMA" if weights == "ema" else weights), justify="right")
    for label, row in cells.items():
        table.add_row(Text(label), *(_number(row.get(weights)) for weights in columns))
    return table


def print_run(run: Run) -> None:
    console = Console(soft_wrap=True, highlight=False)

    def say(text: str = "", style: str = "") -> None:
        console.print(Text(text, style))

    say(f"{run.path}: {run.status} at step {run.step}", "bold")
    if run._record.error:
        say(run._record.error, "red")
    test = run._record.test
    if validated := [row for row in run.metrics if row is not test and _scores(row)]:
        say(f"\nValidation at step {validated[-1]['step']}", "bold")
        console.print(score_table(_scores(validated[-1])))
    if test:
        say(f"\nTest with the best checkpoint, of step {test['step']}", "bold")
        console.print(score_table(_scores(test)))
    if not run.checkpoints:
        say("\nThere is no checkpoint.")
        return

    monitor = run._config.monitor
    ranked = any(item.score(monitor) is not None for item in run.checkpoints)
    say(
        f"\nCheckpoints (the best by {monitor} is step {run.best_step})" if ranked else "\nCheckpoints",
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
    say("\nNext", "bold")
    say(f"  raywake export {shlex.quote(run.path)} -o model.safetensors")
