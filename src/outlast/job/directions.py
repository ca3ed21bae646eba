"""Whether a metric is better lower or higher."""

import re
from collections.abc import Mapping
from typing import Literal

from outlast.errors import InputError
from outlast.job.settings.job import Job

Mode = Literal["min", "max"]

_LOWER = "loss|losses|perplexity|ppl|nll|kl|error|errors|err|mse|rmse|mae|wer|cer|ter|fid|brier|bpb|bpc|bits|rejected"
_HIGHER = (
    r"accuracy|accuracies|acc\d*|exact|em|f1|precision|recall|auc|auroc|auprc|map|mrr|ndcg|(sacre)?bleu\d*|rouge\w*"
    r"|chrf|meteor|rewards?|margins?|pass|win|winrate|success|mcc|matthews|pearson|spearmanr?|r2|m?iou|psnr|ssim"
)


def usual_mode(metric: str) -> Mode | None:
    """Only the last part counts: `acc/loss` is the loss of an eval called `acc`. A `reward_loss` is a loss."""
    name = re.sub("(?<=[a-z])(?=[A-Z][a-z])", "_", metric.rpartition("/")[2])
    words = re.findall("[a-z0-9]+", name.lower())
    if any(re.fullmatch(_LOWER, word) for word in words) or "cross_entropy" in name:
        return "min"
    return "max" if any(re.fullmatch(_HIGHER, word) for word in words) else None


def with_direction(job: Job, declared: Mapping[str, Mode]) -> tuple[Job, list[str]]:
    """The job with a `best.mode`, and warnings. `declared` holds what the built-in evals say of their metrics."""
    if not job.best:
        return job, []
    own = declared.get(job.best.metric) or usual_mode(job.best.metric)
    if not job.best.mode:
        if not own:
            cause = f"The name {job.best.metric} does not tell whether lower or higher is better."
            raise InputError(f"{cause} Set best.mode to min or max.", "best.metric")
        return job.changed(best={"mode": own}), []
    ending = job.best.metric.rpartition("/")[2]
    warning = f"best.mode is {job.best.mode}, so the worst {ending} counts as best. Set it to {own}."
    return job, [warning] if own not in (None, job.best.mode) else []
