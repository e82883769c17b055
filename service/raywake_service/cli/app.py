"""The `raywake` command. Each command imports what it needs, so that `--help` answers at once."""

import atexit
import gc
import io
import json
import sys
from collections.abc import Callable
from typing import TYPE_CHECKING, Annotated, Any

import typer

from raywake.errors import InputError, RaywakeError
from raywake_service.cli.jobs import app as jobs_app
from raywake_service.cli.serve import app as serve_app
from raywake_service.cli.shard import app as shard_app
from raywake_service.config.redaction import redact
from raywake_service.console.signals import Interrupted

if TYPE_CHECKING:
    from raywake.config.schema import Config

app = typer.Typer(
    help="Train on Ray with a fused optimizer + EMA update, and keep base + EMA checkpoints.",
    no_args_is_help=True,
    add_completion=False,
    pretty_exceptions_enable=False,
    rich_markup_mode=None,
)
app.add_typer(jobs_app)
app.add_typer(serve_app)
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
) -> None:
    """Train a job, or resume it if its run exists."""
    from raywake_service.config.compose import load_config

    keys = load_config(config, overrides or [])  # first, so that a slip is reported before torch has loaded
    launch_and_print(keys, address)


def launch_and_print(keys: "Config", address: str | None) -> None:
    from raywake_service.cli.summary import print_run
    from raywake_service.launch.train import launch

    print_run(launch(keys, address))


@app.command()
def show(run: RunArgument, as_json: AsJson = False) -> None:
    """Print a run's status, scores and checkpoints."""
    from raywake_service.cli.summary import print_run
    from raywake_service.runs.run import Run

    if as_json:
        _print_json(Run(run).to_dict())
    else:
        print_run(Run(run))


@app.command()
def export(
    run: RunArgument,
    output: Output,
    overrides: Overrides = None,
    weights: Weights = None,
    which: Which = "best",
    sigma_rel: SigmaRel = None,
    bn_batches: BatchNorm = None,
) -> None:
    """Write weights as a .safetensors file, or as a folder for eval and predict. By default, the EMA's."""
    from raywake_service.inference import export as exports
    from raywake_service.runs.weights import SavedModel

    saved = SavedModel.open(run, which, overrides or [])
    choice = saved.choose_one(weights, sigma_rel)
    target = exports.export(saved, choice, output, bn_batches)
    form = "one file" if exports.is_one_file(target) else "a folder (a .safetensors path gives one file)"
    print(f"Exported the {choice.name} weights of step {saved.checkpoint.step} as {form}.", file=sys.stderr)
    print(target)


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
    from raywake_service.runs import posthoc_scores
    from raywake_service.runs.weights import SavedModel

    saved = SavedModel.open(run, which, overrides or [])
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
    from raywake_service.runs.weights import SavedModel

    saved = SavedModel.open(run, which, overrides or [])
    print(inference.predict(saved, source, output, saved.choose_one(weights, sigma_rel)))


@app.command()
def features(
    folder: Annotated[str, typer.Argument(metavar="FOLDER", help="Pictures, in subfolders too.")],
    output: Output,
    backbone: Annotated[
        str, typer.Option(metavar="NAME", help="A Hugging Face image model, by name or folder.")
    ] = "microsoft/resnet-50",
    grid: Annotated[int, typer.Option(min=1, max=32, metavar="N", help="Each picture gets N x N cells.")] = 3,
) -> None:
    """Make region features of pictures, as a TSV file for the retrieval recipe."""
    from raywake_service.inference import evaluate as inference

    print(inference.picture_features(folder, output, backbone, grid))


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


def run_command(command: Callable[[], object]) -> None:
    """Exit status: 0 done, 1 the job failed, 2 bad input, 130 or 143 stopped by a signal."""
    gc.set_threshold(20_000)  # at Python's 700, collections take a seventh of the imports' time
    atexit.register(gc.freeze)  # with torch imported, Python's last collections take over a second
    if isinstance(sys.stdout, io.TextIOWrapper) and sys.stdout.errors == "strict":
        sys.stdout.reconfigure(errors="backslashreplace")  # a path that the locale cannot spell
    try:
        command()
    except (RaywakeError, OSError) as error:
        about_file = isinstance(error, OSError) and error.filename
        message = f"Cannot use {error.filename}: {error.strerror}." if about_file else error  # type: ignore[union-attr]
        print(redact(f"Error: {message}"), file=sys.stderr)
        bad_path = isinstance(
            error, FileNotFoundError | FileExistsError | NotADirectoryError | IsADirectoryError
        )
        sys.exit(2 if bad_path or isinstance(error, InputError | PermissionError) else 1)
    except Interrupted as stop:
        sys.exit(stop.exit_status)
    except SystemExit as end:
        # Typer gives 130 for every KeyboardInterrupt, and SIGTERM raises one too.
        cause: BaseException | None = end
        while cause is not None and not isinstance(cause, Interrupted):
            cause = cause.__context__
        sys.exit(end.code if cause is None else cause.exit_status)
