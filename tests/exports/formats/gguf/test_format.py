"""GGUF exports, held to llama.cpp itself."""

import json

import gguf
import pytest
import torch
from support import tokenizers
from support.evals import moved_weights, planned, uneven_rows, write_rows
from support.families import save_tiny
from support.gguf_families import FAMILIES, rope
from support.jobs import export_warnings, write_export
from support.runtimes import llama_server
from tokenizers import AddedToken
from transformers import AutoTokenizer

from outlast.errors import InputError
from outlast.exports.formats import FORMATS
from outlast.models.chat.byte_level import bytes_tokenizer
from outlast.models.loading.loader import load_trained

AWKWARD = "It's 1234567 or 3.14,  naïve café ÉCOLE; I'LL pay $20\n\n\n🙂👍🏽 世界"
AWKWARD += "\tdef f(x):\r\n        return x**2  # the license  "
CHAT = [{"role": role, "content": text} for role, text in (("user", AWKWARD), ("assistant", "Yes."), ("user", "7 é"))]


def exported(tmp_path, family, quantization, model=None, **config):
    """Of a checkpoint in which every weight has moved."""
    model_type, tokenizer, own = FAMILIES[family]
    start = save_tiny(tmp_path / "start", model_type, tokenizer(), **own | config)
    exports = {"it": {"format": "gguf", "quantization": quantization, "calibration": "none"}}
    data = {"train": uneven_rows(tmp_path / "rows.jsonl", 40)}
    plan = planned({"pretrained": str(start), **(model or {})}, data=data, exports=exports)
    torch.manual_seed(0)
    weights = moved_weights(plan, 0.1)
    (folder := tmp_path / "export").mkdir()
    write_export(plan.job, "it", weights, folder)
    return plan, load_trained(plan.job.model_spec, plan.tokenizer, weights, "fp32", "cpu"), folder


def read_back(plan, folder):
    return FORMATS["gguf"].load(plan.job.model_spec, folder, plan.tokenizer, "fp32", "cpu")


@torch.no_grad()
def assert_same_predictions(post, model, tokenizer, prompt, tolerance):
    """llama.cpp's greedy tokens are the model's, but where two are nearer than the arithmetic can tell."""
    # The server fails on a reply that is not UTF-8.
    banned = [n for n in range(len(tokenizer)) if "\ufffd" in tokenizer.decode([n])]
    settings = {"n_predict": 12, "temperature": 0, "n_probs": 1, "logit_bias": [[n, False] for n in banned]}
    reply = post("completion", prompt=prompt, return_tokens=True, **settings)
    tokens = reply["tokens"]
    ours = model(input_ids=torch.tensor([prompt + tokens])).logits[0, len(prompt) - 1 : -1].log_softmax(-1)
    ours[:, banned] = -torch.inf
    chosen = ours.gather(1, torch.tensor(tokens)[:, None])[:, 0]
    assert tokens and (ours.amax(1) - chosen).max() < tolerance
    assert reply["completion_probabilities"][0]["logprob"] == pytest.approx(float(chosen[0]), abs=tolerance)


@pytest.mark.parametrize("family", FAMILIES)
def test_llama_cpp_splits_renders_and_predicts_as_transformers_does(family, tmp_path):
    plan, model, folder = exported(tmp_path, family, "f16")
    assert sorted(file.name for file in folder.iterdir()) == ["Modelfile", "model.gguf"]
    tokenizer, warnings = plan.tokenizer, export_warnings(plan)
    text = tokenizer.apply_chat_template(CHAT, tokenize=False, add_generation_prompt=True)
    prompt, stock = tokenizer.encode(text, add_special_tokens=False), AutoTokenizer.from_pretrained(tmp_path / "start")
    added = [token for token in stock.get_added_vocab() if "▁" not in token and "dummy" not in token]
    plain = f"{AWKWARD}.{stock.eos_token}a.{added[-1]}b"
    with llama_server(folder / "model.gguf", "-c", 1024, "-fa", "off", "-ctk", "f32", "-ctv", "f32") as post:
        rendered = post("apply-template", messages=CHAT)["prompt"]
        assert post("tokenize", content=rendered, add_special=True)["tokens"] == prompt
        # SentencePiece's space before a text is where the two part, and `check` says so.
        for text, differ in (
            (plain, ["Llama 2"]),
            (f"{plain}{stock.eos_token} c", ["Llama 2", "Mistral", "Phi-3", "Phi-4"]),
        ):
            is_same = post("tokenize", content=text, add_special=True)["tokens"] == stock.encode(text)
            assert is_same == (family not in differ)
        assert is_same != any("splits text" in warning for warning in warnings)
        assert_same_predictions(post, model, plan.tokenizer, prompt, 0.01)
        # Every token reads as it does for us. SentencePiece's space before the first is left out of the comparison.
        letter = tokenizer.convert_tokens_to_ids("a")
        whole = [n for n in range(len(tokenizer)) if "\ufffd" not in tokenizer.decode([n])]
        for ids in (prompt, whole):
            assert post("detokenize", tokens=[letter, *ids])["content"] == tokenizer.decode([letter, *ids])
    tokens = torch.tensor([prompt])
    torch.testing.assert_close(read_back(plan, folder)(tokens).logits, model(tokens).logits, atol=0.02, rtol=0)


