"""The estimate of activations, against what autograd saves."""

from functools import cache

import pytest
import torch
from support.families import save_tiny
from support.gradients import random_rows
from support.jobs import spec_of
from support.models import tiny_model

from outlast.job.loader import read_job
from outlast.kernels.backends import backend_for_job
from outlast.kernels.forward import Forward
from outlast.models.chat.byte_level import bytes_tokenizer
from outlast.models.loading.loader import build_model
from outlast.models.sizes import model_sizes
from outlast.training.planning import memory

TOKENIZER = bytes_tokenizer()


@pytest.fixture(scope="module")
def deep_model(tmp_path_factory):
    @cache
    def folder_of(model_type):
        sizes = {"hidden_size": 64, "intermediate_size": 192, "num_hidden_layers": 8}
        return tiny_model(tmp_path_factory.mktemp(model_type), model_type, **sizes)

    return folder_of


@pytest.mark.parametrize("precision", ["fp32", "bf16"])
@pytest.mark.parametrize(
    ("model_type", "lora", "override"),
    [
        ("llama", {}, "seed=0"),
        ("qwen3", None, "seed=0"),
        ("llama", {"dropout": 0.1}, "seed=0"),
        ("llama", {}, "compute.parallelism=fsdp"),
        ("llama", None, "train.kernels=plain"),
        ("gemma2", None, "seed=0"),
        ("gpt2", None, "seed=0"),
    ],
)
def test_the_estimate_of_activations_is_above_what_is_saved_and_near_it(
    deep_model, model_type, lora, override, precision
):
    folder = deep_model(model_type)
    job = read_job({"model": {"pretrained": str(folder), "lora": lora}, "data": {"train": "text.txt"}}, [override])
    assert 1 < estimate_over_saved(job, precision, 200, 200, 200) < 2.2


def estimate_over_saved(job, precision, *lengths):
    spec = spec_of(job)
    model = build_model(spec, TOKENIZER, precision, "cpu")
    backend = backend_for_job(model.config, spec).backend
    saved = {}

    def keep(tensor):
        saved[tensor.untyped_storage().data_ptr()] = tensor.untyped_storage()
        return tensor

    with torch.autograd.graph.saved_tensors_hooks(keep, lambda tensor: tensor):
        Forward(model, precision, backend.name).summed_loss(random_rows(*lengths))
    weights = {weight.untyped_storage().data_ptr() for weight in model.parameters()}
    held = sum(storage.nbytes() for address, storage in saved.items() if address not in weights)
    sizes = model_sizes(spec, TOKENIZER)
    return memory.activation_bytes(spec, sizes, backend, precision, sum(lengths), max(lengths), False, False) / held


@pytest.mark.parametrize(
    ("model_type", "config"),
    [
        ("bamba", {"mamba_chunk_size": 256, "mamba_d_state": 128}),
        ("jamba", {}),
        ("qwen3_5_moe_text", {"linear_key_head_dim": 128, "linear_value_head_dim": 128}),
        ("llama4", {}),
    ],
)
def test_the_estimate_holds_for_scans_and_experts(tmp_path, model_type, config):
    folder = save_tiny(tmp_path, model_type, **config)
    job = read_job({"model": {"pretrained": str(folder), "lora": {}}, "data": {"train": "text.txt"}})
    assert 1 < estimate_over_saved(job, "fp32", 256, 256) < 2.2
