"""From the files that `outlast import` is given to the text of one job file."""

import re
import textwrap
from pathlib import Path

from outlast.errors import InputError
from outlast.job.importers import cs336, foundry, torchtune
from outlast.job.importers.config import Config, Values
from outlast.job.importers.draft import Draft
from outlast.job.loader import validate_job
from outlast.text import escaped

TRAINING = {
    "CS336": cs336.import_training,
    "llm-foundry": foundry.import_training,
    "torchtune": torchtune.import_training,
}


def convert(paths: list[Path], given: dict[str, str]) -> tuple[str, list[str]]:
    """The job file, and warnings."""
    values, draft = Values(given), Draft()
    configs = [Config(path, values) for path in paths]
    kinds = {config: _kind(config) for config in configs}
    training = [config for config in configs if kinds[config] in TRAINING]
    if len(training) > 1:
        raise InputError(f"{training[0].path} and {training[1].path} both train. Import each into a job of its own.")
    draft.set("name", (training or configs)[0].path.stem)
    for config in training:
        TRAINING[kinds[config]](config, draft)
    for config in configs:
        if kinds[config] == "torchtune evaluation":
            torchtune.import_evaluation(config, draft)
        elif kinds[config] == "torchtune quantization":
            torchtune.import_quantization(config, draft)
        elif kinds[config] == "llm-foundry evaluation" and "model" not in draft.tree and config.peek("models"):
            foundry.import_model(config, draft)
    foundry.import_tasks([config for config in configs if kinds[config].startswith("llm-foundry")], draft)
    if "model" not in draft.tree:
        draft.set("model.pretrained", values.get("model"))
    if "architecture" in draft.tree["model"] and not draft.tree.get("train", {}).keys() & {"optimizer", "betas", "eps"}:
        draft.set("train.optimizer", "adamw")
    if training and "exports" in draft.tree and kinds[training[0]] != "torchtune":
        draft.set("exports.model.format", "hf")  # naming an export turns the default one off
    validate_job(draft.tree, {"": f"{(training or configs)[0].path}, as imported"})

    body = draft.as_yaml()
    if re.search(r"://[^/\s]*@", body):
        raise InputError("A URL in these files holds credentials. Take them out, and put them in the environment.")
    unset = [name for name in sorted(values.asked - given.keys()) if f"{{{{{name}}}}}" in body]
    head = [f"Imported from {', '.join(map(str, paths))}.", "Relative paths are read from this file's folder."]
    warnings = [f"--set {name}: the files have no such placeholder." for name in sorted(given.keys() - values.asked)]
    if unset:
        warnings.append(f"The job still has placeholders. Add {' '.join(f'--set {name}=...' for name in unset)}")
        head.append(f"Before it runs, fill in {', '.join(unset)}: here, by overrides, or by importing with --set.")
    tail = ["", "Differences:"] if draft.notes else []
    for note in dict.fromkeys(draft.notes):
        tail += textwrap.wrap(note, 116, initial_indent="  - ", subsequent_indent="    ")
    for config in configs:
        if lines := list(config.left_over()):
            tail += ["", f"Not carried over from {config.path}:", *(f"  {line}" for line in lines)]
    return _comment(head) + body + _comment(tail), warnings


def _kind(config: Config) -> str:
    keys = config.tree.keys()
    if "architecture_config" in keys:
        return "CS336"
    if "train_loader" in keys:
        return "llm-foundry"
    if {"icl_tasks", "eval_gauntlet"} & keys:
        return "llm-foundry evaluation"
    if config.peek("model._component_") or "checkpointer" in keys:
        for key, kind in (("dataset", ""), ("tasks", " evaluation"), ("quantizer", " quantization")):
            if config.peek(key):
                return f"torchtune{kind}"
    raise InputError(
        f"{config.path}: not a file that can be imported. Those are torchtune's configs (with dataset, tasks or "
        "quantizer), llm-foundry's (train_loader, icl_tasks or eval_gauntlet) and CS336's (architecture_config)."
    )


def _comment(lines: list[str]) -> str:
    """Whatever would end a line is escaped, so that nothing from the input can leave its comment."""
    return "".join(f"# {escaped(line)}\n" if line else "\n" for line in lines)
