"""The job that `outlast init` writes. It is checked as `outlast check` would check it, before it is written."""

import json
import math
import os
import re
import shlex
from dataclasses import dataclass, field, replace
from importlib.util import find_spec
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import Any

from outlast.api.check_report import Report, build_report
from outlast.data.formats.columns import Columns, listed
from outlast.data.formats.stream import Source
from outlast.data.inspect.guess import Guess, guess
from outlast.data.inspect.guess_header import missing_header
from outlast.data.inspect.survey import Survey
from outlast.data.readers.rows import BadRow
from outlast.data.tokenize.conversations import Template
from outlast.data.tokenize.marked_spans import Dropped
from outlast.devices.hardware import available_memory, choose_precision, default_device, peak_flops
from outlast.errors import InputError
from outlast.job.loader import read_job
from outlast.job.paths import Kind, absolute
from outlast.job.resolved import ModelJob
from outlast.models.chat.template import ChatTemplate
from outlast.models.chat.tokenizer import default_template, load_tokenizer
from outlast.models.configs import load_config
from outlast.text import clock_text, counted, escaped

# By the free memory of a GPU, in GB. Without one, speed and not memory is the limit.
_MODELS = (
    (20, "Qwen/Qwen3-4B-Instruct-2507"),
    (10, "HuggingFaceTB/SmolLM2-1.7B-Instruct"),
    (4, "HuggingFaceTB/SmolLM2-360M-Instruct"),
    (0, "HuggingFaceTB/SmolLM2-135M-Instruct"),
)
_MATCHES = {
    "label": "accuracy and macro F1 over the labels",
    "json": "whether each answer is JSON, and which of its fields are right",
    "last_number": "whether the last number of each answer is right",
    "exact": "whether each answer is exactly right",
    "none": "free text has no right answer, so a few are only stored: see outlast dashboard",
}
_LONGEST_MINUTES = 30
_USUAL_MFU = 0.5
_CALL_TOKENS = 120
_MOST_BAD_SHARE = 0.1
_MOST_OFFERED_LABELS = 20
Settings = dict[str, tuple[Any, str]]
"""By dotted key, each value with its comment."""


@dataclass(frozen=True)
class Choices:
    """What the user has said about the file, by the command's options."""

    encoding: str = "utf-8"
    has_header: bool | None = None
    columns: dict[str, str] = field(default_factory=dict)
    ignore: list[str] = field(default_factory=list)
    skip_bad_rows: bool = False
    formats: dict[str, str] = field(default_factory=dict)


def write_job(file: str, model: str | None, to: Path, choices: Choices | None = None) -> tuple[str, list[str]]:
    """The job file's text, and `check`'s warnings."""
    found, reading = _reading(absolute(file, "data", Path.cwd()), choices or Choices())
    device = default_device()
    on_gpu = device.type == "cuda"
    usual = next(name for least, name in _MODELS if available_memory(device) * on_gpu >= least * 1e9)
    why = "" if model else f"fits this machine's {'GPU' if on_gpu else 'CPU'}; any other hub name or folder works"
    unused = f"the model sees nothing of {listed(found.unused)}" if found.unused else ""
    settings: Settings = {
        "model.pretrained": (_seen_from(to, model or usual, "model"), why),
        "model.lora": ({"rank": 8}, "trains small adapters; without this line, every weight"),
        "data.train": (_seen_from(to, file, "data"), unused),
    }
    settings |= reading
    spec = ModelJob.of(_job(settings, to)).model_spec
    tokenizer = load_tokenizer(spec)
    context = getattr(load_config(spec, tokenizer).get_text_config(), "max_position_embeddings", None) or 1 << 20
    template, files = to.with_suffix(".jinja"), {}
    if _drops_tools(ChatTemplate(tokenizer), found):
        if template.exists():
            raise InputError(f"{template} exists, and this job needs a template there. Name another job with --to.")
        files[template] = default_template(tokenizer)
        settings["data.chat_template"] = template.name, "the model's own template leaves tools or their calls out"

    with TemporaryDirectory() as scratch:
        Path(scratch, "template.jinja").write_text(files.get(template, ""))
        elsewhere = {"data.chat_template": (f"{scratch}/template.jinja", "")} if files else {}

        def checked(more: Settings) -> Report:
            return build_report(_job(settings | elsewhere | more, to), samples=0)

        longest = min(context, 4096 if on_gpu else 2048)
        settings |= _for_rows(checked({}), longest, on_gpu)
        report = checked({})
        while not report["machine"]["fits"] and (smaller := _smaller(settings, on_gpu)):
            settings |= smaller
            report = checked({})
        settings |= _duration(report, peak_flops(device, choose_precision("auto", device)))
        settings |= _scores(found, report, min(_answer_tokens(found, tokenizer), context - 1), on_gpu)
        settings["exports.model"] = {"format": "hf"}, "scored again once written; for llama.cpp and Ollama, gguf"
        warnings = checked({})["warnings"]
    files[to] = f"# For {escaped(_about(report))}. outlast check shows them as the model will.\n{_yaml(settings)}"
    try:
        to.parent.mkdir(parents=True, exist_ok=True)
        for path, text in files.items():
            with path.open("x", encoding="utf-8") as written:
                written.write(text)
    except OSError as error:
        raise InputError(f"{error.filename}: {error.strerror}. Name another file with --to.") from None
    return files[to], warnings


