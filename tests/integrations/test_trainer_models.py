"""A Trainer's run has the built-in evals, exports, `chat` and `predict`."""

import json
from pathlib import Path
from types import SimpleNamespace

import pytest
import torch
from peft import AutoPeftModelForCausalLM
from support.evals import lively_model, scored, uneven_rows
from support.families import logits_of, stock_model
from support.killing import kills
from transformers import AutoModelForCausalLM, BitsAndBytesConfig
from typer.testing import CliRunner

from outlast.cli.main import build_app
from outlast.errors import InputError
from outlast.integrations.trainer_frozen import require_frozen_as_stored
from outlast.job.loader import read_job
from outlast.models.chat.tokenizer import DEFAULT_TEMPLATE
from outlast.text import escape_control_characters

TRAINERS = Path(__file__).with_name("trainers.py")


@pytest.fixture
def job(tmp_path):
    def job(how, **sections):
        start = lively_model(tmp_path / "start", chat_template=DEFAULT_TEMPLATE)
        params = {"how": how, "out": str(tmp_path / "out"), "start": str(start)}
        evals = {"val": {"type": "loss", "data": uneven_rows(tmp_path / "rows.jsonl"), "every": "2steps"}}
        evals["say"] = {"type": "generate", "data": evals["val"]["data"], "max_new_tokens": 4}
        return {
            "entrypoint": f"{TRAINERS}:tune",
            "params": params,
            "evals": evals,
            "compute": {"max_failures": 1},
        } | sections

    return job


def outlast(*arguments):
    result = CliRunner().invoke(build_app(), list(map(str, arguments)), catch_exceptions=False)
    assert result.exit_code == 0, result.output
    return result.stdout


@pytest.mark.slow
@pytest.mark.parametrize(
    "how", ["lora", "frozen", *(pytest.param(it, marks=pytest.mark.long) for it in ("lora with a head", "scratch"))]
)
def test_the_scores_and_exports_are_of_the_model_that_trl_trained(how, job, run_job, tmp_path):
    exports = {"model": {}, "small": {"format": "gguf", "quantization": "q4_0"}}
    exports |= {"lora": {"format": "adapter"}} if "lora" in how else {}
    run = run_job(job(how, exports=exports), *kills(tmp_path / "run", [2], every=2))
    status = run.status()
    assert (run.state, status["failed_exports"]) == ("completed", []), (status["message"], run.logs()[-30:])

    theirs, folder = logits_of(stock_model(tmp_path / "out")), tmp_path / "run/exports"
    torch.testing.assert_close(logits_of(stock_model(folder / "model")), theirs, atol=1e-4, rtol=0)
    if "lora" in how:
        adapted = AutoPeftModelForCausalLM.from_pretrained(folder / "lora")
        torch.testing.assert_close(logits_of(adapted), theirs, atol=1e-4, rtol=0)
    assert "GPTQ" in (folder / "small/README.md").read_text()
    losses = {each["step"]: each["metrics"]["loss"] for each in status["evals"] if each["name"] == "val"}
    assert sorted(losses) == [0, 2, 4][how == "scratch" :]
    for step, model in [(4, folder / "model"), (0, tmp_path / "start")][: 1 if how == "scratch" else 2]:
        expected = scored(model, type="loss", data=str(tmp_path / "rows.jsonl")).metrics["loss"]
        assert losses[step] == pytest.approx(expected, rel=1e-5)

    stored = run.predictions("say", step=4)
    outlast("predict", run.path, tmp_path / "rows.jsonl", "--to", tmp_path / "said.jsonl", "--max-new-tokens", 4)
    said = [json.loads(line)["prediction"] for line in (tmp_path / "said.jsonl").read_text().splitlines()]
    assert said == [row["output"] for row in stored] and any(said)
    asked = ["--prompt", stored[0]["input"], "--max-new-tokens", 4]
    for flags in ([], ["--export", "model"]):
        assert outlast("chat", run.path, *flags, *asked) == escape_control_characters(said[0]) + "\n"
    outlast("export", run.path, "--format", "int4", "--to", tmp_path / "later")
    assert "val/loss" in (tmp_path / "later/README.md").read_text()


def test_a_mistake_in_an_export_stops_the_run_before_its_first_step(job, run_job):
    run = run_job(job("frozen", exports={"it": {"format": "int4", "group_size": 7}}))
    assert "groups of 7 do not divide" in run.status()["message"] and not list(run.metrics())


def test_a_frozen_weight_that_the_code_changed_is_refused_and_one_that_it_rounded_is_not(job, run_job, tmp_path):
    run = run_job(job("lora, edited"))
    assert "layers.0.self_attn.q_proj.weight is frozen, and is not what" in run.status()["message"]
    assert not list(run.metrics())
    assert run_job(job("lora, rounded", evals={}, exports={"it": {}}), dir=tmp_path / "rounded").state == "completed"


def test_a_loop_that_cannot_tell_its_model_is_stopped_at_its_start(job, run_job, tmp_path):
    plain = {"entrypoint": f"{TRAINERS}:main", "params": {"how": "epoch", "out": str(tmp_path / "out")}}
    assert "its tokenizer as processing_class" in run_job(job("") | plain).status()["message"]
    own = {"entrypoint": f"{TRAINERS.parents[2]}/examples/loops/torch_loop.py:main"}
    own |= {"params": read_job(TRAINERS.parents[2] / "examples/loops/torch_loop.yaml").params}
    run = run_job(job("") | own, dir=tmp_path / "own")
    assert "only by TrainerCallback" in run.status()["message"] and len(run.status()["attempts"]) == 1


@pytest.mark.parametrize("is_stored_packed", [False, True])
def test_a_changed_frozen_weight_of_a_model_in_4_bits_is_refused(tmp_path, is_stored_packed):
    pytest.importorskip("bitsandbytes")
    start = str(lively_model(tmp_path / "start"))
    in_4_bits = BitsAndBytesConfig(load_in_4bit=True, bnb_4bit_quant_type="nf4", bnb_4bit_use_double_quant=True)
    model = AutoModelForCausalLM.from_pretrained(start, quantization_config=in_4_bits, dtype=torch.bfloat16)
    if is_stored_packed:
        model.save_pretrained(start := str(tmp_path / "packed"))
        model = AutoModelForCausalLM.from_pretrained(start)
    trainer = SimpleNamespace(model=model.requires_grad_(False))
    require_frozen_as_stored(trainer, start)
    for name in ("model.layers.0.self_attn.q_proj.weight", "model.embed_tokens.weight"):
        model.get_parameter(name).data[0, 0] += 1
        with pytest.raises(InputError, match=f"{name} is frozen"):
            require_frozen_as_stored(trainer, start)
