"""Small jobs and rows for the tests of the built-in loop."""

import json
import random

import torch

from outlast.job.loader import read_job
from outlast.training.parallel.strategies import parallelize
from outlast.training.planning.execution import ExecutionPlan
from outlast.training.setup import learner_for
from outlast.workers.model_set_up import plan_job
from support.jobs import spec_of

CPU = torch.device("cpu")


def write_rows(path, count, *, pairs=False, seed=0):
    """Rows of very uneven lengths. A rejected answer is in capitals."""
    rng = random.Random(seed)

    def text(most):
        return " ".join(rng.choices(["red", "green", "blue", "stone", "river", "sky"], k=rng.randint(1, most)))

    def answer():
        return {"chosen": text(6), "rejected": text(6).upper()} if pairs else {"completion": text(12)}

    path.write_text("".join(json.dumps({"prompt": f"{n} {text(4)}:"} | answer()) + "\n" for n in range(count)))
    return str(path)


def small_job(model, rows, /, **sections):
    """A job as a dict, in fp32 with no evals or exports. Each of `sections` is laid over the section of its name."""
    job = {
        "model": {"pretrained": str(model)},
        "data": {"train": str(rows), "validation": 0, "chat_template": "none"},
        "train": {"precision": "fp32"},
        "exports": {},
        "drift": False,
    }
    return job | {name: job[name] | value if name in job else value for name, value in sections.items()}


def plan_of(job):
    return plan_job(read_job(job))


def learner_of(plan, micro_batch_tokens=4096):
    """One rank's learner, in this process."""
    strategy = parallelize(spec_of(plan.job), plan.tokenizer, "fp32", CPU, 0, 1)
    execution = ExecutionPlan("fp32", micro_batch_tokens, False, plan.backend_choice.backend.name)
    return learner_for(plan.job, plan.tokenizer, strategy, execution, CPU)


def assert_same_gradients(ours, theirs, tolerance=1e-5):
    """Each tensor's error is measured against the size of the whole gradient, so a wrong scale cannot hide."""
    assert ours.keys() == theirs.keys()
    size = torch.cat([gradient.flatten() for gradient in theirs.values()]).norm()
    assert size > 0
    errors = {name: float((ours[name] - theirs[name]).norm() / size) for name in ours}
    assert max(errors.values()) < tolerance, errors
