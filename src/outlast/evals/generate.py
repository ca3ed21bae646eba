"""The `generate` eval: the model answers the user's own rows, and a match or rewards judge the answers."""

import json
import math
from collections.abc import Sequence
from dataclasses import asdict
from statistics import fmean
from typing import Any, NotRequired, TypedDict

from transformers import PreTrainedModel, PreTrainedTokenizerBase

from outlast.data.formats.columns import quoted_names
from outlast.data.formats.conversation import Conversation
from outlast.data.formats.origin import RowOrigin
from outlast.data.prompting.prompts import Prompt, load_prompts, prompt_tokens, training_answers
from outlast.data.prompting.shared_form import prompt_form
from outlast.errors import InputError
from outlast.evals.base import EvalInputs, PreparedEval, digest_of
from outlast.evals.schemas import AnswerSchema, check_answers
from outlast.grading import matches
from outlast.grading.matches.base import ExactMatch, Match, Reference
from outlast.grading.matches.function import FunctionMatch
from outlast.grading.matches.json_values import JsonMatch
from outlast.grading.matches.labels import MAX_LABELS, LabelMatch, share_a_label
from outlast.grading.results import EvalResult
from outlast.grading.rewards import Rewards
from outlast.inference.local import make_sampler
from outlast.inference.responses import Response, TextSampler
from outlast.inference.sampler import CompletionRequest, Sampler, context_limit
from outlast.inference.sampling import Sampling
from outlast.job.directions import Mode
from outlast.job.settings.evals import GenerateEval
from outlast.job.settings.job import place_of
from outlast.job.settings.matches import Function
from outlast.stats import intervals
from outlast.storage.records import Json

DEFAULT_MAX_NEW_TOKENS = 256
"""The limit on an answer's length where nothing asks for another."""
_ROWS_SEARCHED_FOR_LABELS = 50_000
_LABELS_SHOWN = 3
# A right answer may be worded at greater length than the row's own, and reasoning comes with its tags.
_ANSWER_LENGTH_MARGIN = 1.25
# JSON that is cut is worth nothing, and a model may indent what the rows write on one line.
_JSON_LENGTH_MARGIN = 2
JSON_TOKENS_WITHOUT_REPLIES = 1024
"""The limit on an answer's length under a schema, where no row shows how long answers are."""


class Snapshot(TypedDict):
    """All that the eval takes from its files, as JSON."""

    rows: list[tuple[str, str, list[int], str | None, Json]]
    """Each row's place, question, prompt tokens and answer, and its columns if a function or a reward reads them."""
    labels: list[str]
    """The labels that the model may give, for `match: label`."""
    longest_reply: int
    """The number of tokens in the longest of the rows' own replies, with its reasoning."""
    origins: NotRequired[list[RowOrigin]]
    label_warnings: NotRequired[list[str]]
    """A warning if the rows share no label with the training rows."""
    conversations: NotRequired[list[Json | None]]
    """The fields of each row's `Conversation`, for `match: label`."""
    job_rows: NotRequired[Any]
    """What `PreparedLabels` takes from the job's training and validation rows."""


