import json

import pytest

import outlast
from outlast.job.loader import read_job

CONFIG = """
model: {name: hf_causal_lm, pretrained: true, pretrained_model_name_or_path: "{{model}}"}
icl_tasks:
  - {label: quiz, dataset_uri: quiz.jsonl, num_fewshot: [0], icl_task_type: multiple_choice}
"""


def test_the_function_returns_the_job_that_the_command_prints(command, tmp_path):
    (tmp_path / "tasks.yaml").write_text(CONFIG)
    printed = command("import", "tasks.yaml", "--set", "model=org/name", "--set", "unused=1")
    imported = outlast.import_job("tasks.yaml", set={"model": "org/name", "unused": 1})
    assert imported.text == printed
    assert imported.warnings == command.printed.err.replace("--set", "`set`").splitlines() != []
    (tmp_path / "job.yaml").write_text(printed)
    assert read_job(json.loads(json.dumps(imported.job))).model_dump() == read_job("job.yaml").model_dump()
    assert imported.job["model"]["pretrained"] == "org/name"
    with pytest.raises(outlast.InputError, match="no file to import"):
        outlast.import_job([])
