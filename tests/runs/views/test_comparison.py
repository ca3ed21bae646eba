"""Runs are ranked only by a figure that they share."""

import pytest

from outlast.job.loader import read_job
from outlast.runs.views.comparison import ComparedRun, compare

TEXT = {"loss": 2.0, "perplexity": 7.4, "bits_per_byte": 1.5}
PAIRS = {"loss": 0.6, "reward_accuracy": 0.7}
ANSWERS = {"accuracy": 0.5}
DPO, GENERATE, FILE = "train.objective=dpo", "evals.val.type=generate", "data.validation=/val.txt"
OTHER_TOKENS = {"key": "other", "tokenizer": "other"}


def entrant(metrics, *overrides, key="k", **content):
    """A finished run. With no `metrics` it has no eval."""
    job = {"model": {"pretrained": "org/model"}, "data": {"train": "/train.txt"}, "train": {"batch_size": 4}}
    settings = read_job(job | {"evals": {"val": {"type": "loss"}}}, overrides).model_dump(mode="json")
    settings["evals"] = settings["evals"] if metrics else {}
    result = {"name": "val", "step": 4, "state": "completed", "metrics": metrics, "spread": {}}
    status = {"settings": settings, "evals": [result], "attempts": [{}], "best": {"step": 4}, "step": 4}
    status |= {"content": content, "facts": {}, "latest": {"loss": 2.0}}
    return ComparedRun(status, {"eval/val": key}, settings["evals"])


@pytest.mark.parametrize(
    ("metrics", "both", "second", "hashes", "ranked_by", "differing"),
    [
        (TEXT, [], ["train.lr=1", "seed=3", "evals.val.every=1steps"], {}, "val/loss", None),
        (TEXT, [FILE], [], {"data.train": "other"}, "val/loss", None),
        (TEXT, [FILE], [], OTHER_TOKENS, "val/bits_per_byte", "the tokenizer"),
        (TEXT, [FILE, "best.metric=val/loss"], [], OTHER_TOKENS, "val/bits_per_byte", "the tokenizer"),
        (TEXT, [], [], OTHER_TOKENS, None, "the tokenizer"),
        (TEXT, [FILE, "evals.val.limit=5"], [], OTHER_TOKENS, None, "the tokenizer"),
        (TEXT, [], ["data.validation=0.2"], {"key": "other"}, None, "the tokens that are scored"),
        (TEXT, [], [], {"key": "other", "data.train": "other"}, None, "the tokens that are scored"),
        (TEXT, [FILE], ["data.seq_len=8"], {"key": "other"}, None, "the tokens that are scored"),
        (TEXT, [], ["evals.val.limit=5"], {"key": "other"}, None, "the eval's settings"),
        (TEXT, [], ["train.objective=distill", "train.teacher=org/big"], {}, "val/perplexity", "the objective"),
        (PAIRS, [DPO], ["train.beta=0.5"], {}, "val/reward_accuracy", "train.beta"),
        (PAIRS, [DPO], [], {"model.pretrained": "other"}, None, "model.pretrained"),
        (ANSWERS, [GENERATE], ["data.system=Be brief."], OTHER_TOKENS, "val/accuracy", None),
        (ANSWERS, [GENERATE, FILE], ["data.format={prompt: 'Q: {q}'}"], {"key": "other"}, "val/accuracy", None),
        (ANSWERS, [GENERATE], ["data.validation=0.2"], {"key": "other"}, None, "the held-out rows"),
        (ANSWERS, [GENERATE, FILE], [], {"key": "other", "data.validation": "b"}, None, "the rows that are scored"),
        (ANSWERS, [GENERATE], ["evals.val.match=label"], {"key": "other"}, None, "the eval's settings"),
        ({}, [], ["train.lr=1"], {}, "loss", None),
        ({}, [], [], {"data.train": "other"}, None, "the training data"),
        ({}, [], ["train.batch_size=8"], {}, None, "the rows of a step"),
        ({}, [DPO], ["train.beta=0.5"], {}, None, "train.beta"),
    ],
)
def test_runs_are_ranked_only_by_a_figure_that_they_share(metrics, both, second, hashes, ranked_by, differing):
    failed = ComparedRun({"state": "failed"}, {}, {})
    comparison = compare([entrant(metrics, *both), failed, entrant(metrics, *both, *second, **hashes)])
    first, none, last = comparison.figures
    assert none is None and first.metric == last.metric
    assert (first.metric if comparison.is_shared else None) == ranked_by
    assert next(iter(comparison.differing), None) == differing


def test_runs_that_name_different_metrics_are_not_ranked():
    comparison = compare([entrant(PAIRS | ANSWERS, f"best.metric=val/{name}") for name in ("loss", "accuracy")])
    assert not comparison.is_shared and "the metric" in comparison.differing
