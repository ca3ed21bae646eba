"""GRPO's advantages and loss, against TRL's."""

import pytest
import torch
from support.models import tiny_model
from support.training import assert_same_gradients, learner_of, plan_of, small_job, write_rows

from outlast.training.rl.advantages import Group, batch_of_groups
from outlast.training.rl.environment import Rollout


@pytest.mark.filterwarnings("ignore")
@pytest.mark.parametrize(
    "train", [{}, {"beta": 0.3, "temperature": 0.7, "skip_truncated": True}], ids=["usual", "with KL"]
)
def test_the_loss_and_its_gradients_are_trls_on_the_same_rollouts(train, tmp_path):
    from datasets import Dataset
    from trl import GRPOConfig, GRPOTrainer

    model = tiny_model(tmp_path / "model", "llama", hidden_size=64)
    rewarded = {"rewards": [{"match": "exact"}], "generations": 4, "max_new_tokens": 8}
    given = small_job(model, write_rows(tmp_path / "rows.jsonl", 4), train=rewarded | train)
    plan = plan_of(given)
    prompts = [[*b"One:"], [*b"And two:"], [*b"Three:"]]
    answers = [[[*range(60 + n, 62 + 2 * n + row), *[256] * (n != 2)] for n in range(4)] for row in range(3)]
    scores = [[0, 1, 0.5, 1], [1, 1, 1, 1], [3, 0, 0, -1]]
    groups = []
    for prompt, group_answers, group_scores in zip(prompts, answers, scores, strict=True):
        scored = zip(group_answers, group_scores, strict=True)
        groups.append(
            Group(prompt, [Rollout(tokens, tokens[-1] == 256, {"reward": score}) for tokens, score in scored])
        )

    def rollouts(asked, trainer):
        rows = [(int(text), n % 4) for n, text in enumerate(asked)]
        found = {
            "prompt_ids": [prompts[row] for row, _ in rows],
            "completion_ids": [answers[row][n] for row, n in rows],
        }
        return found | {"logprobs": None, "score": [scores[row][n] for row, n in rows]}

    settings = {"beta": train.get("beta", 0.0), "temperature": train.get("temperature", 1.0), "num_generations": 4}
    settings |= {
        "mask_truncated_completions": bool(train),
        "per_device_train_batch_size": 12,
        "gradient_checkpointing": False,
    }
    config = GRPOConfig(tmp_path / "trl", use_cpu=True, bf16=False, report_to=[], **settings)
    data = Dataset.from_dict({"prompt": ["0", "1", "2"]})
    trainer = GRPOTrainer(given["model"]["pretrained"], lambda score, **_: score, config, data, rollout_func=rollouts)
    trainer.current_gradient_accumulation_steps = 1

    def moved(model):
        """Away from the reference, so that the KL is not zero."""
        model.model.norm.weight.data += torch.linspace(-1, 2, 64)
        return model

    batch = [{"prompt": str(row)} for row in range(3) for _ in range(4)]
    moved(trainer.model.train())
    inputs = trainer._generate_and_score_completions(batch)
    (loss := trainer.compute_loss(trainer.model, inputs)).backward()
    theirs = {name: weight.grad for name, weight in trainer.model.named_parameters()}

    for tokens in (4096, 20):
        moved((learner := learner_of(plan, tokens)).strategy.model)
        step = batch_of_groups(groups, tokens, skip_truncated=bool(train), keep_zero_advantages=bool(train))
        assert sum(map(len, step.examples)) == (9 if train else 8), (
            "an equal group costs no pass, unless there is a KL term"
        )
        gradients, metrics = learner.gradients(step)
        assert float(metrics["loss"]) == pytest.approx(float(loss.detach()), abs=1e-6)
        assert_same_gradients(dict(zip(learner.strategy.weights, gradients, strict=True)), theirs)
