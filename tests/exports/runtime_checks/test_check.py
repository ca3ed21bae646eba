"""`verify --runtime`: it passes on what we export, and fails on each fault that an export has had."""

import json
import os
import re
import shlex
import shutil
import sys
from pathlib import Path

import gguf
import psutil
import pytest
import torch
from gguf.scripts.gguf_new_metadata import MetadataDetails, copy_with_new_metadata
from safetensors.torch import load_file, save_file
from support import tokenizers
from support.commands import Command
from support.evals import write_rows
from support.families import save_tiny
from support.gguf_families import FAMILIES
from support.needs import lacking
from support.offline import only_loopback
from support.runs import wait_for
from support.runtimes import TOOLS, llama_server, program

import outlast
from outlast.cli.verify import print_runtime_report
from outlast.exports.card_example import without_data_row
from outlast.exports.formats import FORMATS
from outlast.storage.store import open_store
from outlast.supervisor.start import start

LABELS = {"crash": "a bug", "money": "billing é"}
FORMAT = {"prompt": "Sort this: {text}", "completion": "{label}"}
TEMPLATE = "tokenizer.chat_template"


def tickets(folder, labels=LABELS, text="{} {}"):
    rows = [{"text": text.format(word, number), "label": labels[word]} for number in range(9) for word in labels]
    return write_rows(folder / "rows.jsonl", rows)


def job_for(folder, model_type, tokenizer, config=(), exports=None, **data):
    base = save_tiny(folder / "start", model_type, tokenizer, **dict(config))
    return {
        "model": {"pretrained": str(base)},
        "data": {"train": data.pop("train", None) or tickets(folder), "format": FORMAT, "validation": 0.17} | data,
        "train": {"duration": "40steps", "batch_size": 4, "lr": 0.005, "precision": "fp32"},
        "evals": {"val": {"type": "generate", "max_new_tokens": 16, "baseline": False}},
        "exports": exports or {"file": {"format": "gguf", "quantization": "f16"}},
    }


@pytest.fixture
def installed(monkeypatch, tmp_path):
    """Puts only the named runtimes on PATH."""

    def install(*names):
        others = [it for it in os.get_exec_path() if not any(Path(it, n).exists() for n in ("ollama", "vllm"))]
        others = [it for it in others if not Path(it, "llama-server").exists()]
        monkeypatch.setenv("PATH", os.pathsep.join([*(str(Path(program(name)).parent) for name in names), *others]))

    return install


def summary(reports):
    return [(it["runtime"], it["rows"], it["same_prompt"], it["same_answer"], it["faults"]) for it in reports]


@pytest.mark.slow
@pytest.mark.parametrize("family", FAMILIES)
def test_every_family_passes_in_llama_server_and_ollama(family, tmp_path, run_job, installed):
    model_type, tokenizer, config = FAMILIES[family]
    system = None if family == "Mistral Nemo" else "Be brief."  # Its template has no turn for one.
    run = run_job(job_for(tmp_path, model_type, tokenizer(), config, system=system))
    installed("llama-server", "ollama")
    with only_loopback():
        reports = outlast.verify_runtimes(run)
    assert summary(reports) == [("llama-server", 3, 3, 3, []), ("ollama", 3, 3, 3, [])], reports


@pytest.fixture(scope="module")
def tuned(tmp_path_factory, spawner):
    """Not to think, on prompts with a format, and with a token that swallows spaces."""
    from outlast.job.loader import read_job

    folder = tmp_path_factory.mktemp("tuned")
    exports = {"file": {"format": "gguf", "quantization": "f16"}, "model": {}}
    job = job_for(folder, "qwen3", tokenizers.qwen(), {}, exports, template_kwargs={"enable_thinking": False})
    job["data"]["train"] = tickets(folder, text="{} `it's` ```{}```")
    start(read_job(job), open_store(folder / "run"), spawner, False, None)
    return folder / "run"


@pytest.fixture
def run(tuned, tmp_path):
    return outlast.open(shutil.copytree(tuned, tmp_path / "run"))


def stored(run, name):
    return Path(next(each["path"] for each in run.status()["exports"] if each["name"] == name))