class PreparedGenerate(PreparedEval):
    """A `generate` eval with its prompts tokenized, and its match and rewards checked against every row."""

    def __init__(self, spec: GenerateEval, inputs: EvalInputs, key: str, snapshot: Snapshot | None) -> None:
        self._spec = spec
        self._inputs = inputs
        self._key = key
        self._answer_schema = AnswerSchema(spec.schema, inputs.tokenizer, f"{key}.schema") if spec.schema else None
        self._snapshot = snapshot or _read_rows(spec, inputs, key)
        rows = self._snapshot["rows"]
        origins = self._snapshot.get("origins") or [RowOrigin()] * len(rows)
        conversations = self._snapshot.get("conversations") or [None] * len(rows)
        self._prompts = []
        for (place, question, tokens, answer, columns), origin, fields in zip(
            rows, origins, conversations, strict=True
        ):
            conversation = Conversation(**fields) if fields else None
            self._prompts.append(
                Prompt(tokens, question, answer, place, columns, conversation=conversation, origin=RowOrigin(*origin))
            )
        if not self._prompts:
            raise InputError(f"{key} has no rows to answer. Give it data or prompts, or the job data.validation.", key)
        self._match = _match_for(spec, self._prompts, self._snapshot["labels"], f"{key}.match")
        self._max_new_tokens = spec.max_new_tokens or self._default_max_new_tokens()
        context = context_limit(inputs.config)
        self._limits = [_new_token_limit(prompt, self._max_new_tokens, context, key) for prompt in self._prompts]
        self._rewards = None
        if spec.rewards:
            self._rewards = Rewards(spec.rewards, f"{key}.rewards")
            self._rewards.check(self._prompts)
        self._pass_metric = None
        if spec.samples > 1 and "accuracy" in self._match.metrics:
            self._pass_metric = f"pass@{spec.samples}"

        self.metrics = self._metric_names()
        self.modes = {name: _mode_of(name) for name in (*self.metrics, "score")}
        self.digest = self._content_digest()
        self.warnings = self._cramped_prompt_warnings() + self._snapshot.get("label_warnings", [])
        self.files = []
        if not spec.prompts:
            self.files = spec.data or inputs.data.paths_behind(spec.split)

    def check_job_rows(self) -> list[str]:
        if not self._answer_schema:
            return []
        compares = isinstance(self._match, JsonMatch) or self._spec.match == "exact"
        compares = compares or any(reward.match in ("json", "exact") for reward in self._spec.rewards)
        return check_answers(self._answer_schema, self._spec, self._inputs.data, self._key, compares)

    def snapshot(self) -> Snapshot:
        return self._snapshot

    def score(self, model: PreTrainedModel, backend: str) -> EvalResult:
        sampler = make_sampler(model, self._inputs.tokenizer, backend=backend, batch_size=self._spec.batch_size)
        return self.score_with(sampler)

    def score_with(self, sampler: Sampler) -> EvalResult:
        """Have a sampler answer every prompt `samples` times, and judge the answers."""
        responses = TextSampler(sampler, self._inputs.tokenizer).respond(self._requests())
        count = len(self._prompts)
        results = [self._judge(responses[start : start + count]) for start in range(0, len(responses), count)]
        result = results[0] if len(results) == 1 else _average_samples(results, self._pass_metric)
        cut = sum(not response.finished for response in responses)
        if self._answer_schema and cut:
            result.notes.append(
                f"{cut:,} of {len(responses):,} answers ran out of tokens, so they may not fit the schema. "
                "Raise max_new_tokens, or limit the schema's texts and lists with maxLength and maxItems."
            )
        return result

    def _sampling(self) -> Sampling:
        spec = self._spec
        temperature = spec.temperature
        if temperature is None:
            temperature = 1.0 if spec.samples > 1 else 0.0
        return Sampling(temperature, spec.top_p, spec.top_k)

    def _requests(self) -> list[CompletionRequest]:
        """Return the requests for the first sample of every prompt, then those for the second, and so on."""
        sampling = self._sampling()
        requests = []
        for sample in range(self._spec.samples):
            for index, (prompt, limit) in enumerate(zip(self._prompts, self._limits, strict=True)):
                # The seed has no step in it, so two checkpoints' answers differ by their weights alone.
                seed = (self._inputs.data.seed, 0, index, sample)
                grammar = self._answer_schema.grammar_after(prompt.tokens) if self._answer_schema else None
                requests.append(CompletionRequest(prompt.tokens, limit, sampling, seed, grammar=grammar))
        return requests

    def _judge(self, responses: Sequence[Response], likeliest_labels: Sequence[str] = ()) -> EvalResult:
        """Score one response to each prompt by the eval's rewards and its match.

        With `likeliest_labels`, a `label` match judges a row by its entry there if the response is no label.
        """
        result = EvalResult(notes=list(self.warnings))
        first_index_by_prompt: dict[tuple[int, ...], int] = {}
        for index, (prompt, response) in enumerate(zip(self._prompts, responses, strict=True)):
            row: Json = {
                "id": str(index),
                "input": prompt.text,
                "prediction": response.answer,
                "finished": response.finished,
                **prompt.origin._asdict(),
            }
            first_index = first_index_by_prompt.setdefault(tuple(prompt.tokens), index)
            if first_index != index:
                row["repeats"] = str(first_index)
            if response.reasoning:
                row["reasoning"] = response.reasoning
            if self._rewards:
                row |= self._rewards(response.answer, response.reasoning, prompt)
            result.rows.append(row)
        if self._rewards:
            for name in self._rewards.names:
                result.add_mean(name, [row[name] for row in result.rows], lower_is_better=_mode_of(name) == "min")
        if isinstance(self._match, LabelMatch):
            self._match.score(result, likeliest_labels)
        else:
            self._match.score(result)
        result.add_mean("finished", [response.finished for response in responses])
        return result

    def _default_max_new_tokens(self) -> int:
        """Return the usual limit, raised if a match needs answers as long as the longest reply in the rows."""
        longest_reply = self._snapshot.get("longest_reply", 0)
        if self._answer_schema:
            return max(DEFAULT_MAX_NEW_TOKENS, _JSON_LENGTH_MARGIN * longest_reply or JSON_TOKENS_WITHOUT_REPLIES)
        if not isinstance(self._match, ExactMatch | JsonMatch | FunctionMatch):
            return DEFAULT_MAX_NEW_TOKENS
        return max(DEFAULT_MAX_NEW_TOKENS, math.ceil(_ANSWER_LENGTH_MARGIN * longest_reply))

    def _metric_names(self) -> list[str]:
        names = list(self._rewards.names) if self._rewards else []
        names += [*self._match.metrics, "finished"]
        if self._pass_metric:
            names.append(self._pass_metric)
        return names

    def _content_digest(self) -> str:
        """Hash whatever decides the scores and is not among the eval's settings."""
        spec = self._spec
        content: list[object] = [[prompt.tokens for prompt in self._prompts], list(self._match.expected)]
        content += self._snapshot["labels"]
        # A limit that the job gives is among the settings, and the default is the same for all rows.
        if not spec.max_new_tokens and self._max_new_tokens > DEFAULT_MAX_NEW_TOKENS:
            content.append(self._max_new_tokens)
        if self._rewards:
            content += [(prompt.answer, prompt.row) for prompt in self._prompts]
        has_built_in_reward = any(not reward.function_path for reward in spec.rewards)
        if isinstance(self._match, ExactMatch | JsonMatch) or has_built_in_reward:
            content.append(matches.VERSION)
        if spec.schema:
            # The eval's key sorts its settings, and the order of a schema's keys is that of the answers' keys.
            content.append(json.dumps(spec.schema))
        return digest_of(content)

    def _cramped_prompt_warnings(self) -> list[str]:
        """Return a warning if some prompts are so long that their answers get less than the eval's limit."""
        cramped = [limit for limit in self._limits if limit < self._max_new_tokens]
        if not cramped:
            return []
        return [
            f"{len(cramped)} of {len(self._limits)} prompts leave less than max_new_tokens of the model's context, "
            f"down to {min(cramped)} tokens."
        ]


