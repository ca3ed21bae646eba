"""Exports under transformers 4, in vLLM's CPU build, and the demo's in llama-server and Ollama."""

import json
import os
import subprocess
import sys
from pathlib import Path

import pytest
import torch
from safetensors.torch import load_file, save_file
from support import tokenizers
from support.evals import moved_weights, planned, uneven_rows
from support.families import logits_of, save_tiny, stock_model, stored_names
from support.jobs import write_export
from support.needs import lacking
from support.runtimes import TOOLS, llama_server, ollama, sealed_host
from transformers import AutoTokenizer

from outlast.exports.formats import FORMATS
from outlast.models.chat.byte_level import bytes_tokenizer

TEXT = "It's  12345 naïve 🙂\n\n\tdef f(x):"
CHAT = [{"role": "user", "content": TEXT}]
LLAMA_3 = {"rope_type": "llama3", "factor": 8.0, "low_freq_factor": 1.0, "high_freq_factor": 4.0}
GEMMA = {"full_attention": {"rope_type": "linear", "factor": 8.0, "rope_theta": 50.0}}
GEMMA |= {"sliding_attention": {"rope_type": "default", "rope_theta": 5.0}}


def rope(**settings):
    return {"rope_parameters": {"rope_theta": 50.0, **settings}}


FAMILIES = {
    "llama": (tokenizers.llama_3, rope(**LLAMA_3, original_max_position_embeddings=16)),
    "mistral": (tokenizers.llama_2, rope()),
    "qwen2": (tokenizers.qwen, rope(rope_type="yarn", factor=4.0, original_max_position_embeddings=8192)),
    "qwen3": (bytes_tokenizer, rope()),
    "qwen3_moe": (tokenizers.qwen, rope()),
    "gemma3_text": (tokenizers.gemma, {"rope_parameters": GEMMA}),
    "gemma3": (tokenizers.gemma, {"text_config": {"rope_parameters": GEMMA}}),
    "phi3": (tokenizers.phi_3, rope(partial_rotary_factor=0.5)),
    "gpt_neox": (tokenizers.smollm, rope(partial_rotary_factor=0.5)),
    "smollm3": (tokenizers.tekken, rope()),
}
UNDER_4 = """
import json, sys, torch, transformers
assert transformers.__version__.startswith("4.57")
text, chat, *folders = json.load(sys.stdin)
for folder in folders:
    model, report = transformers.AutoModelForCausalLM.from_pretrained(folder, output_loading_info=True)
    tokenizer = transformers.AutoTokenizer.from_pretrained(folder)
    model.generate(**tokenizer(text, return_tensors="pt"), max_new_tokens=1)
    logits = model(input_ids=torch.tensor([[*range(60, 72)]])).logits.tolist()
    tokens = tokenizer.encode(text + tokenizer.eos_token + "a"), tokenizer.apply_chat_template(chat)
    print(json.dumps([report["missing_keys"], logits, tokens]))
"""
IN_VLLM = """
import json, sys, vllm
from vllm.lora.request import LoRARequest
if __name__ == "__main__":
    model, options, adapter, chat = json.loads(sys.argv[1])
    engine = vllm.LLM(model, enforce_eager=True, max_model_len=256, enable_lora=bool(adapter), **options)
    settings = vllm.SamplingParams(temperature=0, max_tokens=12, logprobs=0)
    (reply,) = engine.chat(chat, settings, lora_request=adapter and LoRARequest("ours", 1, adapter))
    chances = [next(iter(each.values())).logprob for each in reply.outputs[0].logprobs]
    print("REPLY", json.dumps([reply.prompt_token_ids, list(reply.outputs[0].token_ids), chances]))
"""


def exported(folder, model_type, export, lora=None, **more):
    tokenizer, config = FAMILIES[model_type]
    start = save_tiny(folder / "start", model_type, tokenizer(), **config | more)
    if model_type == "gemma3":  # under the names that Google published
        weights = load_file(file := start / "model.safetensors")
        save_file(
            {key.replace("vision_tower.", "vision_tower.vision_model."): it.clone() for key, it in weights.items()},
            file,
        )
    data = {"train": uneven_rows(folder / "rows.jsonl", 30)}
    plan = planned({"pretrained": str(start), "lora": lora}, data=data, exports={"it": export})
    torch.manual_seed(0)
    (folder / "export").mkdir()
    write_export(plan.job, "it", moved_weights(plan), folder / "export", "fp32")
    return plan, folder / "export"


