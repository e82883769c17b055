"""The direction of a metric, and that the best validation is the checkpoint that is kept."""

import pytest

from harness import column, steps, train
from raywake import InputError
from raywake.config.metric_modes import direction_of

HIGHER = """
    accuracy val_acc acc1 top1 top_5 top5_accuracy balanced_accuracy f1 macro_f1 f1_score F2 fbeta precision
    recall specificity auc auroc roc_auc AUPRC average_precision mcc cohen_kappa BinaryAUROC macrof1
    mIoU miou mean_iou dice jaccard mAP map50 mAP@0.5 psnr ssim ms_ssim inception_score pck
    si_sdr pesq stoi snr bleu sacrebleu bleu4 rougeL rouge1 meteor chrf cider exact_match em pass@1 pass_at_10
    ndcg@10 mrr mean_reciprocal_rank hits@10 hit_rate r@5 r10 mean_r1 i2t_r5 recall_at_1 p@1
    per_class_accuracy
    r2 r2_score pearson spearman_corr explained_variance cosine_similarity reward log_likelihood elbo
"""
LOWER = """
    loss val_loss dice_loss iou_loss bleu_loss auc_loss nll negative_log_likelihood cross_entropy_loss kl_div
    top1_error top5_err error_rate perplexity ppl bits_per_byte bpc mse rmse mae MeanSquaredError mape l1 l2
    brier_score ece wer cer per WordErrorRate eer der edit_distance fid kid lpips hd95 chamfer epe
    abs_rel_error mean_rank median_rank fpr95 false_positive_rate recall_error
"""


def test_the_usual_metrics_have_their_direction():
    expected = dict.fromkeys(HIGHER.split(), "max") | dict.fromkeys(LOWER.split(), "min")
    assert {name: direction_of(name) for name in expected} == expected
    assert {direction_of(name) for name in ("score", "quality", "tokens_per_sample", "topic", "")} == {None}
    turned_round = "neg_loss neg_log_loss negative_mse error_reduction loss_improvement acc_gap f1_drop"
    assert set(map(direction_of, turned_round.split())) == {None}


def scored(folder, scores, *keys, task="Scripted", **options):
    """Each step is validated, and has the next of these scores."""
    settings = f"task.scores={scores}", "checkpoint.monitor=score", "eval.every=1", "checkpoint.keep=2"
    return train(folder, task, *settings, *keys, **options)


def test_an_unknown_name_is_minimised_with_a_warning(tmp_path):
    run = scored(tmp_path, [3, 1, 4, 5, 9, 2], "checkpoint.every=1")
    assert run.best_step == 2
    assert "The best checkpoint has the lowest val/ema/score." in run.notes
    assert "The metric score is not a known one" in run.notes


@pytest.mark.parametrize(("key", "best", "word"), [("null", 5, "highest"), ("min", 2, "lowest")])
def test_a_task_declares_a_direction_and_the_config_overrules_it(tmp_path, cli, key, best, word):
    keys = "checkpoint.every=1", f"checkpoint.mode={key}"
    scored(tmp_path, [3, 1, 4, 5, 9, 2], *keys, task="Declaring", stop_at=5)
    run = scored(tmp_path, [3, 1, 4, 5, 9, 2], *keys, task="Declaring")
    assert (run.best_step, run.final.step) == (best, best)
    assert "not a known one" not in run.notes
    assert f"with the {word} val/ema/score, is step {best}" in cli("show", tmp_path)[1]


@pytest.mark.parametrize("workers", [1, 2])
def test_a_validation_that_is_among_the_best_is_saved_between_two_saves(tmp_path, workers):
    scores = [3, 1, 4, 2, 9, 5]
    scored(tmp_path, scores, "checkpoint.every=auto", workers=workers, stop_at=9)
    run = scored(tmp_path, scores, "checkpoint.every=auto", workers=workers)
    assert (steps(run), run.best_step) == ([2, 4, 6], 2)
    assert "fall on a save" not in run.notes


def test_if_all_checkpoints_are_kept_only_a_new_best_is_saved_early(tmp_path):
    run = scored(tmp_path, [3, 4, 1, 2, 9, 5], "checkpoint={every: auto, keep: null}")
    assert steps(run) == [1, 3, 6]


def test_an_interval_that_is_set_is_kept_to_with_a_warning_if_it_misses_most_validations(tmp_path):
    run = scored(tmp_path / "a", [3, 1, 4, 2, 9, 5], "checkpoint.every=5")
    assert steps(run) == [5, 6]
    assert "Only 20% of the validations fall on a save" in run.notes
    assert "fall on a save" not in train(tmp_path / "b", "Regression").notes


@pytest.mark.parametrize("workers", [1, 2])
def test_a_save_that_falls_on_a_nonfinite_step_is_made_and_scored_at_the_next(tmp_path, workers):
    run = train(tmp_path, "NotFiniteOnce", "task.at=2", "checkpoint.keep=null", workers=workers)
    assert steps(run) == [4, 6]
    assert run.checkpoint(4).metrics["val/ema/loss"] == column(run, "val/ema/loss")[4]


def test_a_stop_that_falls_on_a_nonfinite_step_loses_no_step(tmp_path):
    assert steps(train(tmp_path, "NotFiniteOnce", "task.at=1", stop_at=2)) == [3]


@pytest.mark.parametrize(
    ("name", "rates"),
    [
        ("zoo_tasks:Noam", [0.01 * step**-0.5 for step in range(1, 7)]),  # set before the update
        ("zoo_tasks:OneCycle", [0.0004, 0.0052, 0.01, 0.009504846, 0.008117457, 0.00611262]),  # and after it
    ],
)
def test_the_logged_rate_is_the_one_that_an_optimizer_has_set_and_used(tmp_path, name, rates):
    keys = "Regression", f"optim={{name: '{name}', eps: 0.001}}"
    train(tmp_path / "a", *keys, stop_at=2)
    assert list(column(train(tmp_path / "a", *keys), "train/lr").values()) == pytest.approx(rates)
    with pytest.raises(InputError, match=r"sets its own learning rate.*optim\.warmup=0"):
        train(tmp_path / "b", *keys, "optim.warmup=2")


def test_scores_of_other_samples_than_the_kept_ones_are_warned_of(tmp_path, capfd):
    for keys, is_warned in ((["eval.limit_batches=1"], False), ([], True), (["eval.batch_size=2"], False)):
        train(tmp_path, "Regression", *keys, stop_at=1)
        assert ("scored on other samples" in capfd.readouterr().err) == is_warned
