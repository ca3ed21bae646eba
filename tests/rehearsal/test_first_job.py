"""The job that `init` writes on a T4, a 4090 and an H100, from the user's file to the scored export and `predict`."""

import csv
import hashlib
import os
import random
from pathlib import Path

import pytest
import torch
from rehearsal.cards import CARDS, CONTEXT_BYTES
from rehearsal.reports import all_said, all_told, told
from support.configs import CONFIGS
from support.models import TINY
from transformers import AutoConfig, AutoModelForCausalLM

from outlast.checkpoint.tensor_files import header
from outlast.models.chat.byte_level import bytes_tokenizer
from outlast.models.chat.tokenizer import default_template

HUB_MODELS = {"HuggingFaceTB/SmolLM2-1.7B-Instruct": "SmolLM2-1.7B", "Qwen/Qwen3-4B-Instruct-2507": "Qwen3-4B"}
USER = Path(__file__).with_name("user.py")


def publish(hub_cache, name, sizes):
    """Put a model into Hugging Face's cache. A byte is a token, and the weights are a hole in a file."""
    repository = hub_cache / f"models--{name.replace('/', '--')}"
    commit = hashlib.sha1(repr(sizes).encode()).hexdigest()
    folder = repository / "snapshots" / commit
    config = AutoConfig.for_model(**sizes, dtype="bfloat16", bos_token_id=None, eos_token_id=256)
    config.save_pretrained(folder)
    tokenizer = bytes_tokenizer()
    tokenizer.chat_template = default_template(tokenizer)
    tokenizer.save_pretrained(folder)
    with torch.device("meta"):
        weights = dict(AutoModelForCausalLM.from_config(config).named_parameters())
    start = header((key, "bfloat16", weight.shape, weight.nbytes) for key, weight in weights.items())
    (folder / "model.safetensors").write_bytes(start)
    os.truncate(folder / "model.safetensors", len(start) + sum(weight.nbytes for weight in weights.values()))
    (repository / "refs").mkdir(exist_ok=True)
    (repository / "refs/main").write_text(commit)


def write_tickets(path, count, words):
    chance = random.Random(0)
    with path.open("w") as file:
        writer = csv.writer(file)
        writer.writerow(["text", "label"])
        for _ in range(count):
            text = " ".join(chance.choices(["card", "lost", "late", "bill", "help", "bank", "fees"], k=words))
            writer.writerow([text, chance.choice(["a", "b", "c"])])
    return str(path)


@pytest.mark.slow
@pytest.mark.timeout(1800)
@pytest.mark.parametrize(
    ("card", "size"), [("T4", "tiny"), *(pytest.param(card, "full", marks=pytest.mark.long) for card in CARDS)]
)
def test_inits_own_job_fits_the_card_and_never_waits(card, size, hub_cache, run_job, tmp_path):
    """At full size, 128 of the T4's held-out rows would need 10 GB of KV cache.

    The other cards get fewer rows, because their model is much slower to rehearse.
    """
    for name, sizes in HUB_MODELS.items():
        shrunk = TINY | {"num_hidden_layers": 1, "vocab_size": 512} if size == "tiny" else {}
        publish(hub_cache, name, CONFIGS[sizes] | shrunk)
    count, words = (60, 8) if size == "tiny" else (1400 if card == "T4" else 200, 70)
    rows = write_tickets(tmp_path / "tickets.csv", count, words)
    on_card = (
        f"compute.env.REHEARSAL_GPU='{card}'",
        "compute.env.HF_DEACTIVATE_ASYNC_LOAD=1",
        "compute.max_failures=0",
    )

    def as_user(function, **params):
        called = run_job({"entrypoint": f"{USER}:{function}", "params": params}, *on_card, dir=tmp_path / function)
        assert called.state == "completed", all_said(called)
        return called

    job = as_user("init", rows=rows).status()["facts"]["job"]
    # Only work that repeats itself is cut. These evals take a few rows at a time, however many they have.
    shorter = [f"evals.{name}.limit=4" for name, settings in job["evals"].items() if settings["type"] == "loss"]
    run = run_job(job, *on_card, *shorter, "evals.drift={type: drift, limit: 2}", "train.duration=2steps")
    status = run.status()
    assert status["state"] == "completed" and "Traceback" not in all_said(run), all_said(run)
    assert {each["state"] for each in status["evals"]} == {"completed"}
    (export,) = status["exports"]
    assert {metric.partition("/")[0] for metric in export["metrics"]} >= job["evals"].keys()
    unseen = write_tickets(tmp_path / "new.csv", 4 if size == "tiny" else 64, words)
    predicting = as_user("predict", run=run.path, rows=unseen)

    # Backing off would hide a wrong estimate, so no process may have run out of memory even once.
    processes = all_told(run) + all_told(predicting)
    assert [each["refusals"] for each in processes] == [0] * len(processes)
    assert max(told(predicting, "attempt")["generated"]) > 1 and all_told(run, "export")[-1]["generated"]
    rank_peak = max(each["peak"] for each in all_told(run, "attempt"))
    beside = max((each["peak"] for each in processes if each["fraction"] < 1), default=0)
    assert rank_peak + beside + 2 * CONTEXT_BYTES < CARDS[card].memory
    facts = status["facts"]
    eval_peak = max(each["peak"] for each in all_told(run, "eval") + all_told(run, "export"))
    print(card, job["model"], facts["expected_memory"], rank_peak, facts["scoring_memory"], eval_peak)
    print("predict", told(predicting, "attempt")["peak"], told(predicting, "attempt")["generated"])
    assert rank_peak < facts["expected_memory"]
    assert eval_peak < facts["scoring_memory"]
    between_steps = told(run, "attempt")["scoring_peaks"]
    print("between steps", between_steps)
    assert facts["evals_fit"] or between_steps
    for peak in between_steps:
        assert peak["added"] < facts["scoring_memory"] and peak["total"] + CONTEXT_BYTES < CARDS[card].memory
