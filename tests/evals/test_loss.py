import math

import pytest
import torch
from support.evals import moved_weights, planned, scored, uneven_rows, write_rows
from support.jobs import check_evals, data_of, score_checkpoint
from transformers import AutoModelForCausalLM

from outlast.data.sampling.training_data import load_examples
from outlast.errors import InputError
from outlast.workers.prepare import prepare


def test_loss_is_per_learned_token_at_any_batch_size(tmp_path, model):
    path, plan = uneven_rows(tmp_path / "rows.jsonl"), planned(model)
    stock, total, count = AutoModelForCausalLM.from_pretrained(model), 0, 0
    for (row,) in load_examples([path], data_of(plan.job), plan.tokenizer, "data"):
        tokens = torch.tensor(row.tokens, dtype=torch.long)[None]
        loss = stock(tokens, labels=tokens.masked_fill(~torch.tensor(row.loss_mask), -100)).loss
        total, count = total + loss.item() * row.loss_mask.sum(), count + row.loss_mask.sum()
    for batch_size in (1, 3, 7, None):
        result = scored(model, type="loss", data=path, batch_size=batch_size)
        assert result.metrics == pytest.approx({"loss": total / count, "perplexity": math.exp(total / count)}, rel=1e-5)
    assert result.spread["loss"]["rows"] == len(result.rows) == 7
    assert 0 < result.spread["loss"]["stderr"] < result.spread["perplexity"]["stderr"]


def test_several_files_are_scored_together_and_one_by_one(tmp_path, model):
    files = [uneven_rows(tmp_path / f"{name}.jsonl", seed=seed) for seed, name in enumerate("ab")]
    listed = scored(model, type="loss", data=files, limit=4)
    named = scored(model, type="loss", data={"a": files[0], "b": files[1]}, limit=4)
    assert listed.metrics == named.metrics
    assert listed.metrics["b/loss"] == scored(model, type="loss", data=files[1], limit=4).metrics["loss"]
    assert min(listed.metrics["a/loss"], listed.metrics["b/loss"]) < listed.metrics["loss"]
    assert (listed.spread["loss"]["rows"], len({row["id"] for row in listed.rows})) == (8, 8)


def test_preference_pairs_get_the_objectives_own_values(tmp_path, model):
    pairs = write_rows(tmp_path / "pairs.jsonl", [{"prompt": "q" * n, "chosen": "y", "rejected": "no"} for n in (1, 2)])
    plan = planned({"pretrained": str(model), "lora": {}}, data={"train": pairs, "validation": 0.5})
    start = score_checkpoint(plan.job, "val", None).metrics
    assert (start["loss"], start["reward_margin"]) == pytest.approx((math.log(2), 0), abs=1e-5)
    assert "perplexity" not in start
    assert score_checkpoint(plan.job, "val", moved_weights(plan)).metrics["reward_margin"] != 0


def test_an_eval_with_no_rows_is_refused(model):
    with pytest.raises(InputError, match="no rows to score"):
        check_evals(planned(model, evals={"it": {"type": "loss"}}))


def test_a_best_that_would_pick_the_worst_gets_a_warning(tmp_path, model):
    data = {"train": uneven_rows(tmp_path / "rows.jsonl"), "validation": 0.3}
    job = planned(model, data=data, best={"metric": "val/loss", "mode": "max"}).job
    assert any("the worst loss" in warning for warning in prepare(job).warnings)


def test_copies_of_rows_do_not_narrow_the_interval(tmp_path, model):
    once = scored(model, type="loss", data=uneven_rows(tmp_path / "rows.jsonl")).spread["loss"]
    (tmp_path / "twice.jsonl").write_text((tmp_path / "rows.jsonl").read_text() * 2)
    twice = scored(model, type="loss", data=str(tmp_path / "twice.jsonl")).spread["loss"]
    assert twice == pytest.approx(once | {"rows": 14}, rel=1e-4)
