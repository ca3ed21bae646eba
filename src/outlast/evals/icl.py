"""The `icl` eval: one in-context-learning task, scored as llm-foundry scores it."""

import math
import re
import string
from abc import abstractmethod
from typing import Any

import torch
from transformers import GenerationConfig, PretrainedConfig, PreTrainedModel, PreTrainedTokenizerBase

from outlast.errors import InputError
from outlast.evals.base import EvalInputs, PreparedEval, digest_of
from outlast.evals.icl_rows import (
    TaskRow,
    fewshot_indices,
    fewshot_preamble,
    options_of,
    question_texts,
    read_task_rows,
    worked_answer,
)
from outlast.evals.likelihood import Likelihood, LikelihoodRequest, likelihoods
from outlast.grading.results import EvalResult
from outlast.inference.local import make_sampler
from outlast.inference.responses import TextSampler
from outlast.inference.sampler import CompletionRequest, context_limit
from outlast.job.settings.evals import IclEval, IclTask
from outlast.storage.records import Json

_PUNCTUATION_TO_SPACES = str.maketrans(dict.fromkeys(string.punctuation + "‘’´", " "))
# llm-foundry's allowance for a chain of thought longer than any in the file.
_EXTRA_THOUGHT_TOKENS = 10

RowContexts = list[list[int]]
"""The tokens of a row's prompt. A schema has one prompt for each of its options, and any other row has one."""


def prepare_icl(spec: IclEval, inputs: EvalInputs, key: str, snapshot: list[TaskRow] | None) -> "PreparedTask":
    return prepare_task(spec, spec.limit, inputs.tokenizer, inputs.config, f"{key}.dataset_uri", snapshot)


def prepare_task(
    settings: IclTask,
    limit: int | None,
    tokenizer: PreTrainedTokenizerBase,
    config: PretrainedConfig,
    key: str,
    snapshot: list[TaskRow] | None = None,
) -> "PreparedTask":
    """Read and check a task, of which the first `limit` rows are scored. `key` is the job's setting that led to it."""
    rows = snapshot or read_task_rows(settings, key)
    max_length = min(settings.max_seq_len or 2**31, context_limit(config))
    if settings.icl_task_type == "generation_task_with_answers":
        return GenerationTask(settings, rows, limit, tokenizer, max_length, key)
    return LikelihoodTask(settings, rows, limit, tokenizer, max_length)


class PreparedTask(PreparedEval):
    """What all task types share: few-shot prompts, and metrics for each number of shots and each category of rows."""

    metric_columns = {"accuracy": "correct"}
    """Each metric that the task reports, and the field of a row's verdict that it is the mean of."""

    def __init__(
        self,
        settings: IclTask,
        rows: list[TaskRow],
        limit: int | None,
        tokenizer: PreTrainedTokenizerBase,
        max_length: int,
    ) -> None:
        self.settings = settings
        self.rows = rows
        self.scored_rows = rows[:limit]
        self._tokenizer = tokenizer
        self._max_length = max_length
        self._shot_counts = list(dict.fromkeys(settings.num_fewshot))
        self._categories = sorted({row["category"] for row in self.scored_rows if "category" in row})

        self.files = [settings.dataset_uri]
        self.metrics = []
        for shots in self._shot_counts:
            prefixes = [f"{shots}-shot/", *(f"{shots}-shot/{category}/" for category in self._categories)]
            self.metrics += [prefix + name for prefix in prefixes for name in self.metric_columns]
        other_rows = len(rows) - 1
        self.warnings = [
            f"{shots}-shot prompts get the file's {other_rows} other rows only."
            for shots in self._shot_counts
            if shots > other_rows
        ]

    def snapshot(self) -> list[TaskRow]:
        return self.rows

    def score(self, model: PreTrainedModel, backend: str) -> EvalResult:
        result = EvalResult()
        for shots in self._shot_counts:
            result.include(f"{shots}-shot", self._score_with_shots(model, backend, shots))
        return result

    def contexts(self, shots: int) -> list[RowContexts]:
        """Return the prompt tokens of each scored row, with `shots` examples, before any trimming to the model's limit.

        The preamble gets the tokenizer's special tokens, except for a final EOS. The row's own question gets none.
        """
        eos = self._tokenizer.eos_token_id
        contexts = []
        examples_by_row = fewshot_indices(len(self.rows), shots, self.settings.fewshot_random_seed)
        for row, examples in zip(self.scored_rows, examples_by_row, strict=False):
            preamble = fewshot_preamble(self.settings, [self.rows[index] for index in examples])
            preamble_tokens = self._tokenizer(preamble, verbose=False)["input_ids"]
            if len(preamble_tokens) > 1 and preamble_tokens[-1] == eos:
                preamble_tokens = preamble_tokens[:-1]
            questions = self._encode(question_texts(self.settings, row, preamble))
            # An empty prompt becomes EOS, because a first token cannot be predicted from nothing.
            contexts.append([(preamble_tokens + question) or [eos] for question in questions])
        return contexts

    @abstractmethod
    def _judge_rows(self, model: PreTrainedModel, backend: str, contexts: list[RowContexts]) -> tuple[list[Json], int]:
        """Return the verdict on each scored row, and the number of rows whose prompts were trimmed to fit."""

    def _score_with_shots(self, model: PreTrainedModel, backend: str, shots: int) -> EvalResult:
        """Score the task with this many examples in each prompt, over all its rows and for each category."""
        verdicts, trimmed_count = self._judge_rows(model, backend, self.contexts(shots))
        result = EvalResult()
        for index, (row, verdict) in enumerate(zip(self.scored_rows, verdicts, strict=True)):
            result_row = {"id": str(index), "input": _displayed_question(row), **verdict}
            if self._categories:
                result_row["category"] = row["category"]
            result.rows.append(result_row)
        rows_by_prefix = {"": result.rows}
        for category in self._categories:
            rows_by_prefix[f"{category}/"] = [row for row in result.rows if row["category"] == category]
        for prefix, rows in rows_by_prefix.items():
            for metric, column in self.metric_columns.items():
                result.add_mean(prefix + metric, [row[column] for row in rows])
        if trimmed_count:
            result.notes.append(
                f"{trimmed_count} of {len(verdicts)} prompts lost their start to fit {self._max_length} tokens."
            )
        return result

    def _encode(self, texts: list[str]) -> list[list[int]]:
        return self._tokenizer(texts, add_special_tokens=False, verbose=False)["input_ids"]

    def _rows_without_places(self) -> list[TaskRow]:
        """Return the rows as they are hashed. Their places are blanked, so that moving the file changes no hash."""
        return [row | {"place": ""} for row in self.rows]


