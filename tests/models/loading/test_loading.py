"""Building a model from a job, and the mistakes that are found before any weight is loaded."""

import json

import pytest
import torch
from safetensors.torch import load_file, save_file
from support.jobs import spec_of
from support.models import TINY, tiny_model

from outlast.errors import InputError
from outlast.job.loader import read_job
from outlast.models.chat.byte_level import bytes_tokenizer
from outlast.models.configs import load_config
from outlast.models.loading.loader import build_model, load_trained, trained_weights
from outlast.models.sizes import model_sizes
from outlast.workers.model_set_up import plan_job

TOKENIZER = bytes_tokenizer()


def scratch(seed=0, **architecture):
    model = {"architecture": {"model_type": "qwen3", **TINY, **architecture}}
    return read_job({"seed": seed, "model": model, "data": {"train": "text.txt"}})


def pretrained(folder, **model):
    return read_job({"model": {"pretrained": str(folder), **model}, "data": {"train": "text.txt"}})


def test_the_cs336_model_is_counted_without_its_weights():
    widths = {
        "hidden_size": 448,
        "intermediate_size": 1280,
        "num_hidden_layers": 9,
        "head_dim": 64,
        "vocab_size": 32000,
    }
    job = scratch(**widths, num_attention_heads=7, num_key_value_heads=7, rope_theta=1e6, dtype="bfloat16")
    sizes = model_sizes(spec_of(job), TOKENIZER)
    assert sizes.parameters == sizes.trained_parameters == 51_389_888
    assert sizes.flops_per_token == 6 * (9 * (4 * 448 * 448 + 3 * 448 * 1280) + 448 * 32000)


def test_a_token_pays_only_for_the_experts_that_it_uses():
    few, all_ = (model_sizes(spec_of(scratch(model_type="mixtral", num_experts_per_tok=n)), TOKENIZER) for n in (2, 8))
    assert all_.flops_per_token - few.flops_per_token == 6 * 2 * 6 * 3 * 32 * 64


def test_the_seed_alone_sets_the_starting_weights():
    first, again, other = (
        trained_weights(build_model(spec_of(scratch(seed)), TOKENIZER, "bf16", "cpu")) for seed in (1, 1, 2)
    )
    assert all(first[name].equal(again[name]) and first[name].dtype == torch.float32 for name in first)
    assert not first["lm_head.weight"].equal(other["lm_head.weight"])
    generator = torch.get_rng_state()
    start = load_trained(spec_of(scratch(1)), TOKENIZER, None, "bf16", "cpu")
    assert start.lm_head.weight.equal(first["lm_head.weight"].bfloat16())
    assert start.model.rotary_emb.inv_freq.dtype == torch.float32
    assert torch.get_rng_state().equal(generator)


def test_defaults_follow_the_tokenizer_and_the_heads():
    architecture = {"model_type": "qwen3", "hidden_size": 64, "num_attention_heads": 4}
    config = load_config(
        spec_of(read_job({"model": {"architecture": architecture}, "data": {"train": "a.txt"}})), TOKENIZER
    )
    assert (config.vocab_size, config.eos_token_id, config.pad_token_id) == (257, 256, None)
    assert config.num_key_value_heads == 4


@pytest.mark.parametrize(
    ("architecture", "key", "message"),
    [
        ({"model_type": "qwen_3"}, ".model_type", "Did you mean qwen3"),
        ({"model_type": "t5"}, ".model_type", "no causal language model"),
        ({"hiden_size": 8}, ".hiden_size", "Did you mean hidden_size"),
        ({"hidden_size": "wide"}, "", "hidden_size"),
        ({"num_hidden_layers": 0}, ".num_hidden_layers", "at least 1"),
        ({"num_key_value_heads": 3}, ".num_key_value_heads", "must divide"),
        ({"vocab_size": 100}, ".vocab_size", "257 tokens"),
        ({"hidden_act": "sine"}, "", "sine"),
        ({"head_dim": 7}, "", "even"),
    ],
)
def test_a_wrong_architecture_names_its_key(architecture, key, message):
    with pytest.raises(InputError, match=message) as raised:
        model_sizes(spec_of(scratch(**architecture)), TOKENIZER)
    assert raised.value.key == f"model.architecture{key}"


def test_an_optional_key_that_only_the_model_reads_is_taken():
    assert (
        build_model(spec_of(scratch(model_type="qwen2", head_dim=6)), TOKENIZER, "fp32", "cpu")
        .model.layers[0]
        .self_attn.head_dim
        == 6
    )


@pytest.mark.parametrize(
    ("config", "message"),
    [
        ({"model_type": "novel", "auto_map": {"AutoConfig": "code.Novel"}}, "set model.trust_remote_code=true"),
        ({"model_type": "novel"}, "cannot use its config.json"),
        ({"model_type": "t5"}, "Give a causal language model"),
        ({"model_type": "llama", "quantization_config": {"quant_method": "gptq"}}, "is stored quantized"),
        (None, "has no config.json"),
    ],
)
def test_a_folder_that_cannot_be_trained_says_why(tmp_path, config, message):
    (tmp_path / "code.py").write_text("raise SystemExit('the code ran')")
    if config:
        (tmp_path / "config.json").write_text(json.dumps(config))
    with pytest.raises(InputError, match=message):
        plan_job(pretrained(tmp_path, tokenizer="bytes"))


@pytest.mark.parametrize("fault", ["missing", "reshaped", "cut short"])
def test_damaged_weights_are_never_replaced_by_random_ones(tmp_path, fault):
    file, name = tiny_model(tmp_path) / "model.safetensors", "model.layers.1.mlp.up_proj.weight"
    weights = {key: value.clone() for key, value in load_file(file).items() if key != name}
    save_file(weights | ({name: torch.zeros(3, 3)} if fault == "reshaped" else {}), file, {"format": "pt"})
    if fault == "cut short":
        file.write_bytes(file.read_bytes()[:-100])
    with pytest.raises(InputError, match="cannot be read" if fault == "cut short" else name):
        build_model(spec_of(pretrained(tmp_path)), TOKENIZER, "fp32", "cpu")


@pytest.mark.parametrize("lora", [None, {}, {"dora": True}], ids=str)
def test_a_meta_model_has_the_same_tensors_and_trained_ones_are_fp32(tmp_path, lora):
    job = pretrained(tiny_model(tmp_path, tie_word_embeddings=True), lora=lora)
    real, meta = (
        {
            name: (w.shape, w.dtype, w.requires_grad)
            for name, w in build_model(spec_of(job), TOKENIZER, "bf16", device).named_parameters()
        }
        for device in ("cpu", "meta")
    )
    assert real == meta
    assert all(dtype == (torch.float32 if trained else torch.bfloat16) for _, dtype, trained in real.values())
    assert model_sizes(spec_of(job), TOKENIZER).trained_parameters == sum(
        s.numel() for s, _, trained in real.values() if trained
    )
