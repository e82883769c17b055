"""Spaces, searches and pruning, with no Ray running."""

import itertools
import json
import math
import statistics
from dataclasses import asdict

import pytest
from hypothesis import given
from hypothesis import strategies as st

from harness import SUPPORT
from raywake import InputError
from raywake.config.schema import WorkersConfig
from raywake.storage.path import StoragePath
from raywake_service.cluster.resources import Node
from raywake_service.runs.sweep_record import SweepRecord, Trial, Validation
from raywake_service.sweep.placement import on_a_cluster
from raywake_service.sweep.plan import SweepPlan, resumed
from raywake_service.sweep.progress import SweepProgress
from raywake_service.sweep.search import choose_search, next_settings
from raywake_service.sweep.space import split_arguments

RATES = "optim.lr=loguniform(1e-4,1e-1)"


@pytest.fixture
def planned(tmp_path, monkeypatch):
    monkeypatch.chdir(SUPPORT)
    (tmp_path / "job.yaml").write_text(
        'task: {name: "tasks:Regression", file: "${oc.env:PLACE}"}\n'
        'eval: {every: 3}\ncheckpoint: {every: "${eval.every}"}'
    )
    monkeypatch.setenv("PLACE", "here")

    def plan(*arguments, search=None, trials=None, asha=True):
        arguments = *arguments, f"run.dir={tmp_path}/sweep"
        return SweepPlan.of(str(tmp_path / "job.yaml"), arguments, search, trials, asha, None)

    return plan


def searched(search, count, *arguments, score=lambda settings: 0.0, seed=0, mode="min"):
    space, record = split_arguments(arguments)[0], SweepRecord({}, search, {}, "loss", mode)
    for number in range(count):
        settings = next_settings(space, record, seed)
        record.trials.append(Trial(number, settings, "finished", score=score(settings)))
    return record.trials


def test_a_grid_has_each_combination_once_with_its_values_as_typed():
    arguments = "a=choice(1e-3, null,'x,y')", "b=choice([1, 2],{r: 8})"
    assert choose_search(split_arguments(arguments)[0], None, 100) == ("grid", 6)
    found = [(trial.settings["a"], trial.settings["b"]) for trial in searched("grid", 6, *arguments)]
    assert found == list(itertools.product(["1e-3", "null", "'x,y'"], ["[1, 2]", "{r: 8}"]))


def test_random_draws_follow_their_distributions_and_the_seed():
    arguments = RATES, "n=randint(1,3)", "decay=uniform(0.9999,0.99999)"
    trials = searched("random", 300, *arguments)
    rates, counts, decays = ([float(it.settings[key]) for it in trials] for key in ("optim.lr", "n", "decay"))
    assert statistics.quantiles(map(math.log10, rates), n=3) == pytest.approx([-3, -2], abs=0.25)
    assert set(counts) == {1, 2, 3}
    assert (min(decays) >= 0.9999, max(decays) <= 0.99999, len(set(decays)) > 250) == (True, True, True)
    assert searched("random", 5, *arguments) == trials[:5] != searched("random", 5, *arguments, seed=1)


@pytest.mark.parametrize("search", ["random", "optuna"])
def test_no_two_trials_have_the_same_settings(search):
    trials = searched(search, 8, "a=choice(1,2)", "b=randint(1,4)")
    assert len({str(sorted(trial.settings.items())) for trial in trials}) == 8


@pytest.mark.parametrize(("mode", "sign"), [("min", 1), ("max", -1)])
def test_optuna_closes_in_on_the_best_value(mode, sign):
    def distance(settings):
        return abs(math.log10(float(settings["optim.lr"])) + 3.5)

    def late_distance(search):
        trials = searched(search, 30, RATES, score=lambda settings: sign * distance(settings), mode=mode)
        return statistics.median(distance(trial.settings) for trial in trials[15:])

    assert late_distance("optuna") < late_distance("random") / 2


