"""Telling whether a metric is better when it is lower or when it is higher."""

import re
from collections.abc import Mapping
from typing import Literal

from outlast.errors import InputError
from outlast.job.settings.job import Job

Mode = Literal["min", "max"]

_LOWER_IS_BETTER = (
    "loss|losses|perplexity|ppl|nll|kl|error|errors|err|mse|rmse|mae|wer|cer|ter|fid|brier|bpb|bpc|bits|rejected"
)
_HIGHER_IS_BETTER = (
    r"accuracy|accuracies|acc\d*|exact|em|f1|precision|recall|auc|auroc|auprc|map|mrr|ndcg|(sacre)?bleu\d*|rouge\w*"
    r"|chrf|meteor|rewards?|margins?|pass|win|winrate|success|mcc|matthews|pearson|spearmanr?|r2|m?iou|psnr|ssim"
)
_CAMEL_CASE_BOUNDARY = re.compile("(?<=[a-z])(?=[A-Z][a-z])")


def usual_mode(metric: str) -> Mode | None:
    """Guess from the words in a metric's name whether `min` or `max` is best. Return None if the name does not tell.

    Only the part after the last slash counts: `acc/loss` is the loss of an eval called `acc`. A word for a loss wins,
    so `reward_loss` is a loss.
    """
    name = _CAMEL_CASE_BOUNDARY.sub("_", metric.rpartition("/")[2])
    words = re.findall("[a-z0-9]+", name.lower())
    if any(re.fullmatch(_LOWER_IS_BETTER, word) for word in words) or "cross_entropy" in name:
        return "min"
    if any(re.fullmatch(_HIGHER_IS_BETTER, word) for word in words):
        return "max"
    return None


def with_direction(job: Job, declared: Mapping[str, Mode]) -> tuple[Job, list[str]]:
    """Return the job with `best.mode` filled in, and a warning if the mode that it gave seems to be the wrong one.

    `declared` holds the modes that the built-in evals state for their metrics.
    """
    if not job.best:
        return job, []
    metric = job.best.metric
    natural_mode = declared.get(metric) or usual_mode(metric)
    if not job.best.mode:
        if not natural_mode:
            cause = f"The name {metric} does not tell whether lower or higher is better."
            raise InputError(f"{cause} Set best.mode to min or max.", "best.metric")
        return job.changed(best={"mode": natural_mode}), []
    if natural_mode in (None, job.best.mode):
        return job, []
    short_name = metric.rpartition("/")[2]
    return job, [f"best.mode is {job.best.mode}, so the worst {short_name} counts as best. Set it to {natural_mode}."]
