"""What real models learn from real data. The long tests have twins on tiny models, in test_examples.py."""

import json
import subprocess
import sys
from pathlib import Path

import pytest

pytestmark = pytest.mark.slow

SMOL = "HuggingFaceTB/SmolLM2-135M-Instruct"
STOCK_LOSS = """
import json, sys, torch
from transformers import AutoModelForCausalLM, AutoTokenizer

model = AutoModelForCausalLM.from_pretrained(sys.argv[1], dtype=torch.float32)
tokenizer, total, count = AutoTokenizer.from_pretrained(sys.argv[1]), 0, 0
for row in map(json.loads, open(sys.argv[2])):
    turns = [{"role": "user", "content": row["question"]}, {"role": "assistant", "content": row["answer"]}]
    start = len(tokenizer.apply_chat_template(turns[:1], add_generation_prompt=True)["input_ids"])
    ids = torch.tensor(tokenizer.apply_chat_template(turns)["input_ids"][:-1])  # less the newline after the stop token
    with torch.no_grad():
        logits = model(ids[None]).logits[0, start - 1 : -1]
    total += torch.nn.functional.cross_entropy(logits, ids[start:], reduction="sum")
    count += len(ids) - start
assert "outlast" not in sys.modules
print(float(total / count))
"""


def scores(run, metric):
    assert run.state == "completed", run.status()["message"]
    values = [result["metrics"][metric] for result in run.status()["evals"] if result["name"] == "val"]
    print(metric, values)
    return values


@pytest.mark.long
def test_a_tiny_qwen3_learns_shakespeare(run_job, real_data):
    sizes = {"hidden_size": 64, "intermediate_size": 192, "num_hidden_layers": 2, "head_dim": 16}
    architecture = {"model_type": "qwen3", "num_attention_heads": 4, "num_key_value_heads": 4, **sizes}
    job = {
        "model": {"architecture": architecture, "tokenizer": "bytes"},
        "data": {"train": real_data / "text/tinyshakespeare.txt", "seq_len": 128},
        "train": {"duration": "300steps", "batch_size": 16, "lr": 3e-3},
    }
    assert scores(run_job(job), "loss")[-1] < 2.3


@pytest.mark.parametrize(("rows", "batch"), [(2, 1), pytest.param(8, 4, marks=pytest.mark.long)])
def test_lora_lowers_the_loss_on_gsm8k_and_stock_transformers_repeats_it(run_job, real_data, tmp_path, rows, batch):
    lines = (real_data / "finetune/gsm8k_train_2000.jsonl").read_text().splitlines(keepends=True)
    train, held = tmp_path / "train.jsonl", tmp_path / "held.jsonl"
    train.write_text("".join(lines[8:]))
    held.write_text("".join(lines[:rows]))
    job = {
        "model": {"pretrained": SMOL, "lora": {}},
        "data": {"train": train, "validation": held, "columns": {"prompt": "question", "completion": "answer"}},
        "train": {"duration": "8steps", "batch_size": batch},
        "evals": {"val": {"every": "100%"}},
    }
    run = run_job(job)
    before, after = scores(run, "loss")
    assert after < 0.95 * before
    command = [sys.executable, "-c", STOCK_LOSS, run.status()["exports"][0]["path"], held]
    repeated = json.loads(subprocess.run(command, check=True, stdout=subprocess.PIPE).stdout)
    print("stock transformers", repeated)
    assert repeated == pytest.approx(after, rel=0.01)


@pytest.mark.long
def test_dpo_with_its_default_rate_ranks_held_out_pairs(run_job, real_data):
    job = {
        "model": {"pretrained": SMOL, "lora": {}},
        "data": {"train": real_data / "finetune/preference_flat_chosen_rejected.json", "validation": 0.05},
        "train": {"duration": "32steps"},
        "evals": {"val": {"every": "100%", "baseline": False}},
        "exports": {},
    }
    assert scores(run_job(job), "reward_accuracy")[-1] > 0.8


@pytest.mark.long
def test_the_demo_changes_its_answer(tmp_path):
    demo = Path(__file__).parents[2] / "examples/demo/demo.py"
    output = subprocess.run([sys.executable, demo], cwd=tmp_path, check=True, stdout=subprocess.PIPE, text=True).stdout
    before, after = output.partition("Before:")[2].split("After:")
    assert "trains language models" in after and "trains language models" not in before