def _displayed_question(row: TaskRow) -> str:
    """Return the text that stands for a row in the results. A schema's options share only their continuation."""
    if "query" in row:
        return row["query"]
    if "context" in row:
        return row["context"]
    return f"... {row['continuation']}"


class LikelihoodTask(PreparedTask):
    """A `language_modeling`, `multiple_choice` or `schema` task, judged by how likely the model finds given texts."""

    def __init__(
        self,
        settings: IclTask,
        rows: list[TaskRow],
        limit: int | None,
        tokenizer: PreTrainedTokenizerBase,
        max_length: int,
    ) -> None:
        super().__init__(settings, rows, limit, tokenizer, max_length)
        self.continuations = self._encode_continuations()
        self.digest = digest_of(self._rows_without_places())

    def _encode_continuations(self) -> list[list[list[int]]]:
        """Return the tokens of each scored row's continuations. Raises InputError for one that is empty or too long."""
        # A continuation gets a leading space if the tokenizer joins a space to the word after it.
        space = " " if len(self._encode([" a"])[0]) == 1 else ""
        continuations_by_row = []
        for row in self.scored_rows:
            texts = row.get("choices") or [row["continuation"]]
            continuations = self._encode([text if text.startswith(" ") else space + text for text in texts])
            for tokens in continuations:
                if not 0 < len(tokens) < self._max_length:
                    raise InputError(
                        f"{row['place']}: an answer has {len(tokens)} tokens, and must have 1 to "
                        f"{self._max_length - 1} to fit max_seq_len and the model. Fix or remove the row."
                    )
            continuations_by_row.append(continuations)
        return continuations_by_row

    def _judge_rows(self, model: PreTrainedModel, backend: str, contexts: list[RowContexts]) -> tuple[list[Json], int]:
        requests_by_row = []
        trimmed_count = 0
        for row_contexts, continuations in zip(contexts, self.continuations, strict=True):
            requests = [
                LikelihoodRequest(tuple(context), tuple(continuation))
                for context in row_contexts
                for continuation in continuations
            ]
            fitted_requests = [request.trimmed_to(self._max_length) for request in requests]
            if fitted_requests != requests:
                trimmed_count += 1
            requests_by_row.append(fitted_requests)
        scores_by_row = likelihoods(model, backend, requests_by_row, self.settings.batch_size)
        verdicts = [
            self._verdict(row, requests, scores)
            for row, requests, scores in zip(self.scored_rows, requests_by_row, scores_by_row, strict=True)
        ]
        return verdicts, trimmed_count

    def _verdict(self, row: TaskRow, requests: list[LikelihoodRequest], scores: list[Likelihood]) -> Json:
        """Judge one row from the likelihood of each of its continuations.

        In language modeling, every token of the continuation must be the model's likeliest. Otherwise the right option
        must have the lowest loss per token, and the first option wins a tie. A loss that is not finite fails the row.
        """
        losses = [-score.log_prob / len(request.continuation) for request, score in zip(requests, scores, strict=True)]
        if self.settings.icl_task_type == "language_modeling":
            prediction = self._tokenizer.decode(scores[0].greedy_tokens)
            answer = row["continuation"]
            correct = scores[0].greedy_tokens == requests[0].continuation
        else:
            best = losses.index(min(losses))
            prediction = options_of(row)[best]
            answer = options_of(row)[row["gold"]]
            correct = best == row["gold"]
        if not all(map(math.isfinite, losses)):
            return {"prediction": prediction, "answer": answer, "correct": False, "losses": None}
        return {"prediction": prediction, "answer": answer, "correct": correct, "losses": losses}


