"""The model, lengths, duration and evals of a starter job, chosen for the user's rows and for this machine."""

import math
from dataclasses import dataclass
from importlib.util import find_spec
from typing import NamedTuple

import torch
from transformers import PreTrainedTokenizerBase

from outlast.api.check.values import build_report
from outlast.api.init.classifier_settings import SMALL_MODEL, SMALLEST_MODEL, classifier_settings
from outlast.api.init.draft import Draft, Setting, as_job_dict
from outlast.api.init.schema_settings import schema_settings
from outlast.api.init.split_settings import split_settings
from outlast.data.formats.columns import quoted_names
from outlast.data.formats.row_errors import DroppedByTemplate
from outlast.data.inspect.guess import Guess
from outlast.data.readers.rows import BadRow
from outlast.data.tokenize.renderer import ConversationRenderer
from outlast.devices.hardware import available_memory, choose_precision, default_device, is_gpu, peak_flops
from outlast.job.loader import read_job
from outlast.job.resolved import ModelJob
from outlast.models.chat.template import ChatTemplate
from outlast.models.chat.tokenizer import default_template, load_tokenizer
from outlast.models.configs import load_config
from outlast.storage.cache import cache_folder, hash_values, replace_file
from outlast.storage.records import Json
from outlast.text import counted, duration_text

# Each model with the free GPU memory that it needs, in GB. On a CPU the limit is speed.
_MODELS = (
    (20, "Qwen/Qwen3-4B-Instruct-2507"),
    (10, "HuggingFaceTB/SmolLM2-1.7B-Instruct"),
    (4, SMALL_MODEL),
    (0, SMALLEST_MODEL),
)
_MATCH_COMMENTS = {
    "label": "accuracy and macro F1 over the labels",
    "json": "whether each answer is JSON, and which of its fields are right",
    "last_number": "whether the last number of each answer is right",
    "exact": "whether each answer is exactly right",
    "none": "free text has no right answer, so a few answers are stored unscored: see outlast dashboard",
}
_TARGET_MINUTES = 30
_LONGEST_SECONDS = 2 * 60 * _TARGET_MINUTES
"""The longest estimate that is accepted. Twice the target leaves room for a wrong estimate."""
_TYPICAL_MFU = 0.5
_TOOL_CALL_TOKENS = 120
"""The length that is assumed for a reply that has no text, since it only calls a tool."""


@dataclass(frozen=True)
class ChosenJob:
    """A starter job that has passed `check`. Its paths are absolute."""

    draft: Draft
    chat_template: str | None
    """A template to use in place of the model's. The draft names a copy of it in this machine's cache."""
    data_summary: str
    """The data in a few words, such as `60 prompt and completion rows`."""
    warnings: list[str]


def choose_job(path: str, model: str | None, guessed: Guess, reading: Draft) -> ChosenJob:
    """Complete the `reading` settings of the file at `path` into a job, checking it as `outlast check` would."""
    device = default_device()
    if model:
        return _job_with(Setting(model), path, guessed, reading).chosen
    if guessed.match == "label" and not is_gpu(device):
        # On a few dozen rows for each label, the smallest model does no better than TF-IDF.
        comment = "tells labels apart better than the 135M model; any other hub name or folder works"
        larger = _job_with(Setting(SMALL_MODEL, comment), path, guessed, reading)
        if larger.is_affordable:
            return larger.chosen
    return _job_with(_model_for(device), path, guessed, reading).chosen


class _Candidate(NamedTuple):
    chosen: ChosenJob
    is_affordable: bool
    """Whether the job fits this machine's memory, and its epochs do not take too long."""


def _job_with(model: Setting, path: str, guessed: Guess, reading: Draft) -> _Candidate:
    device = default_device()
    on_gpu = is_gpu(device)
    unused = f"the model sees nothing of {quoted_names(guessed.unused)}" if guessed.unused else ""
    draft = {
        "model.pretrained": model,
        "model.lora": Setting({"rank": 8}, "trains small adapters; without this line, every weight"),
        "data.train": Setting(path, unused),
        **reading,
    }
    model_spec = ModelJob.of(read_job(as_job_dict(draft))).model_spec
    tokenizer = load_tokenizer(model_spec)
    config = load_config(model_spec, tokenizer).get_text_config()
    context_length = getattr(config, "max_position_embeddings", None) or 1 << 20

    chat_template = None
    if _drops_tools(ChatTemplate(tokenizer), guessed):
        chat_template = default_template(tokenizer)
        reason = "the model's own template leaves tools or their calls out"
        draft["data.chat_template"] = Setting(_cached_template_file(chat_template), reason)

    report = _check(draft)
    draft |= _length_and_split_settings(report, guessed, context_length, on_gpu)
    if guessed.match == "label" and report["data"]["kind"] == "supervised":
        draft |= classifier_settings(model.value, report["data"]["sources"][0]["examples"])
    report = _check(draft)
    while not report["machine"]["fits"]:
        saving = _next_memory_saving(draft, on_gpu)
        if not saving:
            break
        draft |= saving
        report = _check(draft)
    epochs = report["job"]["train"]["duration"]
    seconds = _training_seconds(report, peak_flops(device, choose_precision("auto", device)))
    draft["train.duration"] = _duration(epochs, seconds)
    answer_tokens = min(_room_for_answers(guessed, tokenizer), context_length - 1)
    draft |= _eval_settings(guessed, report["data"], answer_tokens, on_gpu)
    draft |= schema_settings(draft, tokenizer)
    draft["exports.model"] = Setting({"format": "hf"}, "scored again once written; for llama.cpp and Ollama, gguf")
    chosen = ChosenJob(draft, chat_template, _data_summary(report["data"]), _check(draft)["warnings"])
    return _Candidate(chosen, is_affordable=report["machine"]["fits"] and seconds <= _LONGEST_SECONDS)


