"""The `raywake` command. Each command imports what it needs, so that `--help` answers at once."""

import json
import sys
from typing import TYPE_CHECKING, Annotated, Any

import typer

from raywake_service.cli.features import app as features_app
from raywake_service.cli.jobs import app as jobs_app
from raywake_service.cli.serve import app as serve_app
from raywake_service.cli.shard import app as shard_app
from raywake_service.cli.tune import app as tune_app
from raywake_service.config.redaction import redact
from raywake_service.console.exit_status import run_command

if TYPE_CHECKING:
    from raywake.config.schema import Config

app = typer.Typer(
    help="Train on Ray with a fused optimizer + EMA update, and keep base + EMA checkpoints.",
    no_args_is_help=True,
    add_completion=False,
    pretty_exceptions_enable=False,
    rich_markup_mode=None,
)
app.add_typer(features_app)
app.add_typer(jobs_app)
app.add_typer(serve_app)
app.add_typer(tune_app)
app.add_typer(shard_app, name="shard")

RunArgument = Annotated[str, typer.Argument(metavar="RUN", help="A run's directory or URI.")]
SavedArgument = Annotated[str, typer.Argument(metavar="RUN", help="A run, or a folder from `export`.")]
Overrides = Annotated[
    list[str] | None, typer.Argument(metavar="[KEY=VALUE]...", help="Config keys to change.")
]
Output = Annotated[str, typer.Option("--output", "-o", metavar="PATH", help="Where to write.")]
Weights = Annotated[str | None, typer.Option(metavar="NAME", help="base, ema or a further average's name.")]
Which = Annotated[str, typer.Option("--checkpoint", metavar="WHICH", help="best, last or a step.")]
SigmaRel = Annotated[
    str | None, typer.Option(metavar="WIDTH", help="Rebuild the average of this width; needs ema.posthoc.")
]
BatchNorm = Annotated[
    int | None,
    typer.Option(
        "--recompute-bn", metavar="N", min=1, help="Measure BatchNorm statistics on N training batches."
    ),
]
AsJson = Annotated[bool, typer.Option("--json", help="Print JSON.")]


def _print_json(value: Any) -> None:
    from raywake.storage.path import finite_json

    print(json.dumps(finite_json(value)))


@app.command()
def train(
    config: Annotated[str, typer.Argument(help="A YAML file, or a ready config such as lm-tiny or digits.")],
    overrides: Overrides = None,
    address: Annotated[str | None, typer.Option(help="A Ray cluster to use in place of a local one.")] = None,
    overwrite: Annotated[
        bool, typer.Option("--overwrite", help="Start anew, after deleting what Raywake wrote in the run.")
    ] = False,
) -> None:
    """Train a job, or resume it if its run exists."""
    from raywake_service.config.compose import load_config

    keys = load_config(config, overrides or [])  # first, so that a slip is reported before torch has loaded
    launch_and_print(keys, address, overwrite)


def launch_and_print(keys: "Config", address: str | None, overwrite: bool = False) -> None:
    from raywake_service.cli.summary import print_run
    from raywake_service.console.lost_output import output_expendable
    from raywake_service.launch.train import launch
    from raywake_service.runs.run import StoredRun

    launch(keys, address, overwrite=overwrite)
    with output_expendable():
        print_run(StoredRun.at(keys.run.dir))
        print(end="", flush=True)


@app.command()
def show(run: RunArgument, as_json: AsJson = False) -> None:
    """Print a run's status, scores and checkpoints."""
    from raywake_service.cli.summary import print_run
    from raywake_service.runs.run import StoredRun

    if as_json:
        _print_json(StoredRun.at(run).to_dict())
    else:
        print_run(StoredRun.at(run))


@app.command()
def rollback(
    run: RunArgument,
    to: Annotated[
        str | None,
        typer.Option(metavar="WHICH", help="A step, best or last. By default, the last one before --skip."),
    ] = None,
    skip: Annotated[
        list[str] | None,
        typer.Option(metavar="A-B", help="Leave out the batches of steps A to B. It may be repeated."),
    ] = None,
) -> None:
    """Take a run back to a checkpoint, and skip batches. Later checkpoints are set aside."""
    from raywake_service.cli.summary import print_rollbacks
    from raywake_service.runs import rollback as rollbacks
    from raywake_service.runs.run import StoredRun

    rollbacks.rollback(run, to, skip or [])
    stored = StoredRun.at(run)
    print_rollbacks(stored)
    print(f"\nTo continue from step {stored.step}, run the same train or submit command again.")


