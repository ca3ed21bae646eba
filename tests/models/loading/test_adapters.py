"""LoRA's targets, DoRA and QLoRA: what is trained, and that a checkpoint gives that model back."""

import sys
from importlib.util import find_spec

import pytest
import torch
from peft.import_utils import is_bnb_available
from safetensors.torch import load_file
from support.gradients import assert_same_gradients, gradients, random_rows, stock_losses
from support.jobs import spec_of
from support.models import tiny_model
from transformers import AutoModelForCausalLM

from outlast.errors import InputError
from outlast.job.loader import read_job
from outlast.kernels.forward import Forward
from outlast.models.chat.byte_level import bytes_tokenizer
from outlast.models.loading.loader import build_model, load_trained, trained_weights
from outlast.models.sizes import model_sizes

TOKENIZER = bytes_tokenizer()
TOKENS = torch.arange(20)[None]


def job_for(folder, model_type="llama", quantize=None, **lora):
    settings = {"hidden_size": 64, "tie_word_embeddings": True, "initializer_range": 0.1}
    model = {"pretrained": str(tiny_model(folder / "base", model_type, **settings)), "lora": lora, "quantize": quantize}
    return read_job({"model": model, "data": {"train": "text.txt"}})


def moved(job, precision="fp32"):
    model = build_model(spec_of(job), TOKENIZER, precision, "cpu")
    for weight in trained_weights(model).values():
        weight.data += 0.05 * torch.randn_like(weight)
    return model


@pytest.mark.parametrize(
    ("model_type", "layers"),
    [
        ("phi3", {"qkv_proj", "o_proj", "gate_up_proj", "down_proj"}),
        ("gpt2", {"c_attn", "c_proj", "c_fc"}),
        ("mixtral", {"q_proj", "k_proj", "v_proj", "o_proj", "experts", "base_layer"}),
    ],
)
def test_every_linear_layer_but_the_output_is_adapted_by_default(tmp_path, model_type, layers):
    weights = trained_weights(build_model(spec_of(job_for(tmp_path, model_type)), TOKENIZER, "fp32", "cpu"))
    assert {name.split(".")[-3] for name in weights} == layers


@pytest.mark.parametrize(
    ("model_type", "targets", "message"),
    [
        ("phi3", ["q_proj", "o_proj"], "q_proj matches no linear layer of this phi3 model. It is part of qkv_proj"),
        ("llama", ["v_proj", "dwon_proj"], "Did you mean down_proj"),
        ("llama", ["proj"], "Choose from down_proj, "),
        ("llama", ["mlp"], "mlp matches no linear layer"),
    ],
)
def test_each_target_must_match(tmp_path, model_type, targets, message):
    with pytest.raises(InputError, match=message) as raised:
        model_sizes(spec_of(job_for(tmp_path, model_type, targets=targets)), TOKENIZER)
    assert raised.value.key == "model.lora.targets"


@pytest.mark.parametrize("lora", [{}, {"dora": True}, {"targets": ["embed_tokens", "lm_head"]}], ids=str)
def test_weights_have_the_names_of_pefts_file(tmp_path, lora):
    model = moved(job_for(tmp_path, **lora))
    model.save_pretrained(tmp_path / "adapter", save_embedding_layers=False)
    saved = load_file(tmp_path / "adapter/adapter_model.safetensors")
    torch.testing.assert_close(saved, trained_weights(model), atol=0, rtol=0)


@pytest.mark.parametrize(
    "settings",
    [
        {},
        {"dora": True, "dropout": 0.1},
        {"model_type": "gpt2"},
        {"targets": ["lm_head"]},
        {"targets": ["embed_tokens"]},
        {"quantize": "nf4"},
        {"quantize": "nf4", "dora": True},
    ],
    ids=str,
)
@torch.no_grad()
def test_merged_weights_give_the_logits_that_training_saw(tmp_path, settings):
    job = job_for(tmp_path, **settings)
    model = moved(job).eval()
    expected = model(TOKENS).logits
    load_trained(spec_of(job), TOKENIZER, trained_weights(model), "fp32", "cpu").save_pretrained(tmp_path / "merged")
    apart = load_trained(spec_of(job), TOKENIZER, trained_weights(model), "fp32", "cpu", merge=False)
    for loaded in (AutoModelForCausalLM.from_pretrained(tmp_path / "merged"), apart):
        torch.testing.assert_close(loaded(TOKENS).logits, expected, atol=1e-4, rtol=1e-4)
    assert not torch.allclose(
        load_trained(spec_of(job), TOKENIZER, None, "fp32", "cpu")(TOKENS).logits, expected, atol=1e-2
    )


def test_plain_lora_does_not_import_bitsandbytes_and_leaves_it_available(tmp_path, monkeypatch):
    monkeypatch.delitem(sys.modules, "bitsandbytes", raising=False)
    build_model(spec_of(job_for(tmp_path)), TOKENIZER, "fp32", "cpu")
    assert "bitsandbytes" not in sys.modules
    assert find_spec("bitsandbytes") and is_bnb_available()


@pytest.mark.parametrize("kernels", ["plain", "packed", "fused"])
@pytest.mark.parametrize(("precision", "tolerance"), [("fp32", 1e-4), ("bf16", 0.08)])
def test_qlora_trains_every_adapter_even_after_an_eval(tmp_path, kernels, precision, tolerance):
    job, rows = job_for(tmp_path, quantize="nf4"), random_rows(30, 11)
    model = moved(job, precision)
    assert model.model.model.layers[0].mlp.up_proj.base_layer.weight.nbytes == 64 * 64 // 2
    with torch.no_grad():
        model.eval()(TOKENS)
    found = gradients(model, Forward(model.train(), precision, kernels).summed_loss(rows))
    dense = load_trained(spec_of(job), TOKENIZER, trained_weights(model), precision, "cpu", merge=False).float()
    assert_same_gradients(found, gradients(dense, stock_losses(dense, rows).sum()), tolerance)
