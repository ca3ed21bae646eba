"""The manual's pages, followed as a reader would."""

import json
import re
import shlex
import subprocess
import sys
from pathlib import Path

import pytest
import typer
from support.models import tiny_model
from support.runs import outlast

from outlast.cli.main import build_app
from outlast.job.reading import read_job
from outlast.job.settings import Job
from outlast.job.yaml_files import parse_yaml

PROJECT = Path(__file__).parents[1]
PAGES = [PROJECT / "README.md", *sorted(PROJECT.glob("docs/*.md"))]
MODEL = "HuggingFaceTB/SmolLM2-135M-Instruct"


def blocks(page):
    """Each fenced block: the paragraph before it, its language and its text."""
    return re.findall(r"((?:^.+\n)*)\n```(\w*)\n((?:.*\n)*?)```", page.read_text(), re.M)


@pytest.mark.slow
@pytest.mark.parametrize("page", ["first-run.md", "own-loop.md"])
def test_a_tutorial_works_from_top_to_bottom(page, tmp_path):
    tiny_model(tmp_path / "tiny")
    rows = [{"prompt": f"Count {n}.", "completion": str(n)} for n in range(40)]
    (tmp_path / "train.jsonl").write_text("".join(json.dumps(row) + "\n" for row in rows))
    ran = 0
    for lead, language, text in blocks(PROJECT / "docs" / page):
        if saved := re.search(r"Save this as `(.+?)`", lead):
            (tmp_path / saved[1]).write_text(text.replace(MODEL, "./tiny"))
        elif language == "python":
            subprocess.run([sys.executable, "-c", text], cwd=tmp_path, check=True)
        elif language == "sh":
            for line in text.splitlines():
                done, ran = outlast(*shlex.split(line)[1:], cwd=tmp_path), ran + 1
                assert done.returncode == 0, f"{line}\n{done.stderr}"
    assert ran


@pytest.mark.parametrize("page", PAGES, ids=lambda page: page.name)
def test_links_commands_flags_and_job_keys_exist(page):
    for target in re.findall(r"\]\((?!http)([^)#]+)", page.read_text()):
        assert (page.parent / target).exists(), target
    app = typer.main.get_command(build_app())
    for _, language, text in blocks(page):
        for line in re.findall(r"^(?:\$ |\.venv/bin/)?outlast (\w.*)", text.replace("\\\n", " "), re.M):
            command, words = app, shlex.split(line, comments=True)
            while hasattr(command, "commands"):
                command = command.commands[words.pop(0)]
            known = {"--help", *(flag for option in command.params for flag in (*option.opts, *option.secondary_opts))}
            assert {word.partition("=")[0] for word in words if word.startswith("--")} <= known, line
        job = parse_yaml(text, page.name)[0] if language == "yaml" else None
        if isinstance(job, dict) and job.keys() & Job.model_fields.keys():
            around = {} if "entrypoint" in job else {"model": {"pretrained": "any", "lora": {}}, "data": {"train": "a"}}
            read_job(around | job | ({"data": around["data"] | job["data"]} if around and "data" in job else {}))
