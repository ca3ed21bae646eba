"""The `harness` eval: lm-evaluation-harness builds the prompts and the metrics, and our likelihoods score them."""

import contextlib
import importlib.util
import json
import os
import random
import re
import sys
from collections.abc import Iterator
from itertools import chain
from pathlib import Path
from typing import Any

import numpy as np

from outlast.errors import InputError
from outlast.evals.likelihood import Request, likelihoods
from outlast.evals.results import Inputs, Prepared, Scored, digest_of
from outlast.job.directions import Mode
from outlast.job.settings.evals import HarnessEval
from outlast.models.chat.response_parser import response_parser_of
from outlast.models.chat.template import ChatTemplate
from outlast.models.hub.retries import with_retries
from outlast.text import did_you_mean, needs_extra

_SEED = 1234  # the harness's own default
_BOOTSTRAP_SAMPLES = 1000
_GENERATION_ROWS = 8


def prepare_harness(spec: HarnessEval, inputs: Inputs, key: str, kept: Any) -> Prepared:
    if not importlib.util.find_spec("lm_eval"):
        raise InputError(f"{key} {needs_extra('harness')}", key)
    with _harness_run(inputs.workdir):
        loaded = _load(spec, f"{key}.tasks")
        content = {
            name: _content(task, spec.limit, f"{key}.tasks") + _rows_hash(task, spec.limit)
            for name, task in loaded["tasks"].items()
        }
    metrics = [f"{group}/*" for group in loaded["groups"]]
    modes: dict[str, Mode] = {}
    for name, task in loaded["tasks"].items():
        filters = [each["name"] for each in task.config.filter_list or [{"name": "none"}]]
        # A task's own code may report what it does not declare.
        declared = ["*"] if task.config.process_results else task.aggregation()
        metrics += [_metric_name(name, metric, each) for metric in declared for each in filters]
        for metric, higher in task.higher_is_better().items():
            if higher is not None:
                modes |= {_metric_name(name, metric, each): "max" if higher else "min" for each in filters}

    def score(model: Any, kernels: str) -> Scored:
        from lm_eval.evaluator import evaluate

        with _harness_run(inputs.workdir):
            adapted = _adapted(model, kernels, inputs.tokenizer, spec.batch_size, spec.chat_template)
            chat = dict.fromkeys(("apply_chat_template", "fewshot_as_multiturn"), True) if spec.chat_template else {}
            results = evaluate(adapted, loaded, limit=spec.limit, bootstrap_iters=_BOOTSTRAP_SAMPLES, **chat)
            return _scored(results, loaded)

    data = [file for task in loaded["tasks"].values() for file in _data_of(task)]
    return Prepared(metrics, digest_of(content), [], score, [*spec.tasks, *data], modes=modes)


def _data_of(task: Any) -> list[str]:
    files = (task.config.dataset_kwargs or {}).get("data_files") or task.config.dataset_path or []
    parts = files.values() if isinstance(files, dict) else [files]
    return [str(file) for part in parts for file in (part if isinstance(part, list) else [part])]


@contextlib.contextmanager
def _harness_run(workdir: str | None) -> Iterator[None]:
    import datasets

    # Reading a local file would otherwise be reported to the hub's download counter.
    datasets.config.HF_UPDATE_DOWNLOAD_COUNTS = False
    # Its bootstrap would fork a pool, which hangs once torch has used threads.
    os.environ["DISABLE_MULTIPROC"] = "1"
    random.seed(0)
    np.random.seed(_SEED)
    with contextlib.chdir(workdir or "."), contextlib.redirect_stdout(sys.stderr):
        yield