def rewrite(run, changes=(), removed=""):
    """The GGUF's metadata, each value by a function of the old one; without the keys that begin with `removed`."""
    file = stored(run, "file") / "model.gguf"
    reader = gguf.GGUFReader(file.rename(file.with_suffix(".old")))
    new = {}
    for key, change in dict(changes).items():
        field = reader.fields[key]
        new[key] = MetadataDetails(field.types[0], change(field.contents()), sub_type=field.types[-1])
    writer = gguf.GGUFWriter(file, reader.fields["general.architecture"].contents())
    copy_with_new_metadata(reader, writer, new, [key for key in reader.fields if removed and key.startswith(removed)])


def in_llama_server(run, installed):
    installed("llama-server")
    (report,) = outlast.verify_runtimes(run, "file")
    return report


def test_the_command_reports_each_export_and_runtime_and_names_those_it_lacks(run, installed, monkeypatch, capsys):
    installed("llama-server")
    command = Command(monkeypatch, capsys)
    reports = json.loads(command("verify", run.path, "--runtime", "--json"))
    assert [it["export"] for it in reports] == ["file", "model"]
    assert summary(reports) == [("llama-server", 3, 3, 3, []), ("transformers", 3, 3, 3, [])]
    assert [it["kept_update"] for it in reports] == pytest.approx([1, 1], abs=0.01)
    assert "file is not tried in ollama" in command.printed.err and "model is not tried in vllm" in command.printed.err


def test_a_server_that_turns_thinking_on_fails(run, installed, capsys):
    rewrite(run, {TEMPLATE: lambda old: re.sub(r"\{%- set enable_thinking = force_.*?%\}", "", old)})
    report = in_llama_server(run, installed)
    assert (report["same_prompt"], report["first_difference"]["kind"]) == (0, "prompt")
    assert "other tokens" in report["faults"][0]
    print_runtime_report(report)
    assert re.search(r"(?s)llama-server fails.*0 of 3 \(0%\).*rows.jsonl:\d+.*ours: .*<think>", capsys.readouterr().out)


def test_a_template_without_the_format_fails(run, installed):
    rewrite(run, {TEMPLATE: lambda old: old.replace("Sort this: ", "")})
    report = in_llama_server(run, installed)
    assert report["same_prompt"] == 0 and report["faults"]


def test_a_server_that_samples_fails_even_where_its_answers_agree(run, installed):
    rewrite(run, removed="general.sampling")
    assert "Its temperature is 0.8, and the job's is 0." in in_llama_server(run, installed)["faults"]


def test_an_added_token_that_is_split_otherwise_fails(run, installed):
    def as_ordinary(types):
        return [gguf.TokenType.NORMAL if it == gguf.TokenType.USER_DEFINED else it for it in types]

    rewrite(run, {"tokenizer.ggml.token_type": as_ordinary})
    assert in_llama_server(run, installed)["same_prompt"] == 0


def test_other_weights_are_no_near_tie(run, installed, monkeypatch):
    def with_other_answers(*arguments):
        model = load(*arguments)
        model.lm_head.weight.data *= -1
        return model

    load = FORMATS["gguf"].load
    monkeypatch.setattr(FORMATS["gguf"], "load", with_other_answers)
    report = in_llama_server(run, installed)
    assert (report["same_prompt"], report["same_answer"]) == (3, 0) and "does not explain" in report["faults"][0]


def test_a_near_tie_is_counted_and_is_no_fault(run, installed, monkeypatch):
    def with_a_rival(spec, folder, tokenizer, *rest):
        model = load(spec, folder, tokenizer, *rest)
        weight = model.lm_head.weight.data
        weight[tokenizer.encode("Z")[0]] = weight[tokenizer.convert_tokens_to_ids("<|im_end|>")] * 1.01
        return model

    load = FORMATS["gguf"].load
    monkeypatch.setattr(FORMATS["gguf"], "load", with_a_rival)
    report = in_llama_server(run, installed)
    assert (report["same_answer"], report["near_ties"], report["faults"]) == (0, 3, [])


def test_a_token_that_is_printed_as_its_name_fails(tmp_path, run_job, installed):
    model_type, tokenizer, config = FAMILIES["Gemma 3"]
    rows = tickets(tmp_path, {"crash": "a    bug", "money": "a    bill"})
    run = run_job(job_for(tmp_path, model_type, tokenizer(), config, train=rows))
    assert not in_llama_server(run, installed)["faults"]
    spaces = tokenizer().convert_tokens_to_ids(["▁▁", "▁▁▁", "▁▁▁▁"])

    def as_added(types):
        return [gguf.TokenType.USER_DEFINED if number in spaces else it for number, it in enumerate(types)]

    rewrite(run, {"tokenizer.ggml.token_type": as_added})
    report = in_llama_server(run, installed)
    assert (report["same_prompt"], report["same_answer"]) == (3, 0) and "▁" in report["first_difference"]["theirs"]
    assert report["faults"]