def _check(draft: Draft) -> Json:
    """Return the values of `outlast check --json` for the draft, or raise `InputError` as that command would."""
    return build_report(read_job(as_job_dict(draft)), samples=0)


def _model_for(device: torch.device) -> Setting:
    """Return the largest of the usual models that fits the GPU's free memory, or on a CPU the smallest."""
    free_bytes = available_memory(device) if is_gpu(device) else 0
    name = next(name for needed_gb, name in _MODELS if free_bytes >= needed_gb * 1e9)
    hardware = "GPU" if is_gpu(device) else "CPU"
    return Setting(name, f"fits this machine's {hardware}; any other hub name or folder works")


def _drops_tools(template: ChatTemplate, guessed: Guess) -> bool:
    """Return whether the chat template leaves out the tool definitions or tool calls that the rows have."""
    for conversation in (guessed.survey.with_calls, guessed.survey.with_tools):
        if not conversation:
            continue
        try:
            ConversationRenderer(template).sequences(conversation)
        except DroppedByTemplate:
            return True
        except BadRow:  # Checking the job reports this row, with its place.
            continue
    return False


def _cached_template_file(template: str) -> str:
    """Write a chat template into this machine's cache, under its hash, and return the file's path."""
    file = cache_folder(f"chat_templates/{hash_values(template)}") / "job.jinja"
    replace_file(file, template.encode())
    return str(file)


def _length_and_split_settings(report: Json, guessed: Guess, context_length: int, on_gpu: bool) -> Draft:
    """Return the shares of rows to hold out, and for running text the window's length.

    Conversations get no `data.seq_len`, because its default fits the longest of them.
    """
    draft = Draft()
    (source,) = report["data"]["sources"]
    examples = source["examples"]
    if report["data"]["kind"] == "text":
        # A short text gets windows small enough that it has about 20.
        power_of_two = 2 ** max(5, int(math.log2(max(source["tokens"] / 20, 1))))
        seq_len = min(context_length, 2048 if on_gpu else 512, power_of_two)
        draft["data.seq_len"] = Setting(seq_len, "tokens in each window of the text")
        examples = source["tokens"] // seq_len
    has_answers = report["data"]["kind"] == "supervised" and guessed.match != "none"
    label_count = len(guessed.labels) if has_answers and guessed.match == "label" else 0
    return draft | split_settings(examples, label_count, has_answers, on_gpu)


def _next_memory_saving(draft: Draft, on_gpu: bool) -> Draft:
    """Return the next setting that saves memory: 4-bit weights, then shorter windows. Empty if none is left."""
    if on_gpu and "model.quantize" not in draft and find_spec("bitsandbytes"):
        return {"model.quantize": Setting("nf4", "holds the frozen weights in 4 bits, so that they fit")}
    seq_len = draft.get("data.seq_len", Setting(None)).value
    if isinstance(seq_len, int) and seq_len > 256:
        return {"data.seq_len": Setting(seq_len // 2, "longer windows would not fit in memory")}
    return {}


def _training_seconds(report: Json, peak_flops_per_second: float) -> float:
    """Estimate how long the job's epochs take on this machine."""
    epochs = float(report["job"]["train"]["duration"].removesuffix("epochs"))
    flops = epochs * report["tokens"] * report["flops_per_token"]
    return float(flops / (_TYPICAL_MFU * peak_flops_per_second * report["machine"]["ranks"]))


def _duration(epochs: str, seconds: float) -> Setting:
    """Return the job's epochs, or a limit of time if those would take this machine too long."""
    if seconds <= _LONGEST_SECONDS:
        return Setting(epochs, f"about {math.ceil(seconds / 60)} min here; or 500steps, or 2h")
    return Setting(f"{_TARGET_MINUTES}min", f"{epochs} would take about {duration_text(seconds)} here")


def _room_for_answers(guessed: Guess, tokenizer: PreTrainedTokenizerBase) -> int:
    """Return a `max_new_tokens` with room for the longest answer, since a cut answer cannot be scored as right."""
    answers = [*(guessed.labels or guessed.survey.answers.sample), guessed.survey.answers.longest]
    longest = max(len(tokenizer.encode(answer, verbose=False)) if answer else _TOOL_CALL_TOKENS for answer in answers)
    return longest + longest // 10 + 8


def _eval_settings(guessed: Guess, data: Json, answer_tokens: int, on_gpu: bool) -> Draft:
    """Return a loss eval of the held-out rows, and for supervised rows an eval that generates and scores answers."""
    if not data["validation"]:
        return {}
    second_metric = "how often the chosen answer is preferred" if data["kind"] == "preference" else "perplexity"
    draft = {"evals.val": Setting({"type": "loss", "every": "25%"}, f"the held-out rows' loss, and {second_metric}")}
    if data["kind"] != "supervised":
        return draft
    if guessed.match == "none":
        max_new_tokens = min(answer_tokens, 128)
        max_rows = 8
    else:
        max_new_tokens = answer_tokens
        token_budget = 50_000 if on_gpu else 5000
        max_rows = max(32, token_budget // max_new_tokens)
    generate: Json = {"type": "generate", "match": guessed.match, "max_new_tokens": max_new_tokens}
    if any(max_rows < data[split]["examples"] for split in ("validation", "test") if data[split]):
        generate["limit"] = max_rows
    draft["evals.answers"] = Setting(generate, _MATCH_COMMENTS[guessed.match])
    return draft


def _data_summary(data: Json) -> str:
    (source,) = data["sources"]
    if data["kind"] == "text":
        return f"{source['tokens']:,} tokens of text"
    return ", ".join(counted(rows, f"{dataset_format} row") for dataset_format, rows in source["shapes"].items())
