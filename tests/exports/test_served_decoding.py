"""An export is served with the decoding under which its answers were scored, or else with the model's own."""

import json

import pytest
from support import tokenizers
from support.evals import write_rows
from support.runtimes import llama_server, ollama
from support.serving import exported, turn
from transformers import GenerationConfig

from outlast.exports.decoding import Decoding, scored_decoding
from outlast.exports.formats import FORMATS
from outlast.job.loader import read_job
from outlast.job.resolved import ModelJob

OWN = {"do_sample": True, "temperature": 0.25, "top_p": 0.5, "repetition_penalty": 1.5, "max_new_tokens": 9}
GREEDY = {"it": {"type": "generate", "match": "label"}}
SAMPLED = {"it": {"type": "generate", "samples": 2, "top_p": 0.75}}


@pytest.mark.parametrize(
    ("evals", "decoding"),
    [
        ([{}], Decoding()),
        ([{"data": "answered", "temperature": 0.5, "top_k": 3}], Decoding(0.5, 3)),
        ([{"data": "unanswered"}], None),
        ([{"match": "none"}, {"prompts": "Hi"}], None),
        ([{"prompts": "Hi", "temperature": 2}, {"match": "exact", "samples": 4}], Decoding(1)),
    ],
)
def test_only_an_eval_that_scores_answers_sets_the_decoding(evals, decoding, tmp_path):
    rows = {"answered": {"prompt": "a", "completion": "b"}, "unanswered": {"prompt": "a"}}
    paths = {name: write_rows(tmp_path / f"{name}.jsonl", [row]) for name, row in rows.items()}
    evals = [it | {"data": paths[it["data"]]} if "data" in it else it for it in evals]
    job = {"model": {"architecture": {"model_type": "llama"}}, "data": {"train": paths["answered"]}}
    job["evals"] = {f"e{number}": it | {"type": "generate"} for number, it in enumerate(evals)}
    assert scored_decoding(ModelJob.of(read_job(job))) == decoding


@pytest.mark.parametrize(
    ("evals", "expected"),
    [
        ({}, OWN),
        (GREEDY, {"do_sample": False, "temperature": 0, "max_new_tokens": 9}),
        (SAMPLED, {"do_sample": True, "temperature": 1, "top_k": 0, "top_p": 0.75, "max_new_tokens": 9}),
    ],
)
def test_the_generation_config_carries_the_decoding(evals, expected, tmp_path):
    _, folder = exported(tmp_path, tokenizers.smollm(), format="hf", generation=OWN, evals=evals)
    stored = json.loads((folder / "generation_config.json").read_text())
    assert {key: value for key, value in stored.items() if not key.endswith("_token_id")} == expected
    GenerationConfig.from_pretrained(folder).save_pretrained(tmp_path / "again")


@pytest.mark.parametrize(
    ("evals", "expected"),
    [({}, [0.25, 50, 0.5, 0, 1.5]), (GREEDY, [0, 0, 1, 0, 1]), (SAMPLED, [1, 0, 0.75, 0, 1])],
)
def test_llama_server_takes_the_decoding_from_the_file(evals, expected, tmp_path):
    _, folder = exported(tmp_path, tokenizers.smollm(), generation=OWN, evals=evals)
    with llama_server(folder / "model.gguf") as post:
        used = post("completion", prompt="a", n_predict=1, grammar='root ::= "a"')["generation_settings"]
    assert [used[key] for key in ("temperature", "top_k", "top_p", "min_p", "repeat_penalty")] == expected
    assert used["samplers"] == ["penalties", "temperature", "top_k", "top_p", "min_p"]


@pytest.mark.cluster
def test_ollama_answers_greedily_on_both_its_routes(tmp_path):
    _, folder = exported(tmp_path, tokenizers.smollm(), generation=OWN, evals=GREEDY)
    asked = [turn("user", "a")]
    with ollama(folder, tmp_path / "ollama") as chat:
        greedy = chat(asked, options={"num_predict": 12, "temperature": 0, "repeat_penalty": 1})["message"]["content"]
        assert greedy and chat(asked, options={"num_predict": 12})["message"]["content"] == greedy
        assert chat(asked, "v1/chat/completions", max_tokens=12)["choices"][0]["message"]["content"] == greedy


@pytest.mark.parametrize(("format", "options"), [("hf", " --dtype float32"), ("int4", "")])
def test_vllm_is_told_to_keep_weights_in_fp32(format, options, tmp_path):
    plan, folder = exported(tmp_path, tokenizers.smollm(), format=format)
    assert FORMATS[format].usage(plan.job.model_spec, folder)["vllm"] == [f"vllm serve FOLDER{options}"]