def _load(spec: HarnessEval, key: str) -> dict[str, Any]:
    from lm_eval.tasks import TaskManager

    manager = TaskManager(include_defaults=False, include_path=_folders(spec.tasks, key))
    for name in spec.tasks:
        if not Path(name).is_absolute() and name not in manager.task_index:
            known = {file.stem for file in _built_in().glob("*/[!_]*.yaml")} - {name}
            fix = did_you_mean(name, known) or " Name one of its tasks, or a YAML file."
            raise InputError(f"{key}: lm-evaluation-harness has no task {name}.{fix}", key)
    try:
        loaded = with_retries(lambda: manager.load(list(spec.tasks)))
    except Exception as error:  # A task is a template and code, and reads its data here: any error is possible.
        raise InputError(f"{key}: {_cause(error)}. Check the task and that its data can be read.", key) from None
    for name, task in loaded["tasks"].items():
        if getattr(task, "UNSAFE_CODE", False):
            raise InputError(f"{key}: {name} runs code that the model writes. Use a command eval in a sandbox.", key)
        own = task.get_config("num_fewshot")
        # As in the harness, a task that fixes zero examples keeps that.
        task.set_config("num_fewshot", (own or 0) if spec.num_fewshot is None or own == 0 else spec.num_fewshot)
        task.set_fewshot_seed(_SEED)
    return loaded


def _built_in() -> Path:
    import lm_eval.tasks

    return Path(lm_eval.tasks.__file__).parent


def _folders(tasks: list[str], key: str) -> list[Path]:
    """The folders to index. Parsing all of the harness's own takes 20 s; finding a name in their text takes one."""
    folders = set()
    for file in (Path(name) for name in tasks if Path(name).is_absolute()):
        if not file.is_file():
            raise InputError(f"{key}: there is no file {file}. Check the path.", key)
        if re.search(rb"(?m)^group:", file.read_bytes()):
            folders |= {_built_in(), file.parent}
    if names := [re.escape(name) for name in tasks if not Path(name).is_absolute()]:
        named = rf"[\"']?(?:{'|'.join(names)})[\"']?"
        mention, group = re.compile(rf"(?m)[:\-\[,] *{named} *(?:$|[,\]#])"), re.compile(rf"(?m)^\W?group\W+{named}")
        for file in _built_in().glob("*/**/*"):
            if file.name.endswith(("yaml", "yml")) and mention.search(text := file.read_text(encoding="utf-8")):
                # A group's members may be anywhere.
                folders.add(_built_in() / ("" if group.search(text) else file.relative_to(_built_in()).parts[0]))
    if _built_in() in folders:
        folders = {folder for folder in folders if _built_in() not in folder.parents}
    return sorted(folders, key=lambda folder: (not folder.is_relative_to(_built_in()), folder))


def _content(task: Any, limit: int | None, key: str) -> str:
    """A hash of the task's prompts, answers and metrics. Making them finds the rows that would fail later."""
    rendered: list[Any] = []
    for number, doc in task.doc_iterator(limit=limit):
        try:
            choices = task.doc_to_choice(doc) if task.config.doc_to_choice is not None else None
            text, target = task.doc_to_text(doc), task.doc_to_target(doc)
            index = text if getattr(task, "multiple_input", False) else target
            # -100 is the harness's mark for a row with no right choice.
            if choices and type(index) is int and index != -100 and not 0 <= index < len(choices):
                raise ValueError(f"the target is {index}, and the row has {len(choices)} choices")
            rendered.append((text, target, choices))
        except Exception as error:
            raise InputError(f"{key}: row {number + 1} of {task.task_name}: {_cause(error)}. Fix it.", key) from None
    settings = {name: value for name, value in task.dump_config().items() if name not in ("metadata", "dataset_kwargs")}
    return digest_of([rendered, _without_addresses(settings)])


def _rows_hash(task: Any, limit: int | None) -> str:
    """What `_content` does not render: the rows that examples are drawn from, and fields that a task's code reads."""
    examples = task.fewshot_docs() if task.get_config("num_fewshot") else None
    docs = chain((doc for _, doc in task.doc_iterator(limit=limit)), examples or ())
    return digest_of([digest_of(_without_addresses(doc)) for doc in docs])


def _without_addresses(value: Any) -> str:
    """The repr of a function holds its address."""
    return re.sub(r" at 0x[0-9a-f]+", "", ascii(value))