@pytest.mark.parametrize(
    ("family", "quantization", "error"),
    [("Qwen3", "q8_0", 0.01), ("Qwen3", "bf16", 0.004), ("Llama 3", "q4_0", 0.11), ("Qwen3 MoE", "q4_1", 0.11)],
)
def test_the_scored_weights_are_those_that_llama_cpp_runs(family, quantization, error, tmp_path):
    plan, model, folder = exported(tmp_path, family, quantization, hidden_size=256, num_hidden_layers=2)
    scored = read_back(plan, folder)
    errors = {name: (scored.get_parameter(name) - it).norm() / it.norm() for name, it in model.named_parameters()}
    assert error / 3 < max(errors.values()) < error
    types = {each.name: each.tensor_type.name for each in gguf.GGUFReader(folder / "model.gguf").tensors}
    assert types["blk.0.attn_q.weight"] == quantization.upper()
    if quantization.startswith("q4"):
        assert types["output.weight"] == "Q6_K" and errors["lm_head.weight"] < 0.02
    with llama_server(folder / "model.gguf") as post:
        assert_same_predictions(post, scored, plan.tokenizer, list(range(300, 320)), 0.2)


@pytest.mark.parametrize(
    "model", [{"lora": {"targets": ["q_proj", "lm_head"]}}, {"lora": {}, "add_tokens": ["<plan>"]}]
)
def test_adapters_and_added_tokens_reach_the_file(model, tmp_path):
    plan, model, folder = exported(tmp_path, "SmolLM2", "f16", model)
    with llama_server(folder / "model.gguf") as post:
        prompt = plan.tokenizer.encode("a<plan>b")
        assert post("tokenize", content="a<plan>b")["tokens"] == prompt
        assert_same_predictions(post, model, plan.tokenizer, prompt, 0.05)
    tokens = torch.tensor([prompt])
    torch.testing.assert_close(read_back(plan, folder)(tokens).logits, model(tokens).logits, atol=0.1, rtol=0)


@pytest.mark.parametrize(
    ("model_type", "tokenizer", "config", "message"),
    [
        ("gpt_oss", bytes_tokenizer, {}, "this model is a gpt_oss"),
        ("llama", bytes_tokenizer, {"hidden_act": "gelu"}, "cannot follow this model's hidden_act"),
        ("llama", bytes_tokenizer, rope(rope_type="dynamic", factor=2.0), "rope_parameters of type dynamic"),
        ("qwen3_moe", bytes_tokenizer, {}, "norm_topk_prob of False"),
        ("llama", tokenizers.lowercase, {}, "would split text otherwise"),
        ("llama", lambda: tokenizers.byte_level(r"\S+", "smollm2", ["<|im_end|>"]), {}, "a pattern of its own"),
    ],
)
def test_check_refuses_what_llama_cpp_would_get_wrong(model_type, tokenizer, config, message, tmp_path):
    plan = planned(save_tiny(tmp_path, model_type, tokenizer(), **config), exports={"it": {"format": "gguf"}})
    with pytest.raises(InputError, match=message) as caught:
        export_warnings(plan)
    assert caught.value.key == "exports.it.format"


def with_token(tokenizer, content, **rules):
    tokenizer.add_tokens([AddedToken(content, **rules)], special_tokens=rules.get("special", False))
    return tokenizer


@pytest.mark.parametrize(
    ("tokenizer", "token"),
    [
        (lambda: with_token(tokenizers.smollm(), "<part>", lstrip=True), "<part>"),
        (lambda: with_token(tokenizers.gemma(), "<part>", rstrip=True), "<part>"),
        (lambda: with_token(tokenizers.llama_2(), "<part>", lstrip=True), "<part>"),
        (lambda: with_token(tokenizers.qwen(), "outlast", single_word=True), "outlast"),
        (lambda: with_token(tokenizers.smollm(), "<used>", lstrip=True, special=True), "<used>"),
        (lambda: with_token(tokenizers.phi_3(), "<part>", normalized=False), "<part>"),
    ],
)
def test_check_refuses_an_added_token_whose_rules_llama_cpp_lacks(tokenizer, token, tmp_path):
    data = {"train": write_rows(tmp_path / "rows.jsonl", [{"prompt": "Is <used> in?", "completion": "Yes."}] * 4)}
    start = save_tiny(tmp_path / "start", "llama", tokenizer())
    plan = planned(start, data=data | {"validation": 0}, exports={"it": {"format": "gguf"}})
    with pytest.raises(InputError, match=f"added token {token} .*format: hf"):
        export_warnings(plan)


def test_an_answer_keeps_its_special_tokens_and_ends_at_every_stop_token(tmp_path):
    tokenizer = tokenizers.smollm()
    stops = [f"<halt{number}>" for number in range(5)]
    tokenizer.add_tokens(["<|keep|>", *stops], special_tokens=True)
    start = save_tiny(tmp_path / "start", "llama", tokenizer)
    (start / "generation_config.json").write_text(json.dumps({"eos_token_id": tokenizer.convert_tokens_to_ids(stops)}))
    (folder := tmp_path / "export").mkdir()
    write_export(planned(start, exports={"it": {"format": "gguf"}}).job, "it", None, folder)
    with llama_server(folder / "model.gguf") as post:

        def answer(token):
            bias = [[tokenizer.convert_tokens_to_ids(token), 100]]
            (reply,) = post("v1/chat/completions", messages=CHAT[2:], logit_bias=bias, max_tokens=2)["choices"]
            return reply["message"]["content"], reply["finish_reason"]

        assert answer("<|keep|>") == ("<|keep|><|keep|>", "length")
        assert [answer(stop) for stop in stops] == [("", "stop")] * 5
