"""Jobs, rows and checkpoints for the tests of evals and exports."""

import json
import random

import torch

from outlast.job.loader import read_job
from outlast.models.loading.loader import build_model, trained_weights
from outlast.training.planning.plan import plan_training
from outlast.training.validation import evaluator_of
from support.jobs import score_checkpoint
from support.models import tiny_model
from support.samplers import ScriptedSampler

WORDS = ["red", "fox", "jumps", "over", "a", "lazy", "dog", "é", "12", "the", "river,"]
EXPERTS = {"num_experts": 4, "num_local_experts": 4, "num_experts_per_tok": 2, "moe_intermediate_size": 32}


def lively_model(folder, model_type="qwen3", **config):
    """With the usual small weights a random model ignores its context, and a wrong mask would go unseen."""
    return tiny_model(folder, model_type, **{"initializer_range": 0.3} | config)


def words(generator, most=6):
    return " ".join(generator.choices(WORDS, k=generator.randint(1, most)))


def write_rows(path, rows):
    path.write_text("".join(json.dumps(row) + "\n" for row in rows))
    return str(path)


def uneven_rows(path, count=7, seed=0):
    generator = random.Random(seed)
    return write_rows(path, [{"prompt": words(generator, 9), "completion": words(generator)} for _ in range(count)])


def planned(model, **sections):
    model = model if isinstance(model, dict) else {"pretrained": str(model)}
    return plan_training(read_job({"model": model, "train": {"precision": "fp32"}} | sections))


def scored(model, **settings):
    """One eval, on the model as it is."""
    return score_checkpoint(planned(model, evals={"it": settings}).job, "it", None)


def answered(model, replies, sections=None, **settings):
    """One `generate` eval whose answers are given in place of the model's."""
    plan = planned(model, evals={"it": {"type": "generate", **settings}}, **sections or {})
    evaluator = evaluator_of(plan.job, tokenizer=plan.tokenizer)
    if plan.job.best:
        evaluator.check(plan.job.best, plan.job.exports)
    return evaluator.prepare("it").score_with(ScriptedSampler(plan.tokenizer, replies))


def moved_weights(plan, by=0.05):
    """A checkpoint's weights, each some way from where it started."""
    weights = trained_weights(build_model(plan.job.model_spec, plan.tokenizer, "fp32", "cpu"))
    return {name: weight.detach() + by * torch.randn_like(weight) for name, weight in weights.items()}
