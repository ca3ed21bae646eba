"""SmolLM2, tuned and exported, answers in llama-server and Ollama as it does here, for a client with no options."""

import csv
import json
import subprocess
import sys
from pathlib import Path

import pytest
from support.evals import write_rows
from support.runtimes import llama_server, ollama
from support.serving import turn

from outlast.models.chat.tokenizer import DEFAULT_TEMPLATE

CLASSIFY = Path(__file__).parents[2] / "examples/classify"
F16 = {"format": "gguf", "quantization": "f16"}
PORT = {"type": "object", "properties": {"port": {"type": "string", "description": "A port."}}, "required": ["port"]}
TOOLS = [{"type": "function", "function": {"name": "tide", "description": "High water.", "parameters": PORT}}]
PORTS = "Oslo Cork Hull Brest Cadiz Genoa Kiel Riga Split Malmo Dover Porto Bergen Naples Gdansk Calais"


@pytest.mark.long
@pytest.mark.timeout(3600)
def test_the_classifier_gives_predicts_label_for_the_bare_text(run_job, tmp_path):
    run = run_job(CLASSIFY / "job.yaml", "exports.model.quantization=f16")
    assert run.state == "completed", run.status()["message"]
    command = ["predict", tmp_path / "run", CLASSIFY / "held_out.csv", "--to", tmp_path / "labelled.csv"]
    subprocess.run([sys.executable, "-m", "outlast", *command, "--column", "said"], check=True)
    rows = list(csv.DictReader((tmp_path / "labelled.csv").read_text().splitlines()))
    labels = [row["said"] for row in rows]
    assert len(set(labels)) == 4
    asked = [[turn("user", row["text"])] for row in rows]
    folder = tmp_path / "run/exports/model"
    with llama_server(folder / "model.gguf") as post:
        assert [post("v1/chat/completions", messages=it)["choices"][0]["message"]["content"] for it in asked] == labels
    with ollama(folder, tmp_path / "ollama") as chat:
        assert [chat(it)["message"]["content"] for it in asked] == labels
        assert [chat(it, "v1/chat/completions")["choices"][0]["message"]["content"] for it in asked] == labels
    print(f"{len(rows)} rows, of which {sum(row['said'] == row['label'] for row in rows)} have the right label")


def tide_talk(port, hour):
    call = {"type": "function", "function": {"name": "tide", "arguments": {"port": port}}}
    return [
        turn("user", f"When is high water in {port}?"),
        turn("assistant", tool_calls=[call]),
        turn("tool", f"{hour}:00"),
        turn("assistant", f"At {hour}:00."),
    ]


@pytest.mark.long
@pytest.mark.timeout(3600)
def test_a_model_tuned_on_tool_calls_makes_them_and_reads_their_results(run_job, tmp_path):
    rows = [{"messages": tide_talk(port, hour), "tools": TOOLS} for hour, port in enumerate(PORTS.split(), 1)]
    # SmolLM2's own template drops tools, so `init` writes this one beside the job.
    (template := tmp_path / "job.jinja").write_text(DEFAULT_TEMPLATE)
    job = {
        "model": {"pretrained": "HuggingFaceTB/SmolLM2-135M-Instruct", "lora": {}},
        "data": {"train": write_rows(tmp_path / "rows.jsonl", rows), "validation": 0, "chat_template": str(template)},
        "train": {"duration": "20steps", "batch_size": 2, "lr": 1e-3},
        "exports": {"model": F16},
    }
    run = run_job(job)
    assert run.state == "completed", run.status()["message"]
    folder = tmp_path / "run/exports/model"
    question, _, result, answer = tide_talk("Lisbon", 19)
    with llama_server(folder / "model.gguf") as post, ollama(folder, tmp_path / "ollama") as chat:
        clients = [
            lambda turns: post("v1/chat/completions", messages=turns, tools=TOOLS)["choices"][0]["message"],
            lambda turns: chat(turns, "v1/chat/completions", tools=TOOLS)["choices"][0]["message"],
            lambda turns: chat(turns, tools=TOOLS)["message"],
        ]
        for client in clients:
            reply = client([question])
            (call,) = reply["tool_calls"]
            arguments = call["function"]["arguments"]
            arguments = json.loads(arguments) if isinstance(arguments, str) else arguments
            assert (reply["content"], call["function"]["name"], arguments) == ("", "tide", {"port": "Lisbon"})
            assert client([question, reply, result | {"tool_call_id": call["id"]}])["content"] == answer["content"]
