import json
import runpy
import shutil
import subprocess
import sys
from pathlib import Path

import pytest
from support.evals import planned
from support.jobs import data_of, export_warnings, score_checkpoint, score_export, write_export
from support.runtimes import llama_server, program

from outlast.data.sampling.training_data import load_examples
from outlast.inference.local import make_sampler
from outlast.inference.responses import TextSampler
from outlast.inference.sampler import CompletionRequest
from outlast.models.loading.loader import load_trained

STOCK = """
import json, sys, torch
from transformers import AutoModelForCausalLM
windows = torch.tensor(json.load(sys.stdin))
for folder in sys.argv[1:]:
    model = AutoModelForCausalLM.from_pretrained(folder, dtype=torch.float32)
    with torch.no_grad():
        print(torch.stack([model(window[None], labels=window[None]).loss for window in windows]).mean().exp().item())
"""


@pytest.mark.long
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


@pytest.mark.slow
def test_llama_cpp_splits_and_answers_as_smollm2_does(tmp_path, real_data):
    plan = planned("HuggingFaceTB/SmolLM2-135M-Instruct", exports={"it": {"format": "gguf", "quantization": "f16"}})
    (folder := tmp_path / "export").mkdir()
    assert export_warnings(plan) == []
    write_export(plan.job, "it", None, folder)
    text = (real_data / "finetune/sharegpt_glaive_toolcall.json").read_text()[:20000] + "  12 é🙂<|im_end|>\r\n"
    asked = [{"role": "user", "content": "What is the capital of France?"}]
    prompt = plan.tokenizer.apply_chat_template(asked, add_generation_prompt=True, return_dict=False)
    model = load_trained(plan.job.model_spec, plan.tokenizer, None, "fp32", "cpu")
    (ours,) = TextSampler(make_sampler(model, plan.tokenizer), plan.tokenizer).respond([CompletionRequest(prompt, 20)])
    with llama_server(folder / "model.gguf", "-c", 256) as post:
        assert post("tokenize", content=text)["tokens"] == plan.tokenizer.encode(text)
        (reply,) = post("v1/chat/completions", messages=asked, temperature=0, max_tokens=20)["choices"]
    assert (reply["message"]["content"], reply["finish_reason"]) == (ours.text, "stop")


@pytest.mark.long
@pytest.mark.timeout(3600)
def test_calibrated_4_bits_beat_llama_cpps_own_at_their_size(tmp_path, real_data):
    program("llama-perplexity")
    benchmark = runpy.run_path(str(Path(__file__).parents[2] / "benchmarks/quantizing.py"))
    found = benchmark["measure"](real_data / "text/tinyshakespeare.txt", None, tmp_path)
    perplexity = {name: figures["held out"] for name, figures in found.items()}
    assert perplexity["q4_0"] <= 1.06 * perplexity["f16"] and perplexity["int4"] <= 1.07 * perplexity["unquantized"]
    assert perplexity["q4_0"] < perplexity["llama.cpp Q4_0 with a matrix"]
    assert found["q4_0"]["bytes"] <= found["llama.cpp Q4_0"]["bytes"]