class GenerationTask(PreparedTask):
    """A `generation_task_with_answers` task, in which the model writes an answer that is compared with the row's."""

    metric_columns = {"accuracy": "correct", "exact_match": "exact_match"}

    def __init__(
        self,
        settings: IclTask,
        rows: list[TaskRow],
        limit: int | None,
        tokenizer: PreTrainedTokenizerBase,
        max_length: int,
        key: str,
    ) -> None:
        super().__init__(settings, rows, limit, tokenizer, max_length)
        self._generation_options = {"max_new_tokens": self._default_max_new_tokens()} | settings.generation_kwargs
        _check_generation_options(self._generation_options, max_length, key)
        self.max_new_tokens: int = self._generation_options.pop("max_new_tokens")
        self.digest = digest_of([*self._rows_without_places(), self.max_new_tokens])

    def _default_max_new_tokens(self) -> int:
        """Return llm-foundry's limit on an output: the length of the longest worked answer in the file.

        Each alias counts as an answer, after the row's chain of thought, and special tokens count too.
        """
        texts = []
        for row in self.rows:
            for answer in (row["answer"], *row.get("aliases", ())):
                texts.append(worked_answer(self.settings, row | {"answer": answer}))
        longest = max(map(len, self._tokenizer(texts, verbose=False)["input_ids"]))
        return longest + _EXTRA_THOUGHT_TOKENS if self.settings.cot_delimiter else longest

    def _judge_rows(self, model: PreTrainedModel, backend: str, contexts: list[RowContexts]) -> tuple[list[Json], int]:
        settings = self.settings
        max_prompt_length = self._max_length - self.max_new_tokens
        prompts = [prompt for (prompt,) in contexts]
        requests = [
            CompletionRequest(
                prompt[-max_prompt_length:],
                self.max_new_tokens,
                stop_tokens=self._stop_tokens(),
                stop_strings=tuple(settings.early_stopping_criteria),
            )
            for prompt in prompts
        ]
        sampler = make_sampler(
            model, self._tokenizer, batch_size=settings.batch_size, generation_options=self._generation_options
        )
        torch.manual_seed(settings.fewshot_random_seed)  # generation_kwargs may ask transformers to sample
        responses = TextSampler(sampler, self._tokenizer).respond(requests)
        verdicts = [
            judge_output(settings, row, response.text)
            for row, response in zip(self.scored_rows, responses, strict=True)
        ]
        trimmed_count = sum(len(prompt) > max_prompt_length for prompt in prompts)
        return verdicts, trimmed_count

    def _stop_tokens(self) -> tuple[int, ...] | None:
        """Return the `eos_token_id` of the task's `generation_kwargs` as a tuple, or None to use the template's."""
        eos = self._generation_options.get("eos_token_id")
        if not eos:
            return None
        return tuple(eos) if isinstance(eos, list) else (eos,)


def _check_generation_options(options: dict[str, Any], max_length: int, key: str) -> None:
    """Raise InputError unless `options` make a `GenerationConfig` with one output and room left for a prompt."""
    unknown = sorted(options.keys() - vars(GenerationConfig()).keys())
    if unknown:
        raise InputError(f"generation_kwargs.{unknown[0]} is not a setting of GenerationConfig. Remove it.", key)
    try:
        if options.get("num_return_sequences", 1) != 1:
            raise ValueError("one output a row is scored, so num_return_sequences must be 1")
        if GenerationConfig(**options).max_new_tokens >= max_length:
            raise ValueError(f"max_new_tokens is {options['max_new_tokens']}, and must be under {max_length}")
    except (ValueError, TypeError) as error:
        raise InputError(f"{str(error).rstrip('.')}. Change it in generation_kwargs.", key) from None


def judge_output(task: IclTask, row: TaskRow, output: str) -> Json:
    """Compare a generated output, after any chain of thought, with a row's answer and aliases.

    The verdict is `correct` if the output begins with one of them, as in llm-foundry, and `exact_match` if it is one.
    """
    final_answer = output.rpartition(task.cot_delimiter)[2] if task.cot_delimiter else output
    normalize = _normalize_answer if task.do_normalization else str.strip
    prediction = normalize(final_answer)
    accepted = tuple(map(normalize, [row["answer"], *row.get("aliases", [])]))
    return {
        "prediction": final_answer.strip(),
        "answer": row["answer"],
        "correct": prediction.startswith(accepted),
        "exact_match": prediction in accepted,
        "output": output,
    }


def _normalize_answer(text: str) -> str:
    """Return the text in lower case, without punctuation, English articles or repeated spaces."""
    text = text.lower().translate(_PUNCTUATION_TO_SPACES)
    text = re.sub(r"\b(a|an|the)\b", " ", text)
    return " ".join(text.split())