@app.command()
def send(
    run: RunArgument,
    sinks: Annotated[
        list[str] | None,
        typer.Argument(metavar="[SINK]...", help="mlflow, wandb or MODULE:CLASS. By default, its log.sinks."),
    ] = None,
) -> None:
    """Send a stored run to experiment trackers, or the part of it that they lack."""
    from raywake_service.trackers.send import send_run

    print(f"Up to date: {', '.join(send_run(run, sinks or []))}")


@app.command("runs")
def list_runs(
    folder: Annotated[str, typer.Argument(metavar="[DIR]", help="A directory or URI.")] = "runs",
    as_json: AsJson = False,
) -> None:
    """List the runs in a folder, nested ones too."""
    from raywake_service.cli.summary import print_runs
    from raywake_service.pages.views import summaries_under

    runs = summaries_under(folder)
    for warning in (warning for run in runs for warning in run.warnings):
        print(f"Warning: {warning}", file=sys.stderr)
    if as_json:
        _print_json([run.model_dump(exclude={"job", "mode", "warnings"}) for run in runs])
    elif runs:
        print_runs(runs)
    else:
        print(redact(f"There is no run in {folder}."), file=sys.stderr)


@app.command()
def export(
    run: RunArgument,
    output: Output,
    overrides: Overrides = None,
    weights: Weights = None,
    which: Which = "best",
    sigma_rel: SigmaRel = None,
    bn_batches: BatchNorm = None,
    merge: Annotated[
        bool, typer.Option("--merge", help="Merge peft adapters, and write a plain transformers model.")
    ] = False,
) -> None:
    """Write weights as a .safetensors file, or as a folder for eval and predict. By default, the EMA's."""
    from raywake_service.inference import export as exports
    from raywake_service.inference.saved import open_saved

    saved = open_saved(run, which, overrides or [])
    print(exports.export(saved, saved.choose_one(weights, sigma_rel), output, bn_batches, merge))


@app.command("eval")
def evaluate(
    run: SavedArgument,
    overrides: Overrides = None,
    split: Annotated[str, typer.Option(help="val, test or another of the task's splits.")] = "val",
    weights: Weights = None,
    which: Which = "best",
    sigma_rel: Annotated[
        str | None, typer.Option(metavar="WIDTHS", help="Rebuild and compare averages, as in 0.05,0.1,0.2.")
    ] = None,
    bn_batches: BatchNorm = None,
    as_json: AsJson = False,
    output: Annotated[
        str | None,
        typer.Option(
            "--output", "-o", metavar="PATH", help="Also write the predictions; by default the EMA's."
        ),
    ] = None,
) -> None:
    """Score a checkpoint on a split. By default, with each set of weights that it has."""
    from raywake_service.cli import summary
    from raywake_service.inference import evaluate as inference
    from raywake_service.inference.saved import open_saved
    from raywake_service.runs import posthoc_scores

    saved = open_saved(run, which, overrides or [])
    choices = saved.choose(weights, sigma_rel)
    files = (
        {saved.choose_one(weights, sigma_rel): inference.predictions_file(saved, output)} if output else {}
    )
    print(f"Scoring step {saved.checkpoint.step} on {split}.", file=sys.stderr)
    scores = inference.evaluate(saved, split, dict.fromkeys(choices) | files, bn_batches)
    for choice, file in files.items():
        print(f"The predictions of the {choice.name} weights are in {file}", file=sys.stderr)
    best, metric = (
        inference.best_choice(saved.job.config, split, choices, scores) if sigma_rel else (None, "")
    )
    if sigma_rel and not overrides:
        posthoc_scores.record(saved.job.run, saved.checkpoint.step, split, bool(bn_batches), scores)
    if as_json:
        _print_json(scores | ({"best_sigma_rel": best.sigma_rel} if best else {}))
    else:
        summary.print_scores(scores)
        if best:
            print(f"The best by {metric} is --sigma-rel {best.sigma_rel}")


@app.command()
def predict(
    run: SavedArgument,
    source: Annotated[str, typer.Argument(metavar="INPUT", help="A file or folder that the task reads.")],
    output: Output,
    overrides: Overrides = None,
    weights: Weights = None,
    which: Which = "best",
    sigma_rel: SigmaRel = None,
) -> None:
    """Write a task's predictions for an input. By default, with the EMA weights."""
    from raywake_service.inference import evaluate as inference
    from raywake_service.inference.saved import open_saved

    saved = open_saved(run, which, overrides or [])
    print(inference.predict(saved, source, output, saved.choose_one(weights, sigma_rel)))


@app.command()
def report(
    runs: Annotated[list[str], typer.Argument(metavar="RUN...", help="Runs' directories or URIs.")],
    output: Output,
) -> None:
    """Write the pages of these runs, and their comparison, as one HTML file that needs no server."""
    from raywake_service.pages.report import write_report

    print(write_report(runs, output))


def main() -> None:
    run_command(app)