@pytest.mark.parametrize(
    ("argument", "message"),
    [
        ("optim.lr=1e-3", "at least one key to vary"),
        ("optim.lr=log_uniform(1,2)", "Did you mean loguniform"),
        ("optim.lr=loguniform(0,1)", "needs ends above 0"),
        ("optim.lr=uniform(2,1)", "the first must be the lower"),
        ("optim.lr=uniform(1)", "takes two numbers"),
        ("optim.lr=choice(1,2", "closing bracket"),
        ("optim.lr=choice([1,2])", "without the square brackets"),
        ("optim.lr=choice(0.1,fast)", "optim.lr"),
        ("optim.rate=choice(1,2)", "optim.rate"),
        ("task.trian=choice(1,2)", "task.train"),
        ("task.train=choice(8,many)", "task.train"),
        ("train.batch_size=uniform(8,64)", "train.batch_size"),
        ("task.api_key=choice(abcdefghijkl,mnopqrstuvwx)", "holds a secret"),
        ("workers.count=choice(1,2)", "same in all trials"),
    ],
)
def test_a_bad_space_is_refused_before_anything_is_written(planned, cli, tmp_path, argument, message):
    status, _, err = cli("tune", tmp_path / "job.yaml", argument, f"run.dir={tmp_path}/sweep")
    assert (status, message in err, "Traceback" in err) == (2, True, False), err
    assert not (tmp_path / "sweep").exists()


def test_a_submitted_plan_follows_other_keys_and_keeps_this_machines_variables(planned, monkeypatch):
    sent = json.dumps(asdict(planned("eval.every=choice(5,7)")))
    monkeypatch.setenv("PLACE", "there")
    config = SweepPlan(**json.loads(sent)).config_for(["eval.every=7"], "trial-001")
    assert (config.checkpoint.every, config.model_dump()["task"]["file"]) == (7, "here")


def judged(plan, folder, curves, restarts=()):
    """The step at which each trial ends, if the sweep is started again before each report in `restarts`."""
    progress, reports = SweepProgress(plan, plan.new_record(folder), folder, print), itertools.count()
    for curve in curves:
        trial = progress.start_trial()
        for step, score in enumerate(curve, 1):
            if next(reports) in restarts:
                progress = SweepProgress(plan, SweepRecord.read(folder), folder, print)
                trial = progress.start_trial()
                if step > 1:  # it resumes from an earlier checkpoint
                    assert progress.validated(trial, Validation(step - 1, len(curve), curve[step - 2]))
            if not progress.validated(trial, Validation(step, len(curve), score)):
                break
        else:
            progress.finished(trial, curve[-1])
    return [trial.validations[-1].step for trial in SweepRecord.read(folder).trials]


def test_asha_prunes_at_a_ninth_and_a_third_and_a_restart_changes_nothing(planned, tmp_path):
    folder = StoragePath.at(tmp_path / "sweep")
    curves = [[5] * 9, [6] * 9, [4, 4, *[7] * 7], [None] * 9, [3, 9, 3, *[9] * 6]]
    assert judged(planned(RATES), folder, curves) == [9, 1, 3, 1, 9]
    assert judged(planned(RATES), folder, curves, restarts=range(1, 40)) == [9, 1, 3, 1, 9]
    assert judged(planned(RATES, "checkpoint.mode=max"), folder, curves[:3]) == [9, 9, 1]
    assert judged(planned(RATES, asha=False), folder, curves) == [9] * 5


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ([RATES, "train.batch_size=4"], "train.batch_size is 64, and now it is 4"),
        (["optim.lr=loguniform(1e-4,1)"], r"optim.lr is loguniform\(0.0001,0.1\)"),
        ([RATES, "run.seed=choice(0,1)"], r"run.seed is 0, and now it is choice"),
    ],
)
def test_another_sweep_is_refused_in_the_same_folder(planned, tmp_path, arguments, message):
    folder = StoragePath.at(tmp_path / "sweep")
    judged(planned(RATES), folder, [[1]])
    same = planned("optim.lr=loguniform(0.0001, 0.1)", "workers.threads=2", trials=30)
    assert len(resumed(folder, same.new_record(folder)).trials) == 1
    with pytest.raises(InputError, match=message):
        resumed(folder, planned(*arguments).new_record(folder))


@given(st.integers(1, 4), st.integers(0, 4), st.sampled_from(["auto", 1, 2]))
def test_the_trials_at_one_time_fit_the_cluster(nodes, gpus, count):
    each = {"CPU": 8, "GPU": gpus}
    place = on_a_cluster(
        WorkersConfig(count=count), None, [Node(str(n), "", each, each) for n in range(nodes)]
    )
    workers = 1 if count == "auto" else count
    uses_gpus = nodes * gpus >= workers
    assert place.concurrent == (nodes * gpus if uses_gpus else nodes * 8 - 1) // workers
    assert f"workers.gpu={str(uses_gpus).lower()}" in place.overrides
    assert ("GPU" in place.bundle) == (uses_gpus and count == "auto")