def _cause(error: Exception) -> str:
    return f"{type(error).__name__}: {' '.join(str(error).split()).rstrip('.'):.300}"


def _adapted(model: Any, kernels: str, tokenizer: Any, batch_size: int | None, is_chat: bool) -> Any:
    from lm_eval.models.huggingface import HFLM

    replies = response_parser_of(ChatTemplate(tokenizer)) if is_chat else None

    class SharedContexts(HFLM):
        def _loglikelihood_tokens(self, requests: list[Any], **_: Any) -> list[tuple[float, bool]]:
            rows: dict[tuple[int, ...], dict[int, Request]] = {}
            for index, (_texts, context, continuation) in enumerate(requests):
                kept = context[len(continuation) - self.max_length - 1 :]
                rows.setdefault(tuple(context), {})[index] = Request(tuple(kept), tuple(continuation))
            # Rolling requests all follow one token, and would make one vast tree.
            groups = [
                group
                for context, row in rows.items()
                for group in ([row] if len(context) > 1 else [{index: one} for index, one in row.items()])
            ]
            found = likelihoods(model, kernels, [list(group.values()) for group in groups], batch_size)
            results = {
                index: (each.log_prob, each.greedy == request.continuation)
                for group, answers in zip(groups, found, strict=True)
                for (index, request), each in zip(group.items(), answers, strict=True)
            }
            return [results[index] for index in range(len(requests))]

    options: dict[str, Any] = {"backend": "causal", "batch_size": batch_size or _GENERATION_ROWS}
    if replies:
        model.generation_config.eos_token_id = tokenizer.convert_tokens_to_ids(list(replies.stops))
        # The template has put any BOS there.
        options |= {"add_bos_token": False, "think_end_token": replies.marks.closing}
    return SharedContexts(model, tokenizer=tokenizer, **options)


def _metric_name(task: str, metric: str, filter_name: str) -> str:
    return f"{task}/{metric}" + ("" if filter_name == "none" or metric == "*" else f"/{filter_name}")


def _scored(results: dict[str, Any], loaded: dict[str, Any]) -> Scored:
    scored = Scored()
    for task, values in results["results"].items():
        for name, value in values.items():
            metric, comma, filter_name = name.partition(",")
            if comma and not metric.endswith("_stderr") and isinstance(value, int | float | np.number):
                stderr = values.get(f"{metric}_stderr,{filter_name}")
                stderr = float(stderr) if isinstance(stderr, int | float) else None
                is_loss = results["higher_is_better"].get(task, {}).get(metric) is False
                rows = values.get("sample_len", 0)
                scored.add(_metric_name(task, metric, filter_name), float(value), rows, stderr, is_loss)
    for task, samples in results["samples"].items():
        scored.rows += [_row(loaded["tasks"][task], sample) for sample in samples]
    return scored


def _row(task: Any, sample: dict[str, Any]) -> dict[str, Any]:
    responses, answer, kind = sample["filtered_resps"], sample["target"], task.OUTPUT_TYPE
    prediction = responses[0]
    if kind == "multiple_choice":
        choices = task.doc_to_choice(sample["doc"])
        prediction = choices[max(range(len(choices)), key=lambda index: responses[index][0])]
        answer = choices[answer] if type(answer) is int and 0 <= answer < len(choices) else answer
    elif kind == "loglikelihood":
        prediction = "the answer" if responses[0][1] else "not the answer"
    row = {
        "id": _metric_name(task.task_name, str(sample["doc_id"]), sample["filter"]),
        "input": task.doc_to_text(sample["doc"]),
        "prediction": prediction,
        "answer": answer,
        "scores": {metric: sample[metric] for metric in sample["metrics"]},
    }
    if verdict := next((metric for metric in ("acc", "exact_match") if row["scores"].get(metric) in (0, 1)), None):
        row["correct"] = bool(sample[verdict])
    text = json.dumps(row, default=lambda value: value.tolist() if hasattr(value, "tolist") else str(value))
    return json.loads(text, parse_constant=lambda _: None)
