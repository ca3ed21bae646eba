import json
import shutil
import subprocess
import sys

import pytest
import torch
from safetensors.torch import load_file
from support.evals import EXPERTS, lively_model, moved_weights, planned, uneven_rows
from support.jobs import data_of, export_warnings, score_checkpoint, score_export, write_export
from support.models import TINY
from transformers import AutoModelForCausalLM, PreTrainedModel

from outlast.data.sampling.training_data import load_data
from outlast.models.loading.loader import load_trained
from outlast.models.loading.weight_files import write_weights

TOKENS = torch.arange(40, 70)[None]


def exported(plan, name, weights, folder, precision="fp32"):
    folder.mkdir()
    write_export(plan.job, name, weights, folder, precision)
    return folder


@pytest.mark.parametrize(
    ("model_type", "config", "training"),
    [
        ("qwen3", {"tie_word_embeddings": True}, {}),
        ("qwen3", {"tie_word_embeddings": True}, {"lora": {}}),
        ("llama", {"tie_word_embeddings": True}, {"lora": {"targets": ["embed_tokens", "q_proj"]}}),
        ("llama", {"tie_word_embeddings": True}, {"lora": {"targets": ["lm_head"]}}),
        ("qwen2", {}, {"lora": {"dora": True}}),
        ("llama", {"hidden_size": 64}, {"lora": {}, "quantize": "nf4"}),
        ("gpt2", {}, {"lora": {}}),
        ("gpt_neox", {}, {"lora": {}}),
        ("gpt_neox", {}, {}),
        ("mixtral", EXPERTS, {"lora": {}}),
        ("qwen3_moe", EXPERTS, {}),
    ],
)
def test_a_streamed_export_has_the_checkpoints_logits(tmp_path, monkeypatch, model_type, config, training):
    base = lively_model(tmp_path / "base", model_type, **config)
    plan = planned({"pretrained": str(base), **training}, data={"train": uneven_rows(tmp_path / "rows.jsonl")})
    weights = moved_weights(plan)
    with monkeypatch.context() as patched:
        patched.delattr(PreTrainedModel, "from_pretrained")  # so that loading the whole model fails the test
        folder = exported(plan, "model", weights, tmp_path / "export")
    model, report = AutoModelForCausalLM.from_pretrained(folder, output_loading_info=True)
    assert not any(report.values())
    unmerged = load_trained(plan.job.model_spec, plan.tokenizer, weights, "fp32", "cpu", merge=False)
    torch.testing.assert_close(model(TOKENS).logits, unmerged(TOKENS).logits, atol=2e-4, rtol=0)
    assert not torch.allclose(model(TOKENS).logits, AutoModelForCausalLM.from_pretrained(base)(TOKENS).logits)


def test_pickled_weights_are_exported_as_safetensors(tmp_path):
    base = lively_model(tmp_path / "base")
    weights = load_file(base / "model.safetensors")
    torch.save(weights, base / "pytorch_model.bin")
    (base / "model.safetensors").unlink()
    folder = exported(planned(base, exports={"model": {}}), "model", None, tmp_path / "export")
    torch.testing.assert_close(load_file(folder / "model.safetensors"), weights, atol=0, rtol=0)


def test_a_bf16_run_is_stored_in_bf16_and_repeats_its_loss(tmp_path):
    model = {"pretrained": str(lively_model(tmp_path / "base")), "lora": {}}
    data, evals = {"train": uneven_rows(tmp_path / "rows.jsonl"), "validation": 0.3}, {"val": {"precision": "bf16"}}
    plan = planned(model, data=data, evals=evals, exports={"model": {}, "lora": {"format": "adapter"}})
    weights = moved_weights(plan)
    recorded = score_checkpoint(plan.job, "val", weights).metrics
    scores = {
        name: score_export(plan.job, name, exported(plan, name, weights, tmp_path / name, "bf16"))["val"].metrics
        for name in plan.job.exports
    }
    assert scores["lora"] == recorded
    # Merged weights are rounded once more than the checkpoint's.
    assert scores["model"]["loss"] == pytest.approx(recorded["loss"], rel=2e-3)
    assert {tensor.dtype for tensor in load_file(tmp_path / "model/model.safetensors").values()} == {torch.bfloat16}


