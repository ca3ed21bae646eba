import csv
import io
import json
import os
import pty
import shutil
import subprocess
import sys
from contextlib import suppress

import pytest
from support import toy
from support.models import tiny_model
from support.runs import OUTLAST, write_job
from support.runs import outlast as run_command

import outlast
from outlast import InputError

LOOP = """
def main(ctx):
    for step in (1, 2, 3):
        print(f"said {step} \\x1b[2J[red]")
        metrics = {"loss": 1 / step, "note": "=1+1", "bad": float("nan")}
        ctx.report(step, metrics, checkpoint={"step": step} if ctx.checkpoint_due(step, last=step == 3) else None)
"""
NAME = "it's <b> $(touch x)"


@pytest.fixture(scope="module")
def finished(tmp_path_factory):
    folder = tmp_path_factory.mktemp("work")
    (folder / "loop.py").write_text(LOOP)
    done = run_command("run", write_job(folder, {"name": NAME, "entrypoint": "loop.py:main"}), cwd=folder)
    assert done.returncode == 0, done.stderr
    return done, folder


@pytest.fixture
def read(finished, command, monkeypatch):
    """Runs a command on the finished run, by its name."""
    monkeypatch.chdir(finished[1])
    return lambda name, *options: command(name, NAME, *options)


def test_a_run_prints_plain_lines_and_what_to_do_next(finished):
    done, folder = finished
    assert "\x1b" not in done.stdout and "said 2 [red]" in done.stdout
    assert f"{NAME}: completed at step 3" in done.stdout and "outlast status 'runs/it'\"'\"'s <b>" in done.stdout
    assert (folder / "runs" / NAME / "journal").is_dir() and not (folder / "x").exists()


def test_status_holds_what_scripts_rely_on(finished, read):
    status = json.loads(read("status", "--json"))
    assert (status["state"], status["step"], status["evals"], status["exports"]) == ("completed", 3, [], [])
    assert status["used_seconds"] > 0 and status["supervisor_pid"] > 0 and 0 < status["time"]["goodput"] <= 1
    assert status["attempts"][0].items() >= {"number": 1, "outcome": "completed"}.items()
    assert status["checkpoints"][0]["path"] == str(finished[1] / "runs" / NAME / "attempts/1/checkpoints/00000003")
    assert status["facts"].keys() >= {"packages", "processor", "hardware", "threads", "peak_memory", "phases"}
    assert "goodput" in read("status")


def test_metrics_are_strict_json_and_text_stays_text_in_a_spreadsheet(read):
    rows = [json.loads(line, parse_constant=pytest.fail) for line in read("metrics", "--json").splitlines()]
    assert [(row["step"], row["loss"], row["bad"]) for row in rows] == [(1, 1, None), (2, 0.5, None), (3, 1 / 3, None)]
    assert [row["note"] for row in csv.DictReader(io.StringIO(read("metrics", "--csv")))] == ["'=1+1"] * 3


def test_logs_events_and_verify_read_the_run(read):
    assert "[attempt 1 rank 0] said 3 [red]" in read("logs", "--follow") and read("logs", "--rank", "1") == ""
    assert read("events").splitlines()[-1].endswith("run completed")
    assert "is intact" in read("verify")


def test_the_functions_that_read_a_run_return_what_the_commands_print(read):
    for run in (NAME, outlast.open(NAME)):
        assert outlast.status(run) == json.loads(read("status", "--json"))
        for name in ("metrics", "logs", "events"):
            assert list(getattr(outlast, name)(run)) == [json.loads(line) for line in read(name, "--json").splitlines()]
    assert list(outlast.events(NAME, follow=True)) == list(outlast.events(NAME))


def test_verify_returns_the_damage_that_the_command_prints(finished, command, tmp_path):
    copy = shutil.copytree(finished[1] / "runs" / NAME, tmp_path / "run")
    assert outlast.verify(copy, display=outlast.Display()).passed
    (copy / "journal/00000002.json").write_text("{}")
    verification = outlast.verify(copy)
    command("verify", copy, status=1)
    assert not verification and verification.problems == command.printed.out.splitlines() != []


def test_help_and_status_import_nothing_heavy(finished):
    for arguments in (["--help"], ["status", finished[1] / "runs" / NAME]):
        command = [sys.executable, "-X", "importtime", "-m", "outlast", *arguments]
        timings = subprocess.run(command, capture_output=True, text=True, check=True).stderr
        imported = {line.rpartition("|")[2].strip() for line in timings.splitlines()}
        assert "typer" in imported and imported.isdisjoint(
            {"torch", "numpy", "outlast.job.settings.job", "fastapi", "sqlalchemy"}
        )


def test_a_terminal_gets_a_live_view(tmp_path, shared_template):
    ours, theirs = pty.openpty()
    job = write_job(tmp_path, toy.job(60, pause=0.05))
    terminal = {"TERM": "xterm", "COLUMNS": "120"}
    process = subprocess.Popen([*OUTLAST, "run", job], cwd=tmp_path, stdout=theirs, env=os.environ | terminal)
    os.close(theirs)
    screen = b""
    with suppress(OSError):
        while chunk := os.read(ours, 4096):
            screen += chunk
    assert process.wait() == 0
    assert all(part in screen.decode() for part in ("█", "/60", "loss", "tokens/s", "left", "last commit: step"))


@pytest.mark.parametrize(
    ("arguments", "words"),
    [
        (["run", "absent.yaml"], "absent.yaml: No such file"),
        (["run", "job.yaml", "trian.lr=1"], "command line: unknown key trian. Did you mean train?"),
        (["run", "job.yaml", "compute.env.HF_TOKEN=abcdefgh"], "Name it in compute.secrets"),
        (["run", "job.yaml", "compute.secrets=[NOT_SET]"], "NOT_SET, which is not set"),
        (["run", "job.yaml", "--dir", "job.yaml"], "job.yaml"),
        (["status", "nothing"], "runs/nothing: no run here"),
    ],
)
def test_wrong_input_exits_2_with_no_traceback(arguments, words, tmp_path, command):
    write_job(tmp_path, toy.job())
    message = command(*arguments, status=2)
    assert words in message and "Traceback" not in message and not command.printed.out


@pytest.mark.parametrize(
    ("lora", "train", "words"),
    [
        ("{}", "absent.jsonl", r"job.yaml:5: .*absent.jsonl"),
        ("{}", "broken.jsonl", r"broken.jsonl:2: "),
        ("{targets: [q_proj, output_proj]}", "good.jsonl", r"job.yaml:3: .*output_proj"),
    ],
)
def test_a_fault_that_set_up_finds_has_its_line_and_leaves_no_run(lora, train, words, run_job, tmp_path):
    tiny_model(tmp_path / "model")
    (tmp_path / "good.jsonl").write_text(row := '{"prompt": "a", "completion": "b"}\n')
    (tmp_path / "broken.jsonl").write_text(row + '{"prompt": "a", "compl\n' + row)
    (tmp_path / "job.yaml").write_text(f"model:\n  pretrained: model\n  lora: {lora}\ndata:\n  train: {train}\n")
    with pytest.raises(InputError, match=words):
        run_job(tmp_path / "job.yaml")
    assert not (tmp_path / "run").exists()
