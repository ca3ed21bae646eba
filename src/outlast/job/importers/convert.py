"""Converting the files that `outlast import` is given into the text of one job file."""

import re
import textwrap
from pathlib import Path

from outlast.errors import InputError
from outlast.job.importers import cs336, foundry, openai, torchtune
from outlast.job.importers.config import Config, Placeholders
from outlast.job.importers.draft import Draft
from outlast.job.loader import validate_job
from outlast.text import escape_invisible

_TRAINING_IMPORTERS = {
    "CS336": cs336.import_training,
    "llm-foundry": foundry.import_training,
    "OpenAI": openai.import_training,
    "torchtune": torchtune.import_training,
}
# A torchtune config is of the kind of the first of these keys that it has.
_TORCHTUNE_KINDS = {"dataset": "torchtune", "tasks": "torchtune evaluation", "quantizer": "torchtune quantization"}
_COMMENT_WIDTH = 116


def convert(paths: list[Path], given: dict[str, str]) -> tuple[str, list[str]]:
    """Return the text of a job file that does what the config files do, and warnings for the user.

    At most one of the files may train. `given` has the values that `--set` gave for placeholders.
    """
    placeholders = Placeholders(given)
    configs = [Config(path, placeholders) for path in paths]
    draft = _checked_draft(configs, placeholders)
    body = draft.as_yaml()
    if re.search(r"://[^/\s]*@", body):
        raise InputError("A URL in these files holds credentials. Take them out, and put them in the environment.")

    header = [f"Imported from {', '.join(map(str, paths))}.", "Relative paths are read from this file's folder."]
    unused = sorted(given.keys() - placeholders.asked)
    warnings = [f"--set {name}: the files have no such placeholder." for name in unused]
    unfilled = [name for name in sorted(placeholders.asked - given.keys()) if "{{" + name + "}}" in body]
    if unfilled:
        flags = " ".join(f"--set {name}=..." for name in unfilled)
        warnings.append(f"The job still has placeholders. Add {flags}")
        header.append(f"Before it runs, fill in {', '.join(unfilled)}: here, by overrides, or by importing with --set.")
        needs = [escape_invisible(f"  {name}: {draft.needs[name]}") for name in unfilled if name in draft.needs]
        warnings += needs
        header += needs
    return _as_comment(header) + body + _as_comment(_footer(draft.notes, configs)), warnings


def _checked_draft(configs: list[Config], placeholders: Placeholders) -> Draft:
    """Import all the configs into one job, and refuse it if its settings are not valid."""
    kinds = {config: _kind_of(config) for config in configs}
    training = [config for config in configs if kinds[config] in _TRAINING_IMPORTERS]
    if len(training) > 1:
        raise InputError(f"{training[0].path} and {training[1].path} both train. Import each into a job of its own.")
    main = training[0] if training else configs[0]
    draft = Draft()
    draft.set("name", main.path.stem)
    if training:
        _TRAINING_IMPORTERS[kinds[main]](main, draft)
    _import_evals_and_exports(kinds, draft)
    if "model" not in draft.tree:
        draft.set("model.pretrained", placeholders.get("model"))
    names_an_optimizer = draft.tree.get("train", {}).keys() & {"optimizer", "betas", "eps"}
    if "architecture" in draft.tree["model"] and not names_an_optimizer:
        draft.set("train.optimizer", "adamw")  # From scratch, a job's own default is Muon.
    if training and "exports" in draft.tree and kinds[main] != "torchtune":
        draft.set("exports.model.format", "hf")  # Naming any export turns the default one off.
    validate_job(draft.tree, {"": f"{main.path}, as imported"})
    return draft


def _import_evals_and_exports(kinds: dict[Config, str], draft: Draft) -> None:
    for config, kind in kinds.items():
        if kind == "torchtune evaluation":
            torchtune.import_evaluation(config, draft)
        elif kind == "torchtune quantization":
            torchtune.import_quantization(config, draft)
        elif kind == "llm-foundry evaluation" and "model" not in draft.tree and config.peek("models"):
            foundry.import_model(config, draft)
    foundry.import_tasks([config for config, kind in kinds.items() if kind.startswith("llm-foundry")], draft)


def _kind_of(config: Config) -> str:
    """Tell from a config's keys which tool it is for and what it does, or refuse it."""
    keys = config.tree.keys()
    if "architecture_config" in keys:
        return "CS336"
    if "training_file" in keys:
        return "OpenAI"
    if "train_loader" in keys:
        return "llm-foundry"
    if {"icl_tasks", "eval_gauntlet"} & keys:
        return "llm-foundry evaluation"
    if config.peek("model._component_") or "checkpointer" in keys:
        for key, kind in _TORCHTUNE_KINDS.items():
            if config.peek(key):
                return kind
    raise InputError(
        f"{config.path}: not a file that can be imported. Those are torchtune's configs (with dataset, tasks or "
        "quantizer), llm-foundry's (train_loader, icl_tasks or eval_gauntlet), CS336's (architecture_config) and "
        "one fine-tuning job of OpenAI's (training_file)."
    )


def _footer(notes: list[str], configs: list[Config]) -> list[str]:
    """Return the lines that end the job file: how the job differs, and which settings were not carried over."""
    lines = ["", "Differences:"] if notes else []
    for note in dict.fromkeys(notes):
        lines += textwrap.wrap(note, _COMMENT_WIDTH, initial_indent="  - ", subsequent_indent="    ")
    for config in configs:
        left_over = [f"  {line}" for line in config.left_over()]
        if left_over:
            lines += ["", f"Not carried over from {config.path}:", *left_over]
    return lines


def _as_comment(lines: list[str]) -> str:
    """Return lines as YAML comments. Line breaks are escaped, so that nothing from the input can leave its comment."""
    return "".join(f"# {escape_invisible(line)}\n" if line else "\n" for line in lines)
