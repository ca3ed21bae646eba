"""The manual's pages, followed as a reader would."""

import json
import re
import shlex
import shutil
from pathlib import Path

import pytest
import typer
from support.models import tiny_model
from support.needs import lacking
from support.reader import Reader

from outlast.cli.main import build_app
from outlast.job.loader import read_job
from outlast.job.settings.job import Job
from outlast.job.yaml_files import parse_yaml

PROJECT = Path(__file__).parents[1]
PAGES = [PROJECT / "README.md", *sorted(PROJECT.glob("docs/**/*.md"))]
MODEL = "HuggingFaceTB/SmolLM2-135M-Instruct"


def blocks(page):
    """Each fenced block: the paragraph before it, its language and its text."""
    return re.findall(r"((?:^.+\n)*)\n```(\w*)\n((?:.*\n)*?)```", page.read_text(), re.M)


@pytest.fixture
def clone(tmp_path):
    """The examples, and the README's job with rows for it, all on a tiny model."""
    model = str(tiny_model(tmp_path / "tiny", "llama", hidden_size=64, num_hidden_layers=1))
    shutil.copytree(PROJECT / "examples", tmp_path / "examples", ignore=shutil.ignore_patterns("runs"))
    (tmp_path / "job.yaml").write_text(next(text for _, language, text in blocks(PAGES[0]) if language == "yaml"))
    for job in tmp_path.rglob("*.yaml"):
        job.write_text(job.read_text().replace(MODEL, model))
    rows = [{"instruction": f"Count {n}.", "input": "", "output": str(n)} for n in range(26)]
    (tmp_path / "train.jsonl").write_text("".join(json.dumps(row) + "\n" for row in rows))
    return tmp_path


def with_its_suite(page):
    is_long = page.name in ("pretraining.md", "training.md", "sweeps.md")
    long = [pytest.mark.long, pytest.mark.timeout(3600)]
    return pytest.param(page, id=page.name, marks=long if is_long else pytest.mark.slow)


@pytest.mark.parametrize("page", [with_its_suite(page) for page in PAGES if "```sh" in page.read_text()])
def test_a_page_works_from_top_to_bottom(page, clone, start_process, shared_template, request):
    """Every `sh` block is typed. One that needs a bucket, a cluster or the network is marked `text` instead."""
    if "| jq " in page.read_text() and not shutil.which("jq"):
        lacking("jq is not installed: see .ci/packages.sh")
    if page.name == "importing.md":
        configs = request.getfixturevalue("real_data") / "configs"
        shutil.copy(configs / "torchtune_lora_finetune_phi3.yaml", clone / "lora.yaml")
        shutil.copy(configs / "torchtune_quant_phi3.yaml", clone / "quant.yaml")
        tiny_model(clone / "models/phi3", "phi3", hidden_size=256, intermediate_size=256, num_hidden_layers=1)
    if page.name == "rewards.md":  # A tiny random model never earns the real rewards, and such a run fails.
        (clone / "examples/rewards/rewards.py").write_text("def tidy(prediction, row): return len(prediction) % 2")
    reader = Reader(clone, start_process)
    for lead, language, text in blocks(page):
        if saved := re.search(r"Save this as `(.+?)`", lead):
            (clone / saved[1]).write_text(text.replace(MODEL, "./tiny"))
        elif language == "python" and text.startswith(("import ", "from ")):
            reader.run_python(text)
        elif language == "sh":
            for line in text.replace("\\\n", " ").splitlines():
                reader.type(line.replace(f"model={MODEL}", f"model={clone / 'tiny'}"))
    assert reader.typed


def links(page):
    """Each link within the project, as the file and the anchor that it names."""
    for target, anchor in re.findall(r"\]\((?!http)([^)#]*)#?([^)]*)\)", page.read_text()):
        yield (page.parent / target).resolve() if target else page, anchor


def anchors(page):
    headings = re.findall(r"^#+ (.*)", re.sub(r"```.*?```", "", page.read_text(), flags=re.S), re.M)
    return {re.sub(r"[^\w\- ]", "", heading.lower()).replace(" ", "-") for heading in headings}


def test_every_link_leads_to_a_page_and_a_heading():
    broken = [
        (page.name, target.name, anchor)
        for page in [*PAGES, PROJECT / "CHANGELOG.md", PROJECT / "CONTRIBUTING.md"]
        for target, anchor in links(page)
        if not target.exists() or (anchor and anchor not in anchors(target))
    ]
    assert broken == []


def test_the_index_lists_every_page():
    index = PROJECT / "docs/README.md"
    assert set(PROJECT.glob("docs/**/*.md")) - {target for target, _ in links(index)} == {index}


def test_every_path_of_the_source_that_the_manual_names_exists():
    source = PROJECT / "src/outlast"
    packages = "|".join(file.parent.name for file in source.glob("*/__init__.py"))
    text = "".join(page.read_text() for page in [PROJECT / "CONTRIBUTING.md", PROJECT / "docs/design/architecture.md"])
    paths = re.findall(rf"`((?:{packages})/[\w/]*(?:\.py)?)`", text)
    paths += re.findall(r"`src/outlast/([\w/.]*)`", "".join(page.read_text() for page in PAGES))
    assert paths and [path for path in paths if not (source / path).exists()] == []


@pytest.mark.parametrize("page", PAGES, ids=lambda page: page.name)
def test_commands_flags_and_job_keys_exist(page):
    app = typer.main.get_command(build_app())
    for _, language, text in blocks(page):
        if language == "answer":  # A model's answer may begin with our name.
            continue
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
