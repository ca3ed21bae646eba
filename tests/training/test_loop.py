"""Real runs: gradients over ranks, steps that are not finite, and running out of memory."""

import json

import pytest
import torch
import torch.nn.functional as F
from safetensors.torch import load_file, save_file
from support.killing import kills, resumed_from
from support.models import tiny_model
from support.training import assert_same_gradients, plan_of, small_job, write_rows
from transformers import AutoModelForCausalLM

# At a rate of 1, a step of plain SGD subtracts the gradient.
BARE_SGD = {"optimizer": "sgd", "lr": 1, "clip_norm": 0, "weight_decay": 0, "warmup": "0", "schedule": "constant"}


@pytest.mark.parametrize(("ranks", "parallelism"), [(1, "ddp"), (2, "ddp"), (2, "fsdp")])
def test_uneven_rows_and_a_last_step_with_fewer_rows_than_ranks_give_stock_gradients(
    run_job, tmp_path, ranks, parallelism
):
    model = tiny_model(tmp_path / "model", tie_word_embeddings=True)
    job = small_job(
        model,
        write_rows(tmp_path / "rows.jsonl", 9),
        train=BARE_SGD | {"duration": "1epoch", "batch_size": 8, "micro_batch_tokens": 100},
        compute={"ranks": ranks, "parallelism": parallelism},
        checkpoint={"every": "1steps"},
    )
    run, data, stock = run_job(job), plan_of(job).data, AutoModelForCausalLM.from_pretrained(model)
    assert (run.state, run.status()["steps"]) == ("completed", 2), run.status()["message"]
    for metrics, indices in zip(run.metrics(), (data.indices(0, 8), data.indices(8, 9)), strict=True):
        rows = [(torch.tensor(row.tokens), torch.tensor(row.loss_mask)) for (row,) in (data.train[i] for i in indices)]
        logits = torch.cat([stock(tokens[None]).logits[0, :-1][learned[1:]] for tokens, learned in rows])
        loss = F.cross_entropy(logits, torch.cat([tokens[learned] for tokens, learned in rows]))
        weights = dict(stock.named_parameters())
        expected = dict(zip(weights, torch.autograd.grad(loss, list(weights.values())), strict=True))
        after = run.checkpoint(metrics["step"]).load(keys=["model"])["model"]
        assert_same_gradients({name: weights[name].detach() - after[name] for name in after}, expected)
        norm = torch.nn.utils.get_total_norm(expected.values())
        assert [metrics["loss"], metrics["grad_norm"]] == pytest.approx([loss.item(), norm.item()], abs=1e-5)
        stock.load_state_dict(after, strict=False)


def poisoned_job(folder, prompts, **sections):
    """LoRA on a model whose loss is NaN for any row that holds a ~."""
    model = tiny_model(folder / "model", tie_word_embeddings=False)
    weights = load_file(model / "model.safetensors")
    weights["model.embed_tokens.weight"][ord("~")] = float("nan")
    save_file(weights, model / "model.safetensors", {"format": "pt"})
    (folder / "rows.jsonl").write_text("".join(json.dumps({"prompt": p, "completion": "yes"}) + "\n" for p in prompts))
    train = {"duration": "1epoch", "batch_size": 2}
    return small_job(model, folder / "rows.jsonl", model={"lora": {}}, data={"shuffle": False}, train=train, **sections)


@pytest.mark.parametrize("compute", [{"ranks": 1}, {"ranks": 2, "parallelism": "fsdp"}])
def test_a_step_that_is_not_finite_is_skipped_and_counted_through_a_resume(run_job, tmp_path, compute):
    job = poisoned_job(tmp_path, "abc~ef~hij", compute=compute, checkpoint={"keep_last": 5})
    run = run_job(job, *kills(tmp_path / "run", [3]))
    assert (run.state, resumed_from(run)) == ("completed", [0, 3])
    assert [(row["skipped"], row["loss"] is None) for row in run.metrics()] == [(0, 0), (1, 1), (1, 0), (2, 1), (2, 0)]
    saved = [checkpoint.load(keys=["model", "optimizer"]) for checkpoint in run.checkpoints()]
    held = [(tree["model"], tree["optimizer"]["exp_avg"], tree["optimizer"]["exp_avg_sq"]) for tree in saved]
    torch.testing.assert_close(held[0], held[1], rtol=0, atol=0)
    assert all(tensor.isfinite().all() for part in held[-1] for tensor in part.values())
    assert any(not torch.equal(held[1][0][name], weight) for name, weight in held[2][0].items())


