"""Planning for GPUs on a machine that has none, from a config alone."""

import json

import pytest
from support.configs import CONFIGS
from support.runs import write_job
from support.training import write_rows
from transformers import AutoConfig
from typer.testing import CliRunner

from outlast.cli.check import app
from outlast.errors import InputError
from outlast.models.chat.byte_level import bytes_tokenizer


@pytest.fixture
def check(tmp_path):
    def check(model, *arguments):
        AutoConfig.for_model(**CONFIGS[model]).save_pretrained(tmp_path / "model")
        bytes_tokenizer().save_pretrained(tmp_path / "model")
        data = {"train": write_rows(tmp_path / "rows.jsonl", 100), "chat_template": "none"}
        job = write_job(tmp_path, {"model": {"pretrained": "model"}, "data": data})
        return CliRunner().invoke(app, [str(job), *arguments], catch_exceptions=False).stdout

    return check


def plan(check, model, *overrides):
    report = json.loads(check(model, "--gpu", "80GB", "--json", *overrides))
    assert any("not expected to fit" in each for each in report["warnings"]) != report["machine"]["fits"]
    return report["machine"]


def test_8b_needs_sharding_or_adapters(check):
    alone = plan(check, "Llama-3.1-8B")
    assert (alone["device"], alone["precision"], alone["kernels"], alone["fits"]) == ("cuda", "bf16", "packed", False)
    assert alone["available_memory"] == 80e9 < alone["needed_memory"]
    adapters = plan(check, "Llama-3.1-8B", "model.lora={}", "compute.gpus_per_node=8")
    assert (adapters["parallelism"], adapters["fits"], adapters["ranks"]) == ("ddp", True, 8)
    shown = check("Llama-3.1-8B", "--gpu", "80 GiB", "compute.ranks=8")
    assert "fsdp" in shown and "such a GPU has 85.9 GB" in shown and "pinned" in shown


@pytest.mark.long
def test_what_trains_and_could_not_be_scored_is_refused(check):
    assert plan(check, "Llama-3.1-70B", "model.lora={}", "model.quantize=nf4")["fits"]
    with pytest.raises(InputError, match="Eval val could not score this model, which does not fit on 1 GPU of 80 GB"):
        plan(check, "Llama-3.1-70B", "compute={launcher: slurm, nodes: 64, gpus_per_node: 1}")


@pytest.mark.parametrize("memory", ["H100", "80", "0GB", "-8GB"])
def test_a_gpu_is_given_by_its_memory(check, memory):
    with pytest.raises(InputError, match="such as 80GB"):
        check("Qwen2.5-0.5B", f"--gpu={memory}")
