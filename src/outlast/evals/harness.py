"""The `harness` eval: lm-evaluation-harness builds the prompts and the metrics, and our likelihoods score them."""

import contextlib
import importlib.util
import json
import os
import random
import sys
from collections.abc import Iterator, Sequence
from typing import TYPE_CHECKING, Any

import numpy as np
from transformers import PreTrainedModel, PreTrainedTokenizerBase

from outlast.errors import InputError
from outlast.evals.base import EvalInputs, PreparedEval, digest_of
from outlast.evals.harness_tasks import HARNESS_SEED, LoadedTasks, data_files_of, load_tasks, task_digest
from outlast.evals.likelihood import LikelihoodRequest, likelihoods
from outlast.grading.results import EvalResult
from outlast.job.directions import Mode
from outlast.job.settings.evals import HarnessEval
from outlast.models.chat.response_parser import response_parser_of
from outlast.models.chat.template import ChatTemplate
from outlast.stats import intervals
from outlast.storage.records import Json
from outlast.text import needs_extra

if TYPE_CHECKING:
    from lm_eval.api.task import Task
    from lm_eval.models.huggingface import HFLM

_BOOTSTRAP_SAMPLES = 1000
_GENERATION_BATCH_SIZE = 8
_NO_FILTER = "none"

HarnessRequest = tuple[object, list[int], list[int]]
"""How the harness asks for a likelihood: the request's texts, the context's tokens and the continuation's tokens."""


class PreparedHarness(PreparedEval):
    """A `harness` eval with its tasks loaded and every scored row rendered once. It keeps no snapshot of its rows."""

    def __init__(self, spec: HarnessEval, inputs: EvalInputs, key: str, snapshot: None) -> None:
        if not importlib.util.find_spec("lm_eval"):
            raise InputError(f"{key} {needs_extra('harness')}", key)
        self._spec = spec
        self._inputs = inputs
        with _harness_environment(inputs.workdir):
            self._loaded = load_tasks(spec, f"{key}.tasks")
            tasks = self._loaded["tasks"]
            digests = {name: task_digest(task, spec.limit, f"{key}.tasks") for name, task in tasks.items()}
        self.digest = digest_of(digests)
        self.files = list(spec.tasks)
        self.metrics = [f"{group}/*" for group in self._loaded["groups"]]
        modes: dict[str, Mode] = {}
        for name, task in tasks.items():
            self.files += data_files_of(task)
            self.metrics += _declared_metrics(name, task)
            modes |= _declared_modes(name, task)
        self.modes = modes

    def score(self, model: PreTrainedModel, backend: str) -> EvalResult:
        from lm_eval.evaluator import evaluate

        spec = self._spec
        chat_options = {"apply_chat_template": True, "fewshot_as_multiturn": True} if spec.chat_template else {}
        with _harness_environment(self._inputs.workdir):
            harness_model = _harness_model(model, backend, self._inputs.tokenizer, spec)
            report = evaluate(
                harness_model, self._loaded, limit=spec.limit, bootstrap_iters=_BOOTSTRAP_SAMPLES, **chat_options
            )
            return _result_from_report(report, self._loaded)


@contextlib.contextmanager
def _harness_environment(workdir: str | None) -> Iterator[None]:
    """Seed the global random generators as the harness does, enter the job's folder, and send prints to stderr."""
    import datasets

    # Reading a local file would otherwise be reported to the hub's download counter.
    datasets.config.HF_UPDATE_DOWNLOAD_COUNTS = False
    # The harness's bootstrap would fork a pool of processes, which hangs once torch has used threads.
    os.environ["DISABLE_MULTIPROC"] = "1"
    random.seed(0)
    np.random.seed(HARNESS_SEED)
    with contextlib.chdir(workdir or "."), contextlib.redirect_stdout(sys.stderr):
        yield


def _metric_name(task_name: str, metric: str, filter_name: str) -> str:
    """Return our name for a harness metric: `TASK/METRIC`, followed by `/FILTER` if the task filters its outputs."""
    if filter_name == _NO_FILTER or metric == "*":
        return f"{task_name}/{metric}"
    return f"{task_name}/{metric}/{filter_name}"


def _filter_names(task: "Task") -> list[str]:
    return [entry["name"] for entry in task.config.filter_list or ()] or [_NO_FILTER]


def _declared_metrics(task_name: str, task: "Task") -> list[str]:
    """Return the names of the metrics that a task will report. A task with scoring code of its own may report any."""
    metrics = ["*"] if task.config.process_results else task.aggregation()
    return [_metric_name(task_name, metric, filter_name) for metric in metrics for filter_name in _filter_names(task)]


def _declared_modes(task_name: str, task: "Task") -> dict[str, Mode]:
    """Return whether higher or lower is better, for each metric of which the task says so."""
    modes: dict[str, Mode] = {}
    for metric, higher_is_better in task.higher_is_better().items():
        if higher_is_better is None:
            continue
        for filter_name in _filter_names(task):
            modes[_metric_name(task_name, metric, filter_name)] = "max" if higher_is_better else "min"
    return modes