def test_a_run_of_steps_that_are_not_finite_fails_once_and_says_which(run_job, tmp_path):
    run = run_job(poisoned_job(tmp_path, "abcd" + "~" * 96))
    assert (run.exit_status, len(run.status()["attempts"])) == (1, 1)
    assert "not finite in steps 3 to 20" in run.status()["message"]


GREEDY_MODEL = """
import torch
from transformers import Qwen3ForCausalLM


class Greedy(Qwen3ForCausalLM):
    def forward(self, input_ids, **others):
        if input_ids.numel() > self.config.most_tokens * (2 if self.is_gradient_checkpointing else 1):
            torch.empty(2**55)
        return super().forward(input_ids, **others)
"""


def greedy_job(folder, most_tokens):
    """Eight windows of 16 tokens a step, for a model that cannot allocate memory past `most_tokens`."""
    code = {"AutoModelForCausalLM": "greedy.Greedy"}
    model = tiny_model(folder / "model", auto_map=code, most_tokens=most_tokens)
    (model / "greedy.py").write_text(GREEDY_MODEL)
    (folder / "text.txt").write_text("Memory is the first thing to go. " * 20)
    train = {"duration": "4steps", "batch_size": 8, "kernels": "plain"}
    return small_job(model, folder / "text.txt", model={"trust_remote_code": True}, data={"seq_len": 16}, train=train)


def test_out_of_memory_halves_the_micro_batch_and_later_attempts_keep_that_choice(run_job, tmp_path):
    run = run_job(greedy_job(tmp_path, 40), *kills(tmp_path / "run", [2], every=2))
    status = run.status()
    assert [attempt["cause"] for attempt in status["attempts"]][:3] == ["out_of_memory", "out_of_memory", "killed"]
    assert (run.state, resumed_from(run)) == ("completed", [0, 0, 0, 2])
    assert (status["facts"]["micro_batch_tokens"], status["facts"]["activation_checkpointing"]) == (32, False)
    assert [row["tokens"] for row in run.metrics()] == [128, 256, 384, 512]


def test_out_of_memory_with_one_example_turns_on_activation_checkpointing(run_job, tmp_path):
    run = run_job(greedy_job(tmp_path, 8), "train.micro_batch_tokens=16")
    assert (run.state, run.status()["facts"]["activation_checkpointing"]) == ("completed", True)


def test_out_of_memory_with_nothing_left_to_try_fails_and_says_what_would_help(run_job, tmp_path):
    run = run_job(greedy_job(tmp_path, 1), "train.micro_batch_tokens=16")
    assert (run.exit_status, len(run.status()["attempts"])) == (1, 3)
    assert "lower data.seq_len" in run.status()["message"]


def test_layer_norms_add_up_to_the_gradient_norm_and_the_matrix_rate_is_recorded(run_job, tmp_path):
    model, rows = tiny_model(tmp_path / "model"), write_rows(tmp_path / "rows.jsonl", 4)
    train = {"duration": "1steps", "deterministic": True}
    run = run_job(small_job(model, rows, train=train, trackers={"wandb": {"layer_grad_norms": True}}))
    (row,) = run.metrics()
    layers = {name: norm for name, norm in row.items() if name.startswith("grad_norm/")}
    assert {"grad_norm/layers.0", "grad_norm/layers.1", "grad_norm/embed_tokens"} <= layers.keys()
    assert sum(norm**2 for norm in layers.values()) ** 0.5 == pytest.approx(row["grad_norm"])
    assert run.status()["facts"]["matrix_rate"] > 0
