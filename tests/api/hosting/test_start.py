"""Which models are hosted, and what their jobs decide about their answers."""

import gc
import json
import re
import shutil
import signal
from types import SimpleNamespace

import openai
import pytest
from support.evals import lively_model, write_rows
from support.hosting import PORT, asking, client_of, finished_run, whole_and_streamed
from support.models import tiny_model
from support.runs import wait_for

import outlast
from outlast.api.hosting import catalog
from outlast.errors import InputError

LABELS = ["billing", "lost card"]
QUESTIONS = ["Where is it?", "Why so much?", "Hello"]
SMALL = {"port": 0, "cache_gb": 0.05}


@pytest.fixture(scope="module")
def job(tmp_path_factory):
    folder = tmp_path_factory.mktemp("hosted")
    rows = [{"text": f"Ticket {n}", "label": LABELS[n % 2]} for n in range(24)]
    data = {"train": str(write_rows(folder / "rows.jsonl", rows)), "validation": 0.25, "system": "Be brief."}
    return {
        "model": {"pretrained": lively_model(folder / "base"), "lora": {}},
        "data": data | {"format": {"prompt": "Sort: {text}", "completion": "{label}"}},
        "train": {"duration": "2steps", "batch_size": 4, "lr": 0.02, "precision": "fp32"},
    }


@pytest.fixture(scope="module")
def runs(job, tmp_path_factory, spawner):
    folder = tmp_path_factory.mktemp("runs")
    classifier = job | {"evals": {"answers": {"type": "generate", "match": "label", "max_new_tokens": 12}}}
    with_export = job | {"seed": 1, "exports": {"small": {"format": "adapter"}}}
    return finished_run(classifier, folder / "sorter", spawner), finished_run(with_export, folder / "writer", spawner)


def answers(client, model, **options):
    return [whole_and_streamed(client, asking(question, model, **options)) for question in QUESTIONS]


def predicted(run, **options):
    return run.predict([{"text": question} for question in QUESTIONS], **options)


def test_adapters_share_their_base_and_answer_as_predict_does(runs):
    sorter, writer = runs
    with outlast.host(runs, **SMALL) as server, client_of(server) as client:
        labelled = answers(client, "sorter")
        sampled = answers(client, "sorter", temperature=2, seed=1)
        written = answers(client, "writer", max_tokens=10)
        (engine,) = {model.engine for model in server._models.values()}
        first, second = (decoder._body.layers[0].mlp.up_proj for decoder in engine._decoders.values())
        assert first.weight is second.weight and first.lora_B["default"].weight is not second.lora_B["default"].weight
    expected = predicted(sorter)
    assert [choice.message.content for choice in labelled] == [row["prediction"] for row in expected]
    assert [choice.confidence for choice in labelled] == pytest.approx(
        [row["confidence"] for row in expected], abs=2e-3
    )
    assert {choice.message.content for choice in labelled + sampled} <= set(LABELS)
    texts = [row["prediction"] for row in predicted(writer, max_new_tokens=10)]
    assert [choice.message.content for choice in written] == texts
    assert texts != [row["prediction"] for row in predicted(writer, max_new_tokens=10, step=0)]


@pytest.mark.parametrize("choice", [{"step": 0}, {"export": "small"}])
def test_a_step_or_an_export_is_served_alone_or_beside_another(runs, choice, tmp_path):
    shutil.copytree(runs[1].path, tmp_path / "twin")
    expected = [row["prediction"] for row in predicted(runs[1], max_new_tokens=10, **choice)]
    for hosted in ([runs[1]], [tmp_path / "twin", runs[1]]):
        with outlast.host(hosted, **choice, **SMALL) as server, client_of(server) as client:
            assert [each.message.content for each in answers(client, "writer", max_tokens=10)] == expected
            assert server.models["writer"] == "-".join(map(str, *choice.items()))


def test_the_jobs_schema_holds_unless_the_request_has_its_own(job, tmp_path, spawner):
    rows = write_rows(tmp_path / "rows.jsonl", [{"prompt": f"{n}?", "completion": "[true]"} for n in range(8)])
    schema = {"type": "array", "items": {"const": True}, "minItems": 1, "maxItems": 1}
    settings = {
        "data": {"train": str(rows), "validation": 0.25},
        "evals": {"val": {"type": "generate", "schema": schema}},
    }
    own = {"type": "json_schema", "json_schema": {"name": "n", "schema": {"const": 7}}}
    with outlast.host(finished_run(job | settings, tmp_path / "lists", spawner), **SMALL) as server:
        client = client_of(server)
        assert [json.loads(each.message.content) for each in answers(client, "lists")] == [[True]] * 3
        assert [json.loads(each.message.content) for each in answers(client, "lists", response_format=own)] == [7] * 3


