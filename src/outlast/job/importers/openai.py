"""Importing the JSON of an OpenAI fine-tuning job: the request that creates one, or the object that comes back."""

import re
from typing import Any

from outlast.errors import InputError
from outlast.job.importers.config import Config
from outlast.job.importers.draft import Draft

_METHODS = ("supervised", "dpo", "reinforcement")
_MATCHES = ("exact", "label", "json", "last_number", "math", "none")
_FILE_ID = re.compile(r"file-[\w-]+")
_HOSTED_MODEL = re.compile(r"ft:.*|(gpt-|chatgpt-|o\d|babbage|davinci|curie|ada\b)[^/]*")
_WHOLE_ANSWER = re.compile(r"\{\{ *sample\.output_text *\}\}")
_ONE_COLUMN = re.compile(r"\{\{ *item\.(\w+) *\}\}")
_GRADER = "method.reinforcement.grader"
_HELD_OUT_SHARE = 0.1
"""A job's own default holds out none of a file with a few dozen rows, and such files are common here."""
_UNSCORED_ANSWERS = 20
"""How many answers are stored for a person to read, where no match scores them."""
# These say how the job went at OpenAI, and are no settings.
_OUTCOME_KEYS = (
    "object",
    "id",
    "organization_id",
    "status",
    "error",
    "created_at",
    "estimated_finish",
    "finished_at",
    "fine_tuned_model",
    "result_files",
    "trained_tokens",
)
_REASONS = {
    "metadata": "a run has no tags",
    "hyperparameters": "the method's own hyperparameters count",
    "integrations": "a job logs to one W&B project, under the run's name and with no tags",
    "method.reinforcement.hyperparameters.compute_multiplier": "train.generations sets the answers to each prompt",
    "method.reinforcement.hyperparameters.reasoning_effort": "train.max_new_tokens limits reasoning and answer",
    "method.reinforcement.hyperparameters.eval_samples": "every validation row is answered once",
}


def import_training(config: Config, draft: Draft) -> None:
    """Set the model, data, training, evals, export and tracker of a supervised, DPO or reinforcement job."""
    config.explain(_REASONS)
    for key in _OUTCOME_KEYS:
        config.take(key)
    config.take_if("metadata", {})
    method = _take_method(config)
    # A job object has the request's suffix under another name, which OpenAI's schema does not list.
    draft.set("name", config.take("suffix", str) or config.take("user_provided_suffix", str) or None)
    draft.set("seed", config.take("seed", int))
    _import_model(config, draft)
    _import_data(config, draft)
    _import_hyperparameters(config, draft, method)
    if method == "reinforcement":
        _import_grader(config, draft)
    else:
        _add_eval_of_answers(config, draft)
    draft.set("exports.model.format", "hf")
    _import_wandb(config, draft)


def _take_method(config: Config) -> str:
    """Return the job's method. A job from before `method` existed is supervised."""
    if not config.peek("method", dict):
        config.take("method")
        return "supervised"
    method: str = config.take("method.type", str)
    if method not in _METHODS:
        raise config.error("method.type", f"must be one of {', '.join(_METHODS)}, not {method!r:.60}")
    for name in _METHODS:
        config.take_if(f"method.{name}", {})
        if name != method and config.peek(f"method.{name}"):
            raise config.error(f"method.{name}", f"is given, but method.type is {method}. Correct one of them")
    return method


def _import_model(config: Config, draft: Draft) -> None:
    """Set the model that `--set` gives, or else the job's own if its weights can be had, or else a placeholder."""
    named = config.take("model", str)
    model = config.placeholders.optional("model") or named
    if not named or _HOSTED_MODEL.fullmatch(named):
        model = config.placeholders.get("model")
        draft.needs["model"] = (
            f"{named or 'The model'} runs only at OpenAI. Name an open model: a hub name or a folder."
        )
    if _HOSTED_MODEL.fullmatch(model):
        fix = "Name an open model by its hub name, with its owner, or write a folder as ./NAME."
        raise InputError(f"--set model={model}: that is the name of a model that runs only at OpenAI. {fix}")
    if named and model != named:
        draft.notes.append(f"The job trained {named}. Hyperparameters that suited that model may not suit this one.")
    draft.set("model.pretrained", model)
    draft.set("model.lora.rank", 8)
    draft.notes.append("OpenAI's job does not say which weights to train. Remove model.lora to train them all.")


def _import_data(config: Config, draft: Draft) -> None:
    training = _take_file(config, draft, "training_file", "train_path")
    if not training:
        raise config.error("training_file", "is empty. Give a file's id or its path")
    draft.set("data.train", training)
    validation = _take_file(config, draft, "validation_file", "validation_path")
    draft.set("data.validation", validation or _HELD_OUT_SHARE)
    if not validation:
        draft.notes.append(f"With no validation file, {_HELD_OUT_SHARE:.0%} of the rows are held out for scores.")


