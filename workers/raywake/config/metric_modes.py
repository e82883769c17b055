"""Whether a higher or a lower value of a metric is better, by its name."""

import re
from typing import Literal

# Whole words of a name. A word may have a number after it, as in top5, f1, rouge2 and map50.
_LOWER = """
    loss losses nll ce xent crossentropy kl kld divergence perplexity ppl bpb bpc bpd bpw regret cost penalty
    err error errors mistakes mse rmse mae mape smape wmape mase msle rmsle nrmse nmse medae rae rse sse l
    huber crps pinball deviance brier ece mce logloss residual distance dist levenshtein
    wer cer per ter ser der jer mer wil eer mindcf dcf mcd lsd fad fid kid fvd mmd lpips dists niqe brisque
    hd hausdorff assd chamfer emd epe ade fde minade minfde mpjpe nme absrel sqrel silog ergas
    fpr fnr fdr far frr fallout miss rank meanrank medr latency
"""
_HIGHER = """
    acc accuracy top f fscore fbeta fmeasure precision prec recall sensitivity specificity tpr tnr ppv npv
    auc auroc auprc aupr aucpr rocauc prauc gauc roc ap map ar mar mcc matthews kappa gini
    iou miou giou jaccard dice dsc pq pck oks mota motp hota idf psnr ssim msssim vif vmaf inception clipscore
    snr sdr sir sar sisnr sisdr sisnri sisdri sdri pesq stoi estoi mos dnsmos utmos wip
    bleu sacrebleu rouge rougel rougelsum meteor chrf cider spice bertscore bleurt comet sari mauve
    em exact match pass ndcg dcg mrr hit hits hr r p rsum
    pearson pearsonr spearman spearmanr spearmanrho kendall corr correlation ccc explained similarity sim
    nmi ami ari purity silhouette reward return success win winrate likelihood loglikelihood elbo
"""
# Ambiguous words, as in bits_per_byte. They count only if no other word does: see `_weak_words`.
_WEAK = {"r", "p", "f", "l", "top", "per", "rank", "match", "pass", "far", "return", "ar", "mar", "dist"}
_JOINED = re.compile(r"accuracy|f1|precision|recall|auc")  # also within a word, as in macrof1
# These may turn a metric round, as in neg_mse and accuracy_drop, so a name that has one is not a known one.
_REVERSING = {
    "neg",
    "negative",
    "minus",
    "inv",
    "inverse",
    "reduction",
    "improvement",
    "decrease",
    "drop",
    "gap",
    "delta",
    "diff",
}

_DIRECTIONS: dict[str, Literal["min", "max"]] = {
    **dict.fromkeys(_HIGHER.split(), "max"),
    **dict.fromkeys(_LOWER.split(), "min"),
}


def direction_of(name: str) -> Literal["min", "max"] | None:
    """Whether to minimise or maximise the metric, or None if its name is not known.

    A word that means "lower is better" outweighs the others, as in top1_error.
    """
    if "reciprocal" in name.lower():
        return "max"
    if re.search(r"false.?(pos|neg)|neg(ative)?.?(log(?!.?loss)|elbo)|(?<![a-z])bits.?per", name.lower()):
        return "min"
    # Both readings of a name such as mIoU or MeanSquaredError.
    words = re.findall(r"[a-z]+", name.lower())
    words += [word.lower() for word in re.findall(r"[A-Z][a-z]{2,}|[A-Z]{2,}(?![a-z])", name)]
    if _REVERSING.intersection(words):
        return None
    if "loss" in name.lower():
        return "min"
    for chosen in ([word for word in words if word not in _WEAK], _weak_words(name.lower(), words)):
        found = {_DIRECTIONS[word] for word in chosen if word in _DIRECTIONS}
        if found:
            return "min" if "min" in found else "max"
        if _JOINED.search(name.lower()):
            return "max"
    return None


def _weak_words(name: str, words: list[str]) -> list[str]:
    """The ambiguous words that count: the name's last word, and any with a number, as in r@10."""
    numbered = re.findall(r"([a-z]+)(?:@|_at_|_|-)?\d", name)
    last = [words[-1]] if words and len(words[-1]) > 1 else []
    return [word for word in (*numbered, *last) if word in _WEAK]