def _reading(path: str, choices: Choices) -> tuple[Guess, Settings]:
    """What the file holds, and the settings that read it so."""
    given = {"train": path, "encoding": choices.encoding, "columns": choices.columns, "ignore": choices.ignore}
    data = read_job({"model": {"pretrained": _MODELS[-1][1]}, "data": given | {"format": choices.formats}}).data
    source = Source(path, "FILE", replace(Columns.of(data), strict=True), encoding=data.encoding)
    source.columns = replace(source.columns, header=missing_header(source, choices.has_header))
    found = guess(source)

    columns = found.columns
    what = "what the model is given, and what it learns"
    if (columns.renamed, columns.formats) != (choices.columns, choices.formats):
        what = f"a guess: {what}"
    settings: Settings = {
        "data.encoding": ("" if data.encoding == "utf-8" else data.encoding, ""),
        "data.header": (list(columns.header), "the first line is a row, so the columns get these names"),
        "data.columns": (dict(columns.renamed), what),
        "data.format": (dict(columns.formats), "" if columns.renamed else what),
        "data.ignore": (list(columns.ignored), ""),
        "data.spellings": (
            list(columns.spellings),
            "some rows write these labels a little differently",
        ),
    }
    if 0 < len(found.labels) <= _MOST_OFFERED_LABELS and found.survey.lacks_system:
        settings["data.system"] = f"Answer with one of: {', '.join(found.labels)}.", "so that the first score is fair"
    settings = {key: setting for key, setting in settings.items() if setting[0]}
    return found, settings | _for_bad_rows(found.survey, choices.skip_bad_rows)


def _for_bad_rows(survey: Survey, is_asked: bool) -> Settings:
    """Unasked, only a few rows that are empty or broken are left out. Other faults may come of a misreading."""
    if not survey.bad:
        return {}
    if survey.bad == survey.rows:
        raise InputError(f"{_as_options(survey.first_misread or survey.first_bad)}.")
    if not is_asked and (survey.first_misread or survey.bad > _MOST_BAD_SHARE * survey.rows):
        cause = _as_options(survey.first_misread or survey.first_bad)
        count = f"Of {counted(survey.rows, 'row')}, {survey.bad:,} cannot be read, so no job was written"
        raise InputError(f"{cause}. {count}. Fix them, or leave them out with --skip-bad-rows.")
    example = re.sub(r"^.*/(?=[^/]*?:\d+[: ])", "", survey.first_bad)
    return {"data.on_bad_row": ("skip", f"leaves out {counted(survey.bad, 'row')}, as in {example:.120}")}


def _as_options(problem: str) -> str:
    """There is no job yet, so the settings that a message proposes are given as this command's options."""

    def column_options(found: re.Match[str]) -> str:
        pairs = (pair.partition(": ") for pair in found[1].split(", "))
        return " ".join(f"--column {shlex.quote(f'{ours}={theirs}')}" for ours, _, theirs in pairs)

    def format_option(found: re.Match[str]) -> str:
        pattern = found[2].replace("\\n\\n", " ")
        return f"--format {shlex.quote(f'{found[1]}={pattern}')}"

    problem = re.sub(r'data\.format: \{(\w+): "([^"]*)"\}', format_option, problem)
    problem = re.sub(r"data\.ignore: \[(.*?)\]", lambda found: f"--ignore {shlex.quote(found[1])}", problem)
    return re.sub(r"data\.columns: \{(.*?)\}", column_options, problem)


def _seen_from(job_file: Path, path: str, kind: Kind) -> str:
    full = absolute(path, kind, Path.cwd())
    if not full.startswith("/"):
        return full
    folder = os.path.normpath(job_file.absolute().parent)
    relative = os.path.relpath(full, folder)
    # From a folder that is reached by a link, `..` has two meanings.
    is_unsure = relative.startswith("..") and os.path.realpath(folder) != folder
    if is_unsure or relative.startswith(("../..", "~")):
        return full
    return relative if absolute(relative, kind, Path(folder)) == full else f"./{relative}"


def _job(settings: Settings, to: Path) -> Any:
    tree: dict[str, Any] = {"workdir": str(to.absolute().parent)}
    for key, (value, _) in settings.items():
        section, name = key.split(".")
        kind = {"model.pretrained": "model", "data.train": "data"}.get(key)
        tree.setdefault(section, {})[name] = absolute(value, kind, to.absolute().parent) if kind else value  # type: ignore[arg-type]
    return read_job(tree)