def test_a_full_bf16_run_whose_weights_moved_far_repeats_its_loss_exactly(tmp_path):
    data, evals = {"train": uneven_rows(tmp_path / "rows.jsonl"), "validation": 0.3}, {"val": {"precision": "bf16"}}
    plan = planned(lively_model(tmp_path / "base"), data=data, evals=evals)
    weights = moved_weights(plan)
    folder = exported(plan, "model", weights, tmp_path / "export", "bf16")
    assert score_export(plan.job, "model", folder)["val"].metrics == score_checkpoint(plan.job, "val", weights).metrics


STOCK = """
import json, sys, torch
from transformers import AutoModelForCausalLM, AutoTokenizer
results = {}
for folder, (tokens, labels) in json.load(sys.stdin).items():
    model = AutoModelForCausalLM.from_pretrained(folder, dtype=torch.float32)
    tokenizer = AutoTokenizer.from_pretrained(folder)
    output = model(torch.tensor([tokens]), labels=torch.tensor([labels]))
    turns = [{"role": "user", "content": "hi"}]
    chat = tokenizer.apply_chat_template(turns, add_generation_prompt=True, return_tensors="pt")
    reply = tokenizer.decode(model.generate(**chat, max_new_tokens=20)[0, chat["input_ids"].shape[1]:])
    results[folder] = {"loss": output.loss.item(), "logits": output.logits[0, -1].tolist(), "reply": reply}
assert "outlast" not in sys.modules
print(json.dumps(results))
"""


def overfitted(plan):
    model = load_trained(plan.job.model_spec, plan.tokenizer, None, "fp32", "cpu")
    optimizer, tokens = torch.optim.Adam(model.parameters(), 1e-2), torch.tensor([held_out(plan)[0]])
    for _ in range(60):
        optimizer.zero_grad()
        model(tokens, labels=tokens).loss.backward()
        optimizer.step()
    return {name: weight.detach() for name, weight in model.named_parameters()}


def held_out(plan):
    (row,) = load_data(data_of(plan.job), plan.tokenizer).train[0]
    tokens = row.tokens.tolist()
    return tokens, [token if learned else -100 for token, learned in zip(tokens, row.loss_mask, strict=True)]


def test_each_format_copied_elsewhere_loads_without_us_repeats_its_score_and_stops(tmp_path):
    (tmp_path / "rows.jsonl").write_text('{"prompt": "hi", "completion": "hello"}\n')
    data = {"train": str(tmp_path / "rows.jsonl"), "validation": 0}
    evals = {"val": {"type": "loss", "data": data["train"]}}
    formats = {name: {"format": name} for name in ("hf", "int8", "int4", "fp8", "w4a8")}
    scratch = planned({"architecture": {"model_type": "qwen3", **TINY}}, data=data, evals=evals, exports=formats)
    tied = {"pretrained": str(lively_model(tmp_path / "base", tie_word_embeddings=True)), "lora": {}}
    tuned = planned(tied, data=data, evals=evals, exports={"merged": {}, "adapter": {"format": "adapter"}})
    recorded, inputs, adapters = {}, {}, moved_weights(tuned)
    for plan, weights in ((scratch, overfitted(scratch)), (tuned, adapters)):
        for name in plan.job.exports:
            folder = exported(plan, name, weights, tmp_path / "written")
            recorded[name] = score_export(plan.job, name, folder)["val"].metrics["loss"]
            shutil.move(folder, tmp_path / name)
            inputs[name] = held_out(plan)

    command = [sys.executable, "-c", STOCK]
    done = subprocess.run(command, input=json.dumps(inputs), cwd=tmp_path, capture_output=True, text=True)
    assert done.returncode == 0, done.stderr
    stock = json.loads(done.stdout)
    assert {name: result["loss"] for name, result in stock.items()} == pytest.approx(recorded, rel=1e-4)
    assert len({recorded[name] for name in formats}) == 5
    assert {stock[name]["reply"] for name in formats} == {"hello<|endoftext|>"}
    unmerged = load_trained(tuned.job.model_spec, tuned.tokenizer, adapters, "fp32", "cpu", merge=False)
    logits = unmerged(torch.tensor([inputs["merged"][0]])).logits[0, -1].tolist()
    assert stock["merged"]["logits"] == pytest.approx(logits, abs=1e-4)
    assert stock["adapter"]["logits"] == pytest.approx(logits, abs=1e-4)


