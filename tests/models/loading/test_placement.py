"""Scoring a model that one device does not hold."""

import pytest
import torch
from support.configs import CONFIGS
from support.jobs import score_checkpoint, spec_of
from support.models import tiny_model
from support.training import plan_of, small_job, write_rows

from outlast.job.loader import read_job
from outlast.models.chat.byte_level import bytes_tokenizer
from outlast.models.configs import load_config
from outlast.models.loading import placement
from outlast.models.loading.loader import build_model, load_model, trained_weights
from outlast.models.loading.starting_model import empty_model


def empty(name):
    spec = spec_of(read_job({"model": {"architecture": CONFIGS[name]}, "data": {"train": "text.txt"}}))
    return empty_model(spec, load_config(spec, bytes_tokenizer()), torch.bfloat16)


def test_70b_takes_three_gpus_or_one_in_4_bits():
    model, rooms = empty("Llama-3.1-70B"), [(index, 68e9) for index in range(8)]
    spread = placement.fit_into_rooms(model, rooms, in_4_bits=False)
    assert list(dict.fromkeys(spread.values())) == [0, 1, 2] and len(spread) == 80 + 4
    assert placement.fit_into_rooms(model, rooms[:2], in_4_bits=False) is None
    assert placement.fit_into_rooms(model, rooms, in_4_bits=True) == {"": 0}


def test_a_tied_output_layer_stays_with_the_embeddings():
    spread = placement.fit_into_rooms(empty("Llama-3.2-3B"), [(0, 4e9), (1, 4e9)], in_4_bits=False)
    assert (spread["model.embed_tokens"], spread["model.norm"], spread["lm_head"]) == (0, 1, 0)


@pytest.mark.parametrize("quantize", [None, pytest.param("nf4", marks=pytest.mark.slow)])
def test_with_too_little_memory_the_score_is_the_same(tmp_path, monkeypatch, quantize):
    """A stored model is then read from the disk as it runs, and one in 4 bits stays so, with its adapters apart."""
    rows, folder = (
        write_rows(tmp_path / "rows.jsonl", 6),
        tiny_model(tmp_path / "model", hidden_size=64, num_hidden_layers=4),
    )
    model = {"lora": {}, "quantize": quantize} if quantize else {}
    job = plan_of(small_job(folder, rows, model=model, data={"validation": 0.5})).job
    weights = trained_weights(build_model(job.model_spec, bytes_tokenizer(), "fp32", "cpu"))
    weights = {name: torch.randn_like(each) / 10 for name, each in weights.items()} if quantize else None
    with_room = score_checkpoint(job, "val", weights).metrics["loss"]
    monkeypatch.setattr(placement, "available_memory", lambda device: 300_000)
    loaded = load_model(job.model_spec, bytes_tokenizer(), weights, "fp32", "cpu")
    assert any(each.dtype == torch.uint8 if quantize else each.is_meta for each in loaded.parameters())
    assert score_checkpoint(job, "val", weights).metrics["loss"] == pytest.approx(with_room, rel=1e-4)