def test_run_at_best_moves_on_with_its_run_and_lets_go_of_the_old_weights(job, tmp_path, spawner, monkeypatch):
    monkeypatch.setattr(catalog, "POLL_SECONDS", 0.1)
    run = finished_run(job, tmp_path / "live", spawner)
    first_commit = next(event["number"] for event in run.events() if event["kind"] == "CheckpointCommitted")
    journal = sorted((tmp_path / "live/journal").iterdir())
    still_to_come = {file: file.read_bytes() for file in journal[first_commit - 1 :]}
    for file in still_to_come:
        file.unlink()
    with outlast.host(f"{run.path}@best", **SMALL) as server, client_of(server) as client:
        before = answers(client, "live@best", max_tokens=10)
        assert server.models == {"live@best": "step-0"}
        for file, content in still_to_come.items():
            (tmp_path / "entry").write_bytes(content)
            (tmp_path / "entry").rename(file)
        wait_for(lambda: server.models == {"live@best": "step-2"})
        after = [each.message.content for each in answers(client, "live@best", max_tokens=10)]
        engine = server._models["live@best"].engine
        wait_for(lambda: gc.collect() is not None and len(engine._decoders) == 1)
    assert after == [row["prediction"] for row in predicted(run, max_new_tokens=10)]
    assert after != [each.message.content for each in before]


def test_what_cannot_be_hosted_is_refused_with_the_reason(runs, monkeypatch):
    with pytest.raises(InputError, match="would both be the model sorter"):
        outlast.host([runs[0], runs[0]], **SMALL)
    with pytest.raises(InputError, match="chooses its own checkpoint"):
        outlast.host(f"{runs[0].path}@best", step=2, **SMALL)
    with pytest.raises(InputError, match="no export named big"):
        outlast.host(runs[0], export="big", **SMALL)
    monkeypatch.setenv("OUTLAST_API_KEY", "two words")
    with pytest.raises(InputError, match="OUTLAST_API_KEY has a space"):
        outlast.host(runs[0], **SMALL)


def test_the_command_prints_what_a_client_needs_but_not_a_key_that_it_was_given(runs, start_command):
    process = start_command("host", runs[0].path, "--port", 0, "--cache-gb", 0.05, OUTLAST_API_KEY="sk-given")
    wait_for(lambda: "Ctrl-C" in process.output.read_text() or process.poll() is not None)
    printed = process.output.read_text()
    assert "sorter (step-2)" in printed and "sk-given" not in printed
    server = SimpleNamespace(url=re.search(r"http://\S+", printed)[0], key="sk-given")
    assert client_of(server).chat.completions.create(**asking("Hi", "sorter")).choices[0].message.content in LABELS
    process.send_signal(signal.SIGINT)
    assert process.wait(60) == 0 and "Traceback" not in process.output.read_text()


def test_a_label_is_whole_or_the_request_is_refused(runs):
    with outlast.host(runs[0], **SMALL) as server, client_of(server) as client:
        free = [(each.message.content, each.confidence) for each in answers(client, "sorter")]
        tight = answers(client, "sorter", max_tokens=len("lost card"), stop="\n")
        assert [(each.message.content, each.confidence) for each in tight] == free
        for options, cause in (({"max_tokens": 1}, "longest label has 9 tokens"), ({"stop": "ll"}, "label 'billing'")):
            with pytest.raises(openai.BadRequestError, match=cause):
                answers(client, "sorter", **options)


def test_one_forced_function_needs_no_tools_in_the_template(tmp_path, spawner):
    template = "{% for m in messages %}{{ m.role }}: {{ m.content }}{{ eos_token }}{% endfor %}"
    model = {"pretrained": str(tiny_model(tmp_path / "base", chat_template=template))}
    job = {"model": model, "evals": {"hi": {"type": "generate", "prompts": ["Hi"], "max_new_tokens": 1}}}
    tools = [{"type": "function", "function": {"name": "tide", "parameters": PORT}}]
    with outlast.host(finished_run(job, tmp_path / "plain", spawner), **SMALL) as server, client_of(server) as client:
        (call,) = whole_and_streamed(
            client, asking("Hi", "plain", tools=tools, tool_choice="required")
        ).message.tool_calls
        assert json.loads(call.function.arguments) in ({"port": "Hull"}, {"port": "Oban"})
        with pytest.raises(openai.BadRequestError, match="response_format"):
            client.chat.completions.create(**asking("Hi", "plain", tools=tools))
