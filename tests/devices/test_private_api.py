import ast
import re
from pathlib import Path

import pytest
import torch
from support.models import tiny_model

import outlast
from outlast.devices import private_api
from outlast.errors import OutlastError
from outlast.job.loader import read_job
from outlast.workers.prepare import prepare

LISTED = {*private_api.NEEDED, *private_api.NEEDED_WITH_ONEDNN, *private_api.TRIED_FIRST}


def names_under_torch(source):
    for node in ast.walk(ast.parse(source)):
        if isinstance(node, ast.ImportFrom):
            yield from (f"{node.module}.{alias.name}" for alias in node.names)
        elif isinstance(node, ast.Import):
            yield from (alias.name for alias in node.names)
        elif isinstance(node, ast.Attribute) and re.match("_[a-zA-Z]", node.attr):
            yield ast.unparse(node)


def test_every_private_name_of_torch_in_the_source_is_listed_and_exists():
    sources = (file.read_text() for file in Path(outlast.__file__).parent.rglob("*.py"))
    names = {name for source in sources if "torch" in source for name in names_under_torch(source)}
    private = {name for name in names if re.fullmatch(r"torch(\.\w+)*\._[a-zA-Z][\w.]*", name)}
    assert "torch._foreach_norm" in private and private <= LISTED
    assert [name for name in LISTED if not private_api.torch_has(name)] == []


def test_set_up_refuses_a_torch_that_lacks_one_and_names_a_release_that_has_it(monkeypatch, tmp_path):
    job = read_job({"model": {"pretrained": str(tiny_model(tmp_path))}, "data": {"train": "rows.jsonl"}})
    monkeypatch.delattr(torch, "_foreach_norm")
    with pytest.raises(OutlastError, match=r"has no torch\._foreach_norm, .*pip install 'torch==2"):
        prepare(job)