def test_an_update_that_was_rounded_away_fails(tmp_path, run_job, installed, monkeypatch):
    job = job_for(tmp_path, "llama", tokenizers.smollm(), {}, {"model": {"dtype": "bf16"}})
    file = tmp_path / "start/model.safetensors"
    save_file({name: it.bfloat16().float() for name, it in load_file(file).items()}, file, {"format": "pt"})
    job["evals"]["val"]["max_new_tokens"] = 1
    run = run_job(job, "train.lr=3e-6", "train.duration=3steps", "train.schedule=constant")
    installed()
    (report,) = outlast.verify_runtimes(run)
    assert report["kept_update"] == pytest.approx(1, abs=0.25) and not report["faults"]
    nearest = {name: it.to(torch.bfloat16) for name, it in run.checkpoint().load(keys=["model"])["model"].items()}
    save_file(nearest, stored(run, "model") / "model.safetensors", {"format": "pt"})
    # The weights are compared before any runtime starts, so a second process of transformers would add nothing.
    monkeypatch.setattr(FORMATS["hf"], "python_lines", lambda *_: ["raise SystemExit"])
    assert "of what training changed" in outlast.verify_runtimes(run)[0]["faults"][0]


@pytest.mark.slow
def test_ollama_fails_with_another_template_or_without_the_decoding(run, installed):
    modelfile = stored(run, "file") / "Modelfile"
    modelfile.write_text('FROM ./model.gguf\nTEMPLATE """{{ .Prompt }}"""\nPARAMETER num_predict 1\n')
    installed("ollama")
    with only_loopback():
        (report,) = outlast.verify_runtimes(run, "file")
    assert report["same_prompt"] == 0 and "Its temperature is 0.8, and the job's is 0." in report["faults"]


def test_a_runtime_that_does_not_start_is_a_fault_with_its_own_words(run, installed):
    rewrite(run, {"qwen3.block_count": lambda count: count + 1})
    (fault,) = in_llama_server(run, installed)["faults"]
    assert fault.startswith("It did not start") and "blk.4" in fault


def test_an_export_that_is_named_must_have_a_runtime(run, installed):
    installed()
    with pytest.raises(outlast.InputError, match="runs in llama-server or ollama"):
        outlast.verify_runtimes(run, "file")


def test_a_killed_check_leaves_no_server(run, installed, start_command):
    installed("llama-server")
    (folder := Path(run.path).with_name("bin")).mkdir()
    (folder / "llama-server").write_text(f"#!{sys.executable}\nimport time\ntime.sleep(600)\n")
    (folder / "llama-server").chmod(0o755)
    command = start_command("verify", run.path, "--runtime", PATH=f"{folder}{os.pathsep}{os.environ['PATH']}")

    def started():
        return [it for it in psutil.Process(command.pid).children() if "-I" in it.cmdline() or "-m" in it.cmdline()]

    wait_for(lambda: len(started()) == 2)
    children = started()
    command.kill()
    wait_for(lambda: not any(it.is_running() and it.status() != psutil.STATUS_ZOMBIE for it in children))


def blocks(card, language):
    return [text for _, text in re.findall(rf"(?ms)^(`{{3,}}){language}\n(.*?)\n\1$", card)]


def test_the_cards_curl_line_gives_the_cards_answer(run):
    card = (stored(run, "file") / "README.md").read_text()
    argv = shlex.split(next(block for block in blocks(card, "sh") if ":8080" in block))
    body = json.loads(argv[-1])
    assert list(body) == ["messages"] and re.fullmatch(r"\w+ `it's` ```\d```", body["messages"][0]["content"])
    with llama_server(stored(run, "file") / "model.gguf") as post:
        (reply,) = post(argv[1].partition("8080/")[2], **body)["choices"]
    pattern, answer = blocks(card, "text")
    assert pattern == FORMAT["prompt"] and reply["message"]["content"] == answer and answer in LABELS.values()
    assert "it's" not in without_data_row(card) and "## Settings" in without_data_row(card)


