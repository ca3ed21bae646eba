"""Each rank's slices are those of the whole starting model, which no rank holds."""

import weakref

import pytest
import torch
from safetensors.torch import load_file, save_file
from support.jobs import spec_of
from support.models import TINY, tiny_model

from outlast.devices.hardware import DTYPES
from outlast.job.loader import read_job
from outlast.models.chat.byte_level import bytes_tokenizer
from outlast.models.loading.loader import build_model
from outlast.models.loading.slices import sliced_model

TOKENIZER = bytes_tokenizer()
EXPERTS = {"num_experts": 4, "num_experts_per_tok": 2, "moe_intermediate_size": 16}


def middle(whole):
    return whole[len(whole) // 3 : len(whole) * 2 // 3]


def assert_slices_of_the_whole(model, precision="fp32"):
    spec = spec_of(read_job({"seed": 3, "model": model, "data": {"train": "text.txt"}}))
    whole = build_model(spec, TOKENIZER, precision, "cpu")
    empty, slices = sliced_model(spec, TOKENIZER, DTYPES[precision] if spec.lora else torch.float32, middle)
    assert slices.keys() == dict(whole.named_parameters()).keys()
    for name, weight in whole.named_parameters():
        blank = empty.get_parameter(name)
        assert blank.is_meta and (blank.dtype, blank.requires_grad) == (weight.dtype, weight.requires_grad), name
        assert torch.equal(slices[name].to(weight.dtype), middle(weight)), name
    for name, buffer in whole.named_buffers():
        assert torch.equal(empty.get_buffer(name), buffer), name


@pytest.mark.parametrize(
    ("model_type", "config"),
    [("qwen3", {"tie_word_embeddings": True}), ("gemma2", {"pad_token_id": 100}), ("qwen3_moe", EXPERTS)],
)
def test_a_seed_draws_the_same_weights(model_type, config):
    assert_slices_of_the_whole({"architecture": {"model_type": model_type, **TINY, **config}})


@pytest.mark.parametrize("stored", [torch.float32, torch.bfloat16])
@pytest.mark.parametrize(("lora", "precision"), [(None, "fp32"), ({}, "bf16")])
@pytest.mark.parametrize(("model_type", "config"), [("gemma2", {}), ("gpt2", {}), ("qwen3_moe", EXPERTS)])
def test_pretrained_weights_and_their_adapters_are_the_same(tmp_path, model_type, config, lora, precision, stored):
    file = tiny_model(tmp_path, model_type, **config) / "model.safetensors"
    save_file({name: each.to(stored, copy=True) for name, each in load_file(file).items()}, file, {"format": "pt"})
    assert_slices_of_the_whole({"pretrained": str(tmp_path), "lora": lora}, precision)


def test_an_output_layer_that_is_tied_only_by_its_config_keeps_its_own_weights(tmp_path):
    file = tiny_model(tmp_path, tie_word_embeddings=True) / "model.safetensors"
    weights = {name: each.clone() for name, each in load_file(file).items()}
    save_file(weights | {"lm_head.weight": torch.rand(257, 32)}, file, {"format": "pt"})
    assert_slices_of_the_whole({"pretrained": str(tmp_path)})


@pytest.mark.parametrize("is_pretrained", [False, True])
def test_only_a_weight_or_two_are_whole_at_a_time(tmp_path, is_pretrained):
    model = {"architecture": {"model_type": "qwen3", **TINY}}
    model = {"pretrained": str(tiny_model(tmp_path))} if is_pretrained else model
    seen, counts = {}, []

    def cut(whole):
        storage = whole.untyped_storage()
        if whole.ndim > 1:
            seen[storage._cdata] = weakref.ref(storage)
        counts.append(sum(bool(each() is not None and each().nbytes()) for each in seen.values()))
        return middle(whole)

    sliced_model(spec_of(read_job({"model": model, "data": {"train": "text.txt"}})), TOKENIZER, torch.float32, cut)
    assert len(counts) > 14 and max(counts) <= 3