def _drops_tools(template: ChatTemplate, found: Guess) -> bool:
    for conversation in filter(None, (found.survey.with_calls, found.survey.with_tools)):
        try:
            Template(template).sequences(conversation)
        except Dropped:
            return True
        except BadRow:  # which the job's check reports, with its place
            continue
    return False


def _for_rows(report: Report, longest: int, on_gpu: bool) -> Settings:
    """Conversations get no `seq_len`: unset, it fits the longest of them."""
    chosen = Settings()
    [source] = report["data"]["sources"]
    rows = source["examples"]
    if report["data"]["kind"] == "text":
        tokens = min(longest, 2048 if on_gpu else 512, 2 ** max(5, int(math.log2(max(source["tokens"] / 20, 1)))))
        chosen["data.seq_len"] = tokens, "tokens in each window of the text"
        rows = source["tokens"] // tokens
    # Scoring on a CPU takes a third as long as training on as many rows, and there are six of them.
    share = float(f"{min(0.1, (500 if on_gpu else 100) / max(rows, 1)):.1g}")
    return chosen | {"data.validation": (share, "this share is held out, for the scores")}


def _smaller(settings: Settings, on_gpu: bool) -> Settings:
    if on_gpu and "model.quantize" not in settings and find_spec("bitsandbytes"):
        return {"model.quantize": ("nf4", "holds the frozen weights in 4 bits, so that they fit")}
    tokens, _ = settings.get("data.seq_len", (0, ""))
    return {"data.seq_len": (tokens // 2, "longer windows would not fit in memory")} if tokens > 256 else {}


def _duration(report: Report, peak: float) -> Settings:
    passes = report["job"]["train"]["duration"]
    work = float(passes.removesuffix("epochs")) * report["tokens"] * report["flops_per_token"]
    seconds = work / (_USUAL_MFU * peak * report["machine"]["ranks"])
    if seconds <= 2 * 60 * _LONGEST_MINUTES:  # with room for a wrong estimate
        return {"train.duration": (passes, f"about {math.ceil(seconds / 60)} min here; or 500steps, or 2h")}
    return {"train.duration": (f"{_LONGEST_MINUTES}min", f"{passes} would take about {clock_text(seconds)} here")}


def _answer_tokens(found: Guess, tokenizer: Any) -> int:
    """Room for the longest reply, since one that is cut off cannot be scored as right."""
    answers = [*(found.labels or found.survey.answers.sample), found.survey.answers.longest]
    longest = max(len(tokenizer.encode(answer, verbose=False)) if answer else _CALL_TOKENS for answer in answers)
    return longest + longest // 10 + 8


def _scores(found: Guess, report: Report, answer_tokens: int, on_gpu: bool) -> Settings:
    if not report["data"]["validation"]:
        return {}
    what = "how often the chosen answer is preferred" if report["data"]["kind"] == "preference" else "perplexity"
    chosen: Settings = {"evals.val": ({"type": "loss", "every": "25%"}, f"the held-out rows' loss, and {what}")}
    if report["data"]["kind"] == "supervised":
        tokens = min(answer_tokens, 128) if found.match == "none" else answer_tokens
        rows = 8 if found.match == "none" else max(32, (50_000 if on_gpu else 5000) // tokens)
        spec = {"type": "generate", "match": found.match, "max_new_tokens": tokens}
        spec |= {"limit": rows} if rows < report["data"]["validation"]["examples"] else {}
        chosen["evals.answers"] = spec, _MATCHES[found.match]
    return chosen


def _about(report: Report) -> str:
    [source] = report["data"]["sources"]
    if report["data"]["kind"] == "text":
        return f"{source['tokens']:,} tokens of text"
    return ", ".join(counted(rows, f"{shape} row") for shape, rows in source["shapes"].items())


def _yaml(settings: Settings) -> str:
    sections: dict[str, list[str]] = {}
    for key, (value, comment) in settings.items():
        section, name = key.split(".")
        line = f"  {name}: {_flow(value)}"
        is_long = len(line) + len(comment) > 110
        lines = [f"  # {escaped(comment)}", line] if is_long else [f"{line}  # {escaped(comment)}"]
        sections.setdefault(section, []).extend(lines if comment else [line])
    return "".join(f"{line}\n" for section, lines in sections.items() for line in (f"{section}:", *lines))


def _flow(value: Any) -> str:
    if isinstance(value, dict):
        return "{" + ", ".join(f"{name}: {_flow(item)}" for name, item in value.items()) + "}"
    if isinstance(value, list):
        return f"[{', '.join(map(_flow, value))}]"
    if not isinstance(value, str):
        return repr(value)
    is_word = value.lower() not in ("true", "false", "null", "yes", "no", "on", "off", "y", "n")
    if is_word and re.fullmatch(r"(\.*/|[A-Za-z])[\w./-]*|\d+(epochs|min|%)", value):
        return value
    return "".join(c if c.isprintable() else f"\\U{ord(c):08x}" for c in json.dumps(value, ensure_ascii=False))