def test_the_cards_python_gives_the_cards_answer(run, capsys):
    card = (stored(run, "model") / "README.md").read_text()
    exec("\n".join(blocks(card, "python")), {"FOLDER": str(stored(run, "model"))})
    assert capsys.readouterr().out.strip() == blocks(card, "text")[-1]


@pytest.mark.slow
def test_a_model_of_running_text_is_asked_to_continue_it(tmp_path, run_job, installed):
    (text := tmp_path / "text.txt").write_text(" ".join(f"the work {number % 7} of" for number in range(400)))
    job = job_for(tmp_path, "llama", tokenizers.llama_3(), {}, {"file": {"format": "gguf"}, "model": {}})
    run = run_job(job | {"data": {"train": str(text), "seq_len": 32, "validation": 0.05}})
    installed("llama-server", "ollama")
    with only_loopback():
        reports = outlast.verify_runtimes(run, limit=2)
    assert [(it["same_prompt"], it["faults"]) for it in reports] == [(2, [])] * 3, reports


@pytest.mark.slow
def test_adapters_in_nf4_pass_over_a_base_that_samples(tmp_path, run_job, installed):
    job = job_for(tmp_path, "llama", tokenizers.smollm(), {"initializer_range": 0.2}, {"it": {"format": "adapter"}})
    (tmp_path / "start/generation_config.json").write_text('{"do_sample": true, "temperature": 2.0}')
    run = run_job(job, "model.lora={}", "model.quantize=nf4", "train.duration=4steps")
    installed()
    (report,) = outlast.verify_runtimes(run)
    assert (report["same_prompt"], report["same_answer"] + report["near_ties"], report["faults"]) == (3, 3, [])


def tool_job(folder, exports):
    place = {"type": "object", "properties": {"port": {"type": "string", "description": "A port."}}}
    tool = {"name": "tide", "description": "High water.", "parameters": place | {"required": ["port"]}}
    call = {"type": "function", "function": {"name": "tide", "arguments": {"port": "Cork"}}}
    turns = [
        [{"role": "user", "content": f"Tide {n}?"}, {"role": "assistant", "tool_calls": [call]}] for n in range(12)
    ]
    rows = [{"messages": each, "tools": [{"type": "function", "function": tool}]} for each in turns]
    sizes = {"hidden_size": 128, "num_hidden_layers": 2, "max_position_embeddings": 1024}
    job = job_for(folder, "qwen2", tokenizers.qwen("qwen2_5"), sizes, exports)
    job["evals"]["val"]["max_new_tokens"] = 80
    job["train"] |= {"duration": "200steps", "batch_size": 1, "lr": 0.003}
    return job | {"data": {"train": write_rows(folder / "calls.jsonl", rows), "validation": 0.17}}


@pytest.mark.slow
def test_tool_calls_are_compared_as_calls(tmp_path, run_job, installed):
    run = run_job(tool_job(tmp_path, {"file": {"format": "gguf", "quantization": "f16"}}))
    assert [row["correct"] for row in run.predictions("val")] == [True, True]
    installed("llama-server", "ollama")
    with only_loopback():
        reports = outlast.verify_runtimes(run)
    assert summary(reports) == [("llama-server", 2, 2, 2, []), ("ollama", 2, 2, 2, [])], reports


@pytest.mark.long
@pytest.mark.timeout(1800)
def test_a_whole_model_and_an_adapter_pass_in_vllm(tmp_path, run_job, installed, monkeypatch):
    if not (TOOLS / "vllm/bin/vllm").exists():
        lacking("vLLM is not installed: see `make test-long`")
    first = run_job(tool_job(tmp_path, {"model": {"dtype": "bf16"}}), dir=tmp_path / "first")
    job = job_for(tmp_path / "second", "qwen2", tokenizers.qwen(), {}, {"adapter": {"format": "adapter"}})
    second = run_job(job | {"model": {"pretrained": first.path, "lora": {}}}, "train.duration=100steps")
    installed("vllm")
    monkeypatch.setenv("VLLM_CPU_KVCACHE_SPACE", "1")
    with only_loopback():
        reports = outlast.verify_runtimes(first) + outlast.verify_runtimes(second)
    assert [(it["runtime"], it["faults"]) for it in reports] == [("transformers", []), ("vllm", [])] * 2, str(reports)
    assert all(it["same_prompt"] == it["same_answer"] == it["rows"] for it in reports)