def _harness_model(
    model: PreTrainedModel, backend: str, tokenizer: PreTrainedTokenizerBase, spec: HarnessEval
) -> "HFLM":
    """Wrap a model in the harness's class for transformers models, with our faster likelihoods in place of its own."""
    from lm_eval.models.huggingface import HFLM

    class ModelWithSharedContexts(HFLM):
        def _loglikelihood_tokens(self, requests: list[HarnessRequest], **_: object) -> list[tuple[float, bool]]:
            return _score_requests(model, backend, requests, self.max_length, spec.batch_size)

    options: dict[str, object] = {"backend": "causal", "batch_size": spec.batch_size or _GENERATION_BATCH_SIZE}
    if spec.chat_template:
        parser = response_parser_of(ChatTemplate(tokenizer))
        model.generation_config.eos_token_id = tokenizer.convert_tokens_to_ids(list(parser.stops))
        options["add_bos_token"] = False  # the chat template has already put in any BOS
        options["think_end_token"] = parser.marks.closing
    return ModelWithSharedContexts(model, tokenizer=tokenizer, **options)


def _score_requests(
    model: PreTrainedModel, backend: str, requests: Sequence[HarnessRequest], max_length: int, batch_size: int | None
) -> list[tuple[float, bool]]:
    """Return, for each of the harness's requests, the continuation's log-probability and whether it is the greedy one.

    Requests with the same context are scored as one row, so that the context is computed once.
    """
    trimmed_requests = []
    indices_by_context: dict[tuple[int, ...], list[int]] = {}
    for index, (_texts, context, continuation) in enumerate(requests):
        # The last token is not an input, so a request may be one token longer than the model's limit.
        trimmed_requests.append(LikelihoodRequest(tuple(context), tuple(continuation)).trimmed_to(max_length + 1))
        indices_by_context.setdefault(tuple(context), []).append(index)
    index_rows: list[list[int]] = []
    for shared_context, indices in indices_by_context.items():
        if len(shared_context) > 1:
            index_rows.append(indices)
        else:
            # Rolling perplexity starts every document from the same one token. Together they would be one vast row.
            index_rows += [[index] for index in indices]
    rows = [[trimmed_requests[index] for index in indices] for indices in index_rows]
    results = {}
    for indices, scores in zip(index_rows, likelihoods(model, backend, rows, batch_size), strict=True):
        for index, score in zip(indices, scores, strict=True):
            results[index] = (score.log_prob, score.greedy_tokens == trimmed_requests[index].continuation)
    return [results[index] for index in range(len(requests))]


def _result_from_report(report: Json, loaded: LoadedTasks) -> EvalResult:
    """Convert what the harness's `evaluate` returns into our metrics and result rows."""
    result = EvalResult()
    for task_name, values in report["results"].items():
        higher_is_better = report["higher_is_better"].get(task_name, {})
        for name, value in values.items():
            # The harness names a value `METRIC,FILTER`, and its standard error `METRIC_stderr,FILTER`.
            metric, comma, filter_name = name.partition(",")
            if not comma or metric.endswith("_stderr") or not isinstance(value, int | float | np.number):
                continue
            stderr = values.get(f"{metric}_stderr,{filter_name}")
            known_stderr = float(stderr) if isinstance(stderr, int | float) else None
            estimate = intervals.from_stderr(float(value), known_stderr, values.get("sample_len", 0))
            lower_is_better = higher_is_better.get(metric) is False
            result.add(_metric_name(task_name, metric, filter_name), estimate, lower_is_better)
    for task_name, samples in report["samples"].items():
        result.rows += [_result_row(loaded["tasks"][task_name], sample) for sample in samples]
    return result


def _result_row(task: "Task", sample: Json) -> Json:
    """Convert one of the samples that the harness logs into a result row of plain JSON."""
    prediction, answer = _prediction_and_answer(task, sample)
    scores = {metric: sample[metric] for metric in sample["metrics"]}
    row = {
        "id": _metric_name(task.task_name, str(sample["doc_id"]), sample["filter"]),
        "input": task.doc_to_text(sample["doc"]),
        "prediction": prediction,
        "answer": answer,
        "scores": scores,
    }
    for metric in ("acc", "exact_match"):
        if scores.get(metric) in (0, 1):
            row["correct"] = bool(scores[metric])
            break
    # The round trip turns NumPy's values into plain ones, and NaN and the infinities into null.
    return json.loads(json.dumps(row, default=_as_plain_value), parse_constant=lambda _: None)


def _prediction_and_answer(task: "Task", sample: Json) -> tuple[object, object]:
    """Return what the model predicted for a logged sample and what was expected, as a person would read them."""
    responses = sample["filtered_resps"]
    answer = sample["target"]
    if task.OUTPUT_TYPE == "multiple_choice":
        choices = task.doc_to_choice(sample["doc"])
        likeliest = max(range(len(choices)), key=lambda index: responses[index][0])
        if type(answer) is int and 0 <= answer < len(choices):
            answer = choices[answer]
        return choices[likeliest], answer
    if task.OUTPUT_TYPE == "loglikelihood":
        is_greedy = responses[0][1]
        return "the answer" if is_greedy else "not the answer", answer
    return responses[0], answer


def _as_plain_value(value: Any) -> object:
    """Return an array or a NumPy scalar as Python's own types, and anything else as its string."""
    return value.tolist() if hasattr(value, "tolist") else str(value)
