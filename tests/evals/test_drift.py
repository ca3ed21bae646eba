"""The `drift` eval."""

from operator import itemgetter

import pytest
import torch
from support.evals import lively_model, moved_weights, planned, uneven_rows
from support.jobs import score_checkpoint
from support.training import small_job

import outlast
from outlast.api.display.findings import finding_lines
from outlast.errors import InputError
from outlast.evals.drift_prompts import QUESTIONS
from outlast.job.loader import read_job
from outlast.models.loading.loader import load_model
from outlast.workers.prepare import prepare

DRIFT = {"drift": {"type": "drift", "limit": 5}}


@pytest.fixture(scope="module")
def model(tmp_path_factory):
    return lively_model(tmp_path_factory.mktemp("model"))


@pytest.fixture
def rows(tmp_path):
    return uneven_rows(tmp_path / "rows.jsonl")


def test_the_starting_model_has_not_drifted(model):
    result = score_checkpoint(planned(model, evals=DRIFT).job, "drift", None)
    assert result.metrics == {"kl": pytest.approx(0, abs=1e-6), "same_token": 1}
    assert [row["prediction"] for row in result.rows[:4]] == [row["before"] for row in result.rows[:4]]
    assert [row["input"] for row in result.rows] == list(QUESTIONS[:5])


def test_the_figures_are_those_of_both_models_on_the_starts_own_answer(model, rows):
    evals = {"drift": {"type": "drift", "prompts": ["Why?"]}}
    plan = planned(model, data={"train": rows, "validation": 0, "system": "Say red."}, evals=evals)
    weights = moved_weights(plan)
    result = score_checkpoint(plan.job, "drift", weights)

    start, trained = (load_model(plan.job.model_spec, plan.tokenizer, it, "fp32", "cpu") for it in (None, weights))
    prompt = plan.tokenizer.encode("Question: Why?\nAnswer:")
    tokens = list(prompt)
    with torch.no_grad():
        for _ in range(result.rows[0]["weight"]):
            tokens.append(int(start(torch.tensor([tokens])).logits[0, -1].argmax()))
        before, after = (
            it(torch.tensor([tokens])).logits[0, len(prompt) - 1 : -1].log_softmax(-1) for it in (start, trained)
        )
    kept = before.topk(20).indices
    p, q = (it.gather(-1, kept).exp().double() for it in (before, after))
    p, q = (torch.cat([it, 1 - it.sum(-1, keepdim=True)], -1) for it in (p, q))
    assert result.metrics["kl"] == pytest.approx(float((p * (p / q).log()).sum(-1).mean()), rel=1e-3)
    assert 0 < result.metrics["kl"] <= float((before.exp() * (before - after)).sum(-1).mean())
    assert result.metrics["same_token"] == pytest.approx(float((before.argmax(-1) == after.argmax(-1)).double().mean()))
    assert result.metrics["same_token"] < 1


def test_a_run_that_trains_a_pretrained_model_says_what_it_forgot(run_job, model, rows):
    job = small_job(model, rows, train={"duration": "8steps", "lr": 0.01}, exports={"model": {}})
    del job["drift"]
    run = run_job(job)
    assert [(result["name"], result["step"]) for result in run.status()["evals"]] == [("drift", 8)]
    answers = run.predictions("drift")
    assert len(answers) == len(QUESTIONS)
    assert answers[0]["before"] != answers[0]["prediction"]
    assert run.predictions("drift", export="model")[0]["kl"] == pytest.approx(answers[0]["kl"], rel=1e-3)

    status = run.status()
    kept, example = finding_lines(status)
    share = status["evals"][0]["metrics"]["same_token"]
    assert kept == f"Drift: on general questions it keeps {share:.0%} of the start's tokens."
    changed = [row for row in answers if "prediction" in row and row["prediction"] != row["before"]]
    most_moved = min(changed, key=itemgetter("same_token"))
    assert example.startswith(f'  "{most_moved["input"][:20]}') and '" now gets "' in example


def test_a_run_that_began_without_the_eval_does_not_gain_it(run_job, model, rows):
    job = small_job(model, rows, train={"duration": "1steps"})
    assert not run_job(job).status()["evals"]
    assert not run_job(job, "drift=true").status()["evals"]


def test_a_model_from_scratch_has_no_start_to_drift_from(rows):
    architecture = {"model_type": "llama", "hidden_size": 16, "num_hidden_layers": 1, "num_attention_heads": 2}
    job = {"model": {"architecture": architecture}, "data": {"train": rows, "validation": 0}, "exports": {}}
    assert prepare(read_job(job)).job["evals"] == {}
    with pytest.raises(InputError, match="its pretrained start"):
        prepare(read_job(job | {"evals": DRIFT}))


def test_a_model_is_not_compared_with_itself(model):
    with pytest.raises(InputError, match="the job that trained it"):
        outlast.evaluate({"evals": DRIFT}, model=model)
