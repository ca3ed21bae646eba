import json
import shutil
import subprocess
import sys

import pytest
from support.evals import planned
from support.jobs import data_of, score_checkpoint, score_export, write_export

from outlast.data.loading import load_examples

STOCK = """
import json, sys, torch
from transformers import AutoModelForCausalLM
windows = torch.tensor(json.load(sys.stdin))
for folder in sys.argv[1:]:
    model = AutoModelForCausalLM.from_pretrained(folder, dtype=torch.float32)
    with torch.no_grad():
        print(torch.stack([model(window[None], labels=window[None]).loss for window in windows]).mean().exp().item())
"""


@pytest.mark.slow
def test_smollm2_keeps_its_perplexity_in_a_fraction_of_its_size(tmp_path, real_data):
    text = str(real_data / "text/tinyshakespeare.txt")
    plan = planned(
        "HuggingFaceTB/SmolLM2-135M-Instruct",
        data={"seq_len": 512},
        evals={"text": {"type": "loss", "data": text, "limit": 4}},
        exports={name: {"format": name} for name in ("hf", "int8", "int4")},
    )
    sizes, perplexities = {}, {"hf": score_checkpoint(plan.job, "text", None).metrics["perplexity"]}
    for name in plan.job.exports:
        (folder := tmp_path / "written").mkdir()
        write_export(plan.job, name, None, folder)
        if name != "hf":
            perplexities[name] = score_export(plan.job, name, folder)["text"].metrics["perplexity"]
        sizes[name] = sum(file.stat().st_size for file in folder.iterdir())
        shutil.move(folder, tmp_path / name)
    print(sizes, perplexities, flush=True)
    assert perplexities["int8"] <= 1.01 * perplexities["hf"] and sizes["int8"] <= 0.65 * sizes["hf"]
    assert perplexities["int4"] <= 1.25 * perplexities["hf"] and sizes["int4"] <= 0.5 * sizes["hf"]

    examples = load_examples([text], data_of(plan.job), plan.tokenizer, "data")
    windows = json.dumps([examples[index][0].tokens.tolist() for index in range(4)])
    command = [sys.executable, "-c", STOCK, "int8", "int4"]
    stock = subprocess.run(command, input=windows, cwd=tmp_path, capture_output=True, text=True, check=True).stdout
    print(stock)
    assert list(map(float, stock.split())) == pytest.approx([perplexities["int8"], perplexities["int4"]], rel=1e-4)