def _new_token_limit(prompt: Prompt, max_new_tokens: int, context: int, key: str) -> int:
    """Return how many tokens a prompt's answer may have within the model's context. Raises InputError if none.

    A prompt is never cut to make room, because the model would then be scored on another question.
    """
    length = len(prompt.tokens)
    if length >= context:
        cause = f"the prompt has {length:,} tokens, which leaves none of the model's {context:,} for an answer"
        raise InputError(f"{prompt.place}: {cause}. Shorten or remove the row, or give {key} other data.", key)
    return min(max_new_tokens, context - length)


def _mode_of(metric: str) -> Mode:
    """Return `min` for the metrics that count failures (time-outs, answers that are no label), and else `max`."""
    counts_reward_timeouts = metric.startswith("reward/") and metric.endswith("/timed_out")
    if metric in ("no_label", "timed_out") or counts_reward_timeouts:
        return "min"
    return "max"


def _average_samples(samples: list[EvalResult], pass_metric: str | None) -> EvalResult:
    """Combine results that each hold one sampled answer to every row into one result with their mean metrics.

    Answers to the same row are not independent, so a metric that has per-row values is first averaged within each row.
    Any other metric, such as macro F1, gets the mean of the samples' intervals. `pass_metric` names the share of rows
    that have at least one correct answer.
    """
    notes = [note for sample in samples for note in sample.notes]
    result = EvalResult(notes=list(dict.fromkeys(notes)))
    answers_by_row = list(zip(*(sample.rows for sample in samples), strict=True))
    for answers in answers_by_row:
        result.rows += [answer | {"id": f"{answer['id']}/{index}"} for index, answer in enumerate(answers)]
    for metric, details in samples[0].spread.items():
        if not all(metric in sample.metrics for sample in samples):
            continue
        lower_is_better = "lower_is_better" in details
        column = "correct" if metric == "accuracy" else metric
        if column in result.rows[0]:
            row_means = [fmean(answer[column] for answer in answers) for answers in answers_by_row]
            result.add_mean(metric, row_means, lower_is_better)
        else:
            result.add(metric, _mean_estimate([sample.estimate(metric) for sample in samples]), lower_is_better)
    if pass_metric:
        result.add_mean(pass_metric, [any(answer["correct"] for answer in answers) for answers in answers_by_row])
    return result


def _mean_estimate(estimates: list[intervals.Estimate]) -> intervals.Estimate:
    """Average the values, the bounds and the standard errors of several estimates from the same rows."""

    def mean_of(field: str) -> float | None:
        values = [getattr(estimate, field) for estimate in estimates]
        return None if None in values else fmean(values)

    value = fmean(estimate.value for estimate in estimates)
    return intervals.Estimate(value, estimates[0].rows, mean_of("low"), mean_of("high"), mean_of("stderr"))