def test_the_end_of_a_turn_becomes_a_stop_token(tmp_path):
    base = lively_model(tmp_path / "base", vocab_size=260)
    tokenizer = planned(base).tokenizer
    tokenizer.add_tokens(["<end>"], special_tokens=True)
    tokenizer.chat_template = "{% for m in messages %}{{ m.content }}<end>{% endfor %}"
    tokenizer.save_pretrained(base)
    (base / "generation_config.json").write_text('{"eos_token_id": 256, "do_sample": true, "temperature": 0.6}')
    folder = exported(planned(base, exports={"model": {}}), "model", None, tmp_path / "export")
    config = AutoModelForCausalLM.from_pretrained(folder).generation_config
    assert (config.eos_token_id, config.temperature) == ([257, 256], 0.6)


def test_shards_load_as_one_model(tmp_path):
    base = lively_model(tmp_path / "base")
    weights = load_file(base / "model.safetensors")
    folder = shutil.copytree(base, tmp_path / "sharded", ignore=shutil.ignore_patterns("*.safetensors"))
    write_weights(({name: tensor} for name, tensor in weights.items()), folder, shard_bytes=40_000)
    assert len(list(folder.glob("model-*-of-*.safetensors"))) > 2
    torch.testing.assert_close(AutoModelForCausalLM.from_pretrained(folder).state_dict(), weights, atol=0, rtol=0)
    again = exported(planned(folder, exports={"model": {}}), "model", None, tmp_path / "export")
    torch.testing.assert_close(load_file(again / "model.safetensors"), weights, atol=0, rtol=0)


def test_tensors_of_odd_sizes_and_mixed_types_are_read_back(tmp_path):
    kinds = (torch.int8, torch.float32, torch.bool, torch.bfloat16, torch.int64)
    given = {str(kind): torch.arange(3).to(kind) for kind in kinds} | {"one": torch.tensor(2.5)}
    write_weights([given], tmp_path)
    torch.testing.assert_close(load_file(tmp_path / "model.safetensors"), given, atol=0, rtol=0)


@pytest.mark.parametrize(("asked", "dtype"), [("bf16", torch.bfloat16), ("float16", torch.float16)])
def test_dtype_chooses_the_stored_type(asked, dtype, tmp_path):
    plan = planned(lively_model(tmp_path / "base"), exports={"model": {"dtype": asked}})
    folder = exported(plan, "model", None, tmp_path / "export")
    assert {tensor.dtype for tensor in load_file(folder / "model.safetensors").values()} == {dtype}
    assert AutoModelForCausalLM.from_pretrained(folder).dtype == dtype


@pytest.mark.parametrize("template", [None, "none"])
def test_the_sources_other_files_and_the_keys_of_transformers_4_are_written(template, tmp_path):
    templates = {name: f"{name}{{{{ messages[0].content }}}}" for name in ("default", "rag")}
    base = lively_model(tmp_path / "base", chat_template=templates, rope_parameters={"rope_theta": 50.0})
    (base / "tokenizer.model").write_text("pieces")
    plan = planned(base, data={"chat_template": template}, exports={"model": {}})
    folder = exported(plan, "model", None, tmp_path / "export")
    assert (folder / "tokenizer.model").read_text() == "pieces"
    assert (folder / "additional_chat_templates/rag.jinja").read_text() == templates["rag"]
    assert json.loads((folder / "config.json").read_text())["rope_theta"] == 50
    assert json.loads((folder / "tokenizer_config.json").read_text())["tokenizer_class"] == "PreTrainedTokenizerFast"
    score_export(plan.job, "model", folder)


def test_check_says_what_vllm_will_not_take(tmp_path):
    model = {"pretrained": str(lively_model(tmp_path / "base")), "lora": {"dora": True}}
    exports = {"lora": {"format": "adapter"}, "small": {"format": "int4", "group_size": 16}}
    warnings = export_warnings(planned(model, data={"train": uneven_rows(tmp_path / "rows.jsonl")}, exports=exports))
    assert [("DoRA" in it, "groups of 16" in it) for it in warnings if "vLLM" in it] == [(True, False), (False, True)]