@pytest.mark.long
def test_transformers_4_and_5_read_the_same_model_and_tokenizer(tmp_path, subtests):
    if not (older := TOOLS / "transformers4").exists():
        lacking("transformers 4 is not installed: see `make test-long`")
    made = {name: exported(tmp_path / name, name, {}) for name in FAMILIES}
    given = json.dumps([TEXT, CHAT, *(str(folder) for _, folder in made.values())])
    environment = os.environ | {"PYTHONPATH": str(older)}
    done = subprocess.run([sys.executable, "-c", UNDER_4], input=given, env=environment, capture_output=True, text=True)
    assert not done.returncode, done.stderr[-3000:]
    for (name, (plan, folder)), line in zip(made.items(), done.stdout.splitlines(), strict=True):
        with subtests.test(name):
            missing, logits, tokens = json.loads(line)
            model = stock_model(folder)
            assert (
                model.config.get_text_config().rope_parameters
                == stock_model(folder.with_name("start")).config.get_text_config().rope_parameters
            )
            torch.testing.assert_close(torch.tensor(logits), logits_of(model), atol=1e-4, rtol=0)
            for tokenizer in (plan.tokenizer, AutoTokenizer.from_pretrained(folder)):
                chat = tokenizer.apply_chat_template(CHAT, return_dict=False)
                assert (missing, tokens) == ([], [tokenizer.encode(f"{TEXT}{tokenizer.eos_token}a"), chat])


@pytest.mark.long
@pytest.mark.timeout(900)
@pytest.mark.parametrize("format", FORMATS)
def test_vllm_computes_what_we_scored(format, tmp_path):
    if not (python := TOOLS / "vllm/bin/python").exists():
        lacking("vLLM is not installed: see `make test-long`")
    sizes = {"hidden_size": 256, "intermediate_size": 256, "head_dim": 64, "num_attention_heads": 4}
    plan, folder = exported(tmp_path, "llama", {"format": format}, {}, num_hidden_layers=2, **sizes)
    (script := tmp_path / "in_vllm.py").write_text(IN_VLLM)
    model = tmp_path / "start" if format == "adapter" else folder / "model.gguf" if format == "gguf" else folder
    options = {"dtype": "float32" if format in ("hf", "gguf") else "bfloat16"}
    options["tokenizer"] = str(tmp_path / "start" if format == "gguf" else folder)
    settings = {"VLLM_NO_USAGE_STATS": "1", "VLLM_CPU_KVCACHE_SPACE": "1", "HF_HUB_OFFLINE": "1"}
    with sealed_host(tmp_path / "host", **settings) as host:
        asked = json.dumps([str(model), options, str(folder) if format == "adapter" else None, CHAT])
        (process := host.start(python, script, asked)).wait()
    output = process.output.read_text()
    if refusal := {"int8": "not supported by CPUWNA16", "gguf": "is not a valid JSON file"}.get(format):
        assert refusal in output, "the manual says that this build cannot load it"
        return
    assert "REPLY" in output, output[-6000:]
    prompt, tokens, chances = json.loads(output.partition("REPLY")[2].splitlines()[0])
    assert prompt == plan.tokenizer.apply_chat_template(CHAT, add_generation_prompt=True, return_dict=False)
    scored = FORMATS[format].load(plan.job.model_spec, folder, plan.tokenizer, "fp32", "cpu")
    ours = scored(input_ids=torch.tensor([prompt + tokens])).logits[0, len(prompt) - 1 : -1].log_softmax(-1).detach()
    chosen, tolerance = ours.gather(1, torch.tensor(tokens)[:, None])[:, 0], 1e-3 if format == "hf" else 0.05
    assert chosen.tolist() == pytest.approx(chances, abs=tolerance) and (ours.amax(1) - chosen).max() < tolerance


@pytest.mark.long
@pytest.mark.timeout(1800)
def test_the_demos_model_gives_its_learned_answer_and_stops(run_job, tmp_path):
    demo = Path(__file__).parents[2] / "examples/demo"
    run = run_job(demo / "job.yaml", "exports={file: {format: gguf}}", "data.validation=0", "evals={}")
    assert run.state == "completed", run.status()["message"]
    row, folder = json.loads((demo / "train.jsonl").read_text().splitlines()[0]), tmp_path / "run/exports/file"
    *asked, answer = row["messages"]
    with llama_server(folder / "model.gguf") as post:
        (reply,) = post("v1/chat/completions", messages=asked, temperature=0, max_tokens=200)["choices"]
    assert (reply["message"]["content"], reply["finish_reason"]) == (answer["content"], "stop")
    with ollama(folder, tmp_path / "ollama") as chat:
        reply = chat(asked, options={"num_predict": 200})
    assert (reply["message"]["content"], reply["done_reason"]) == (answer["content"], "stop")


def test_a_quantized_export_keeps_a_towers_published_names(tmp_path):
    _, folder = exported(tmp_path, "gemma3", {"format": "int8"})
    towers = [{name for name in stored_names(it) if "vision" in name} for it in (folder, tmp_path / "start")]
    assert towers[0] == towers[1] and stock_model(folder)
