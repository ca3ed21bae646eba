"""What set-up read for a run's evals and exports, kept in this machine's cache, so that editing a file changes nothing.

A copy may be absent or damaged. Its reader then has only the files, and refuses them if they have changed.
"""

import json
from collections.abc import Iterable, Mapping
from pathlib import Path
from typing import Any

from xxhash import xxh3_128_digest

from outlast.errors import InputError
from outlast.job.settings import Job
from outlast.training.cache import cache_folder, digest, replace_file
from outlast.training.data.preparing import tokenizer_digests
from outlast.training.hub import model_digest
from outlast.training.tokenizer import load_tokenizer

_ROWS, _TEMPLATES = "eval_rows", "chat_templates"


def keep_rows(work_key: str, rows: Any) -> None:
    body = json.dumps(rows, separators=(",", ":")).encode()
    replace_file(cache_folder(_ROWS) / work_key, xxh3_128_digest(body) + body)


def kept_rows(work_key: str) -> Any:
    """None unless there is an intact copy."""
    file = cache_folder(_ROWS) / work_key
    stored = file.read_bytes() if file.exists() else b""
    return json.loads(stored[16:]) if stored[:16] == xxh3_128_digest(stored[16:]) else None


def keep_template(job: Job, text: str) -> None:
    if copy := _template_copy(job, digest(text)):
        replace_file(copy, text.encode())


def _template_copy(job: Job, content: str | None) -> Path | None:
    """It has the file's own name, which an export's card shows."""
    file = job.data.chat_template
    return cache_folder(f"{_TEMPLATES}/{content}") / Path(file).name if content and file and file != "none" else None


def as_it_began(job: Job, content: Mapping[str, str]) -> Job:
    """A run's job, once its model, tokenizer and chat template are known to have the `content` that it recorded."""
    check_models(job, content)
    copy = _template_copy(job, content.get("chat template"))
    if copy and copy.exists() and digest(copy.read_bytes().decode(errors="replace")) == content["chat template"]:
        job = job.changed(data={"chat_template": str(copy)})
    assert job.model
    # Where neither is named, both come from the model's files.
    if "tokenizer" in content and (job.model.tokenizer or job.data.chat_template):
        tokenizer = load_tokenizer(job)
        if tokenizer_digests(tokenizer)[1] != content["tokenizer"]:
            raise _changed(job.model.tokenizer or job.model.pretrained, "model.tokenizer")
        if digest(tokenizer.chat_template) != content["chat template"]:
            raise _changed(job.data.chat_template or job.model.tokenizer, "data.chat_template")
    return job


def check_models(job: Job, content: Mapping[str, str], evals: Iterable[str] = ()) -> None:
    """The starting model, and the teacher if any of `evals` reads it. Models are too large to keep a copy of."""
    assert job.model
    models = {"model.pretrained": (job.model.pretrained, job.model.revision)}
    if any(job.evals[name].type == "loss" for name in evals):
        models["train.teacher"] = (job.train.teacher, None)
    for key, (name, revision) in models.items():
        if name and key in content and model_digest(name, revision) != content[key]:
            raise _changed(name, key)


def _changed(name: str | None, key: str) -> InputError:
    return InputError(f"{name} has changed since the run began with it. Put it back as it was.", key)
