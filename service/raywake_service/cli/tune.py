"""`raywake tune`. It imports what it needs when it runs."""

import sys
from dataclasses import asdict
from typing import TYPE_CHECKING, Annotated

import typer

from raywake.errors import InputError, RaywakeError
from raywake_service.cli import jobs
from raywake_service.config.redaction import redact

if TYPE_CHECKING:
    from raywake_service.runs.sweep_record import SweepRecord
    from raywake_service.sweep.plan import SweepPlan

app = typer.Typer(rich_markup_mode=None)
_ARGUMENTS = "Overrides. Those that vary are choice(A,B), uniform(A,B), loguniform(A,B) or randint(A,B)."


@app.command()
def tune(
    config: Annotated[str, typer.Argument(help="A YAML file, or a ready config such as lm-tiny or digits.")],
    arguments: Annotated[list[str] | None, typer.Argument(metavar="KEY=VALUE...", help=_ARGUMENTS)] = None,
    trials: Annotated[
        int | None, typer.Option(min=1, metavar="N", help="By default 16, or the whole of a grid.")
    ] = None,
    search: Annotated[str | None, typer.Option(metavar="KIND", help="grid, random or optuna.")] = None,
    asha: Annotated[bool, typer.Option("--asha/--no-asha", help="Stop weak trials early.")] = True,
    concurrent: Annotated[
        int | None, typer.Option(min=1, metavar="N", help="Trials at a time; by default, as many as fit.")
    ] = None,
    address: Annotated[
        str | None, typer.Option(metavar="URL", help="Submit the sweep to the cluster with this dashboard.")
    ] = None,
    pip: jobs.Pip = None,
    env: jobs.Env = None,
    secret: jobs.Secret = None,
    detach: Annotated[bool, typer.Option("--detach", "-d", help="Return once it is submitted.")] = False,
) -> None:
    """Search for the best values of config keys, on Ray Tune. The same command resumes the sweep."""
    from raywake_service.sweep.plan import SweepPlan

    plan = SweepPlan.of(config, arguments or [], search, trials, asha, concurrent)
    if address is None:
        if pip or env or secret or detach:
            raise InputError("--pip, --env, --secret and --detach are for a cluster. Give its --address.")
        run_and_print(plan, None)
        return
    from raywake_service.jobs.client import Client, submit_sweep

    given = jobs.variables("--env", env), jobs.variables("--secret", secret)
    client = Client(address)
    jobs.announce(client, submit_sweep(client, plan.config, asdict(plan), pip or [], *given).id, detach)


def run_and_print(plan: "SweepPlan", address: str | None) -> None:
    from raywake_service.console.lost_output import output_expendable
    from raywake_service.sweep.drive import run_sweep

    record = run_sweep(plan, address)
    with output_expendable():
        _print_trials(record)
        _print_best(plan, record)
        sys.stdout.flush()


def _print_trials(record: "SweepRecord") -> None:
    from raywake_service.cli.summary import print_table

    rows = [["TRIAL", "STATUS", "STEP", record.monitor, *record.space]]
    for trial in record.ranked():
        step = str(trial.validations[-1].step) if trial.validations else ""
        score = "" if trial.score is None else f"{trial.score:.4f}"
        rows.append([trial.name, trial.status, step, score, *map(trial.settings.__getitem__, record.space)])
    print_table(rows)


def _print_best(plan: "SweepPlan", record: "SweepRecord") -> None:
    if (best := record.best) is None:
        errors = [f" {trial.name}: {trial.error}" for trial in record.trials if trial.error]
        raise RaywakeError(f"No trial has finished with a score.{''.join(errors[:1])}")
    print(redact(f"\nThe best run, with {record.monitor} {best.score:.4f}"))
    print(redact(f"  {plan.address_of(best.name)}"))
    print("\nTo train it again")
    again = plan.address_of(f"again/{best.name}")  # its own, since a longer sweep may find another best
    print(f"  {plan.command_for([*best.overrides, *record.workers, f'run.dir={again}'])}")