def _take_file(config: Config, draft: Draft, key: str, placeholder: str) -> str | None:
    """Return the path that `--set` gives for a file, or else the job's own. An uploaded file's id is no path."""
    named: str | None = config.take(key, str)
    if named and _FILE_ID.fullmatch(named):
        draft.needs[placeholder] = f"{named} is the id of a file at OpenAI. Give the path of your copy."
        return config.placeholders.get(placeholder)
    return config.placeholders.optional(placeholder) or named


def _import_hyperparameters(config: Config, draft: Draft, method: str) -> None:
    """Set the objective, and each hyperparameter that is a number. `auto` leaves the job's own default."""
    for section in ("hyperparameters", f"method.{method}.hyperparameters"):
        if not config.peek(section, dict):
            config.take(section)
    # Naming the objective makes a file of the other kind an error, where the rows would otherwise choose.
    draft.set("train.objective", {"supervised": "next_token", "dpo": "dpo", "reinforcement": "grpo"}[method])
    epochs = _take_number(config, method, "n_epochs", int)
    draft.set("train.duration", epochs and f"{epochs}epochs")
    batch_size = _take_number(config, method, "batch_size", int)
    draft.set("train.batch_size", batch_size)
    multiplier = _take_number(config, method, "learning_rate_multiplier", float)
    draft.set("train.lr_multiplier", multiplier)
    if multiplier:
        draft.notes.append("train.lr_multiplier scales outlast's default rate for this model, and not OpenAI's.")
    if None in (epochs, batch_size, multiplier):
        draft.notes.append("What was auto or left out has outlast's default, which `outlast check` shows.")
    if method == "dpo":
        draft.set("train.beta", _take_number(config, method, "beta", float))


def _take_number(config: Config, method: str, name: str, kind: type) -> Any:
    """Return a hyperparameter from the method, or else from the older top-level section. None stands for `auto`."""
    number = None
    for key in (f"method.{method}.hyperparameters.{name}", f"hyperparameters.{name}"):
        config.take_if(key, "auto", number)
        if number is None and config.peek(key) not in (None, "auto"):
            number = config.take(key, kind)
            if not number > 0:
                raise config.error(key, f'must be above 0, or "auto", not {number}')
    return number


def _add_eval_of_answers(config: Config, draft: Draft) -> None:
    """Have the model answer the held-out rows. Only the user knows what makes an answer right."""
    match = config.placeholders.optional("match") or "none"
    if match not in _MATCHES:
        raise InputError(f"--set match={match}: give one of {', '.join(_MATCHES)}.")
    draft.set("evals.answers", {"type": "generate", "match": match})
    if match == "none":
        draft.set("evals.answers.limit", _UNSCORED_ANSWERS)
        draft.notes.append(
            "The held-out rows are scored by their loss, and a few answers are stored unscored. For an accuracy, "
            "import with --set match=label, exact, json, last_number or math."
        )


def _import_grader(config: Config, draft: Draft) -> None:
    """Set the reward of a grader that asks for the whole answer to equal a column, and refuse any other grader."""
    kind = config.peek(f"{_GRADER}.type", str)
    is_equality = kind == "string_check" and config.peek(f"{_GRADER}.operation") == "eq"
    sides = [config.peek(f"{_GRADER}.{side}", str, "") for side in ("input", "reference")] if is_equality else []
    columns = [found[1] for found in map(_ONE_COLUMN.fullmatch, sides) if found]
    if not columns or not any(map(_WHOLE_ANSWER.fullmatch, sides)):
        raise config.error(
            _GRADER,
            f"has no equal here (its type is {kind!r:.40}). Only a string_check with eq, of {{{{sample.output_text}}}} "
            "and one {{item.COLUMN}}, carries over. Import the job with such a grader, and then put a function of "
            "your own in train.rewards",
        )
    config.take(_GRADER)
    draft.set("data.columns", {"messages": "messages", "completion": columns[0]})
    draft.set("train.rewards", [{"match": "exact"}])
    draft.notes.append("The grader is the reward `match: exact`, which ignores spaces at an answer's ends.")
    interval = _take_number(config, "reinforcement", "eval_interval", int)
    draft.set("evals.val.every", interval and f"{interval}steps")
    for name in ("compute_multiplier", "eval_samples", "reasoning_effort"):
        config.take_if(f"method.reinforcement.hyperparameters.{name}", "auto", "default")


def _import_wandb(config: Config, draft: Draft) -> None:
    config.take_if("integrations", [])
    for index in range(len(config.peek("integrations", list, []))):
        key = f"integrations.{index}"
        if config.peek(f"{key}.type") != "wandb":
            continue
        config.take(f"{key}.type")
        draft.set("trackers.wandb", {})
        draft.set("trackers.wandb.project", config.take(f"{key}.wandb.project", str))
        draft.set("trackers.wandb.entity", config.take(f"{key}.wandb.entity", str))
        config.take_if(f"{key}.wandb.name")
        config.take_if(f"{key}.wandb.tags", [])
        return
