"""Losses and gradients against stock transformers, TRL and the plain formula, in fp32."""

import math
import weakref
from functools import partial

import pytest
import torch
import torch.nn.functional as F
from support.models import tiny_model
from support.training import CPU, assert_same_gradients, learner_of, plan_of, small_job, write_rows
from transformers import AutoModelForCausalLM

from outlast.data.sampling.batches import Batch
from outlast.training import validation
from outlast.training.objectives import distill
from outlast.training.reference_log_probs import ReferenceLogProbs, sample_log_probs
from outlast.training.validation import ObjectiveScorer

# Large weights, so that the models' distributions are far from uniform and from each other.
SHARP = {"initializer_range": 0.2}


@pytest.fixture(scope="module")
def model(tmp_path_factory):
    return tiny_model(tmp_path_factory.mktemp("model"), **SHARP)


@pytest.fixture(scope="module")
def rows(tmp_path_factory):
    return write_rows(tmp_path_factory.mktemp("rows") / "rows.jsonl", 8)


@pytest.fixture(scope="module")
def pairs(tmp_path_factory):
    return write_rows(tmp_path_factory.mktemp("pairs") / "pairs.jsonl", 6, pairs=True)


def stock(folder):
    return AutoModelForCausalLM.from_pretrained(folder, dtype=torch.float32)


def validated(plan, model):
    return ObjectiveScorer(plan.job, plan.tokenizer, plan.data.train).score(
        model, plan.backend_choice.backend.name, None
    )


def everything(plan):
    return Batch.of(plan.data.train, range(len(plan.data.train)))


def gradients_of(learner, batch):
    gradients, metrics = learner.gradients(batch)
    return dict(zip(learner.strategy.weights, gradients, strict=True)), metrics


def stock_gradients(model):
    return {name: weight.grad for name, weight in model.named_parameters()}


def learned_logits(model, batch):
    """Row by row, with no padding and no packing."""
    rows = [example[0] for example in batch.examples]
    tokens, learned = [torch.tensor(row.tokens.tolist()) for row in rows], [torch.tensor(row.loss_mask) for row in rows]
    logits = [model(ids[None]).logits[0, :-1][mask[1:]] for ids, mask in zip(tokens, learned, strict=True)]
    return torch.cat(logits), torch.cat([ids[mask] for ids, mask in zip(tokens, learned, strict=True)])


@pytest.mark.parametrize("kernels", ["auto", "plain"])
@pytest.mark.parametrize("micro_batch_tokens", [1, 150, 4096])
def test_any_micro_batch_gives_the_gradient_of_the_mean_over_learned_tokens(model, rows, kernels, micro_batch_tokens):
    plan, plain = plan_of(small_job(model, rows, train={"kernels": kernels})), stock(model)
    loss = F.cross_entropy(*learned_logits(plain, everything(plan)))
    loss.backward()
    learner = learner_of(plan, micro_batch_tokens)
    learner.gradients(Batch.of(plan.data.train, [3, 3]))
    gradients, metrics = gradients_of(learner, everything(plan))
    assert metrics["loss"] == pytest.approx(loss.item(), rel=1e-5)
    assert_same_gradients(gradients, stock_gradients(plain))


@pytest.mark.parametrize("kernels", ["auto", "plain"])
@pytest.mark.parametrize(("ratio", "temperature", "vocab_size"), [(0.5, 1, 257), (0.9, 2.5, 264)])
def test_distillation_equals_the_plain_formula(
    model, rows, tmp_path, monkeypatch, kernels, ratio, temperature, vocab_size
):
    monkeypatch.setattr(distill, "CHUNK_LOGITS", 1)
    teacher = tiny_model(
        tmp_path, "granite", seed=1, hidden_size=48, logits_scaling=0.5, vocab_size=vocab_size, **SHARP
    )
    settings = {"teacher": str(teacher), "kd_ratio": ratio, "temperature": temperature, "kernels": kernels}
    plan, student = plan_of(small_job(model, rows, train=settings)), stock(model)
    logits, targets = learned_logits(student, everything(plan))
    assert len(targets) > 128, "several chunks"
    taught = (learned_logits(stock(teacher), everything(plan))[0].detach()[:, :257] / temperature).softmax(-1)
    kl = (taught * (taught.log() - (logits / temperature).log_softmax(-1))).sum(-1).mean()
    loss = (1 - ratio) * F.cross_entropy(logits, targets) + ratio * temperature**2 * kl
    loss.backward()

    gradients, metrics = gradients_of(learner_of(plan), everything(plan))
    assert [metrics["loss"], metrics["kl"]] == pytest.approx([loss.item(), kl.item()], rel=1e-5)
    assert_same_gradients(gradients, stock_gradients(student))
    scores = validated(plan, student)
    assert sum(score["loss"] for score in scores) / len(targets) == pytest.approx(loss.item(), rel=1e-5)