def _read_rows(spec: GenerateEval, inputs: EvalInputs, key: str) -> Snapshot:
    """Read and tokenize the eval's rows: its `prompts`, or else its `data`, or else the job's validation rows."""
    if spec.prompts:
        all_prompts = _inline_prompts(spec.prompts, inputs, key)
    else:
        all_prompts = load_prompts(spec.data, inputs.data, inputs.tokenizer, f"{key}.data", spec.split)
    prompts = _apply_limit(all_prompts, spec)
    needs_columns = isinstance(spec.match, Function) or bool(spec.rewards)
    rows = []
    for prompt in prompts:
        columns = json.loads(json.dumps(prompt.row, default=str)) if needs_columns else {}
        rows.append((prompt.place, prompt.text, list(map(int, prompt.tokens)), prompt.answer, columns))
    snapshot: Snapshot = {"rows": rows, "labels": [], "longest_reply": _longest_reply(prompts, inputs.tokenizer)}
    snapshot["origins"] = [prompt.origin for prompt in prompts]
    if spec.match == "label":
        eval_labels = {prompt.answer.strip() for prompt in all_prompts if prompt.answer}
        training_labels = {answer.strip() for answer in training_answers(inputs.data, _ROWS_SEARCHED_FOR_LABELS)}
        snapshot["labels"] = _known_labels(eval_labels, training_labels)
        snapshot["label_warnings"] = _unshared_label_warnings(eval_labels, training_labels)
        conversations = [prompt.conversation and asdict(prompt.conversation) for prompt in prompts]
        snapshot["conversations"] = json.loads(json.dumps(conversations, default=str))
    return snapshot


def _inline_prompts(texts: Sequence[str], inputs: EvalInputs, key: str) -> list[Prompt]:
    """Turn the questions that the job file lists under `prompts` into prompts in the form of the training rows."""
    place = place_of(f"{key}.prompts", inputs.places)
    form = prompt_form(inputs.data, inputs.tokenizer)
    prompts = []
    for text in texts:
        tokens = prompt_tokens(form.apply([{"role": "user", "content": text}]), inputs.tokenizer)
        prompts.append(Prompt(tokens, text, None, place, {"prompt": text}, origin=RowOrigin.of_text(None, text)))
    return prompts


def _apply_limit(prompts: list[Prompt], spec: GenerateEval) -> list[Prompt]:
    """Return at most `spec.limit` prompts: the first of the eval's own, or validation rows at even intervals.

    Validation rows may be sorted by label, so their first few would not stand for the rest.
    """
    if spec.data or spec.prompts or not spec.limit or spec.limit >= len(prompts):
        return prompts[: spec.limit]
    return [prompts[index * len(prompts) // spec.limit] for index in range(spec.limit)]


def _longest_reply(prompts: Sequence[Prompt], tokenizer: PreTrainedTokenizerBase) -> int:
    """Return the number of tokens in the longest of the rows' own replies, with its reasoning."""
    replies = [prompt.reasoning + prompt.answer for prompt in prompts if prompt.answer and not prompt.is_text]
    return max((len(tokenizer.encode(reply, add_special_tokens=False, verbose=False)) for reply in replies), default=0)


def _unshared_label_warnings(eval_labels: set[str], training_labels: set[str]) -> list[str]:
    """Return a warning if no label of the eval's rows is a training row's, as when one side has numbers for names."""
    if not eval_labels or not 0 < len(training_labels) <= MAX_LABELS or share_a_label(eval_labels, training_labels):
        return []
    ours = quoted_names(sorted(eval_labels)[:_LABELS_SHOWN])
    theirs = quoted_names(sorted(training_labels)[:_LABELS_SHOWN])
    return [f"none of its labels, such as {ours}, is a training label, such as {theirs}. Spell them alike in both."]


def _known_labels(eval_labels: set[str], training_labels: set[str]) -> list[str]:
    """Return the answers of the eval's rows, together with those of the training rows unless they are too many."""
    all_labels = eval_labels | training_labels
    # Training data that mixes several tasks has answers that are not labels.
    return sorted(all_labels if len(all_labels) <= MAX_LABELS else eval_labels)


def _match_for(spec: GenerateEval, prompts: list[Prompt], labels: Sequence[str], key: str) -> Match:
    """Return the eval's match. With answers and no rewards, the default is `exact`, or under a schema `json`."""
    kind = spec.match
    if kind is None:
        has_answers = any(prompt.answer is not None for prompt in prompts)
        kind = "none"
        if has_answers and not spec.rewards:
            kind = "json" if spec.schema else "exact"
    if isinstance(kind, Function):
        return FunctionMatch(kind, [prompt.row for prompt in prompts], [prompt.place for prompt in prompts], key)
    if kind == "none":
        return Match()
    references = []
    for prompt in prompts:
        if prompt.answer is None:
            raise InputError(f"{prompt.place}: the row has no answer to compare with. Add one, or set {key}=none.")
        references.append(Reference(prompt.place, str(prompt.answer)))
    if kind == "label":
        return LabelMatch(references, key, labels)
    return matches.make_match(kind, references, key)
