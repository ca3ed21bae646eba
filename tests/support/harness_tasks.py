"""Local tasks for lm-evaluation-harness."""

import json

MULTIPLE_CHOICE = {
    "output_type": "multiple_choice",
    "doc_to_text": "{{query}}Answer:",
    "doc_to_choice": "choices",
    "doc_to_target": "gold",
    "metric_list": [{"metric": "acc"}, {"metric": "acc_norm"}],
}
LAST_WORD = {
    "output_type": "loglikelihood",
    "doc_to_text": "{{context}}",
    "doc_to_target": "{{' ' + continuation}}",
    "metric_list": [{"metric": "perplexity"}, {"metric": "acc"}],
}


def harness_task(folder, name, data, settings):
    source = {"data_files": {"test": str(data)}, "cache_dir": str(folder / "datasets")}
    task = {"task": name, "dataset_path": "json", "dataset_kwargs": source, "test_split": "test"}
    (folder / f"{name}.yaml").write_text(json.dumps(task | settings))
    return str(folder / f"{name}.yaml")