def nudge(weights):
    generator = torch.Generator().manual_seed(0)
    with torch.no_grad():
        for _, weight in sorted(weights.items()):
            weight += 0.02 * torch.randn(weight.shape, generator=generator)


def dpo_step(plan, micro_batch_tokens=4096):
    """A step of a model that has moved away from its reference."""
    learner = learner_of(plan, micro_batch_tokens)
    reference = ReferenceLogProbs(plan.job.model_spec, plan.data.train)
    reference.fill(range(len(plan.data.train)), partial(sample_log_probs, learner.forward), "test")
    nudge(learner.strategy.weights)
    learner.forward.weights_changed()
    return gradients_of(learner, reference.attach(everything(plan)))


def test_dpo_equals_trl(model, pairs, tmp_path):
    from datasets import Dataset
    from trl import DPOConfig, DPOTrainer

    plan, policy = plan_of(small_job(model, pairs, train={"beta": 0.3})), stock(model)
    nudge(dict(policy.named_parameters()))
    config = DPOConfig(str(tmp_path), beta=0.3, use_cpu=True, bf16=False, report_to=[])
    rows = Dataset.from_json(pairs, cache_dir=str(tmp_path))
    trainer = DPOTrainer(policy, stock(model), config, train_dataset=rows, processing_class=plan.tokenizer)
    loss = trainer.compute_loss(policy.train(), trainer.data_collator(list(trainer.train_dataset)))
    loss.backward()
    assert abs(loss.item() - math.log(2)) > 0.01
    for micro_batch_tokens in (1, 4096):
        gradients, metrics = dpo_step(plan, micro_batch_tokens)
        assert metrics["loss"] == pytest.approx(loss.item(), abs=1e-4)
        assert_same_gradients(gradients, stock_gradients(policy), 1e-4)
    scores = validated(plan, policy.eval())
    logged = trainer._metrics["train"]
    for ours, theirs in (("reward_margin", "rewards/margins"), ("reward_accuracy", "rewards/accuracies")):
        assert metrics[ours] == pytest.approx(logged[theirs][0], abs=1e-4)
        assert sum(score[ours] for score in scores) / 6 == pytest.approx(logged[theirs][0], abs=1e-4)


def test_label_smoothing_mixes_in_the_opposite_preference(model, pairs):
    plain, smooth = (dpo_step(plan_of(small_job(model, pairs, train={"label_smoothing": e})))[1] for e in (0, 0.2))
    # -log sigmoid(-m) = -log sigmoid(m) + m
    assert abs(plain["reward_margin"]) > 0.01
    assert smooth["loss"] == pytest.approx(float(plain["loss"] + 0.2 * plain["reward_margin"]), abs=1e-6)


def test_an_eval_never_holds_the_reference_model_beside_its_own(pairs, tmp_path, monkeypatch):
    model = tiny_model(tmp_path, seed=7)
    plan, loaded, load = plan_of(small_job(model, pairs)), [], validation.load_model

    def watched(*arguments):
        starting = load(*arguments)
        loaded.append(weakref.ref(starting.get_input_embeddings().weight))
        return starting

    monkeypatch.setattr(validation, "load_model", watched)
    ObjectiveScorer(plan.job, plan.tokenizer, plan.data.train).before_loading("fp32", CPU)
    assert [weight() for weight in loaded] == [None]
    scores = validated(plan, stock(model))
    assert len(loaded) == 1
    assert [score["loss"] for score in scores] == pytest.approx([math.log(2)] * 6)


def test_an_objective_that_takes_no_pairs_scores_only_their_chosen_sides(model, pairs):
    plan = plan_of(small_job(model, pairs))
    next_token_job = plan.job.changed(train={"objective": "next_token"})
    scores = ObjectiveScorer(next_token_job, plan.tokenizer, plan.data.train).score(stock(model), "packed", None)
    chosen = Batch([example[:1] for example in plan.data.train], [])
    logits, targets = learned_logits(stock(model), chosen)
    assert sum(score["weight"] for score in scores) == len(targets)
    expected = F.cross_entropy(logits, targets, reduction="sum").item()
    assert sum(score["loss"] for score in scores) == pytest.approx(expected, rel=1e-5)
