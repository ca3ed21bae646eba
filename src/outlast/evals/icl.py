"""The `icl` eval: one in-context-learning task, scored as llm-foundry does."""

import math
import re
import string
from typing import Any

import torch
from transformers import GenerationConfig

from outlast.errors import InputError
from outlast.evals.icl_rows import Row, fewshot_picks, preamble, questions, read_task, worked_answer
from outlast.evals.likelihood import Likelihood, Request, likelihoods
from outlast.evals.results import Inputs, Prepared, Scored, digest_of
from outlast.inference.generation import context_limit, generate
from outlast.job.settings.evals import IclEval, IclTask

_PUNCTUATION = str.maketrans(dict.fromkeys(string.punctuation + "‘’´", " "))
# llm-foundry's allowance for a chain of thought longer than any in the file.
_EXTRA_THOUGHT_TOKENS = 10


def prepare_icl(spec: IclEval, inputs: Inputs, key: str, kept: Any) -> Prepared:
    task = Task(spec, spec.limit, inputs.tokenizer, inputs.config, f"{key}.dataset_uri", kept)
    return task.prepared()


class Task:
    """A checked task, bound to a tokenizer. `key` is the job's setting that led to it."""

    def __init__(
        self,
        settings: IclTask,
        limit: int | None,
        tokenizer: Any,
        config: Any,
        key: str,
        kept: Any = None,
    ) -> None:
        self.settings, self.tokenizer = settings, tokenizer
        self.rows: list[Row] = kept or read_task(settings, key)
        self.scored_rows = self.rows[:limit]
        self.shots = list(dict.fromkeys(settings.num_fewshot))
        self.generates = settings.icl_task_type == "generation_task_with_answers"
        self.max_len = min(settings.max_seq_len or 2**31, context_limit(config))
        self.categories = sorted({row["category"] for row in self.scored_rows if "category" in row})
        self.generation = self._generation_settings(key) if self.generates else {}
        self.continuations = [] if self.generates else self._continuations()

    def prepared(self) -> Prepared:
        groups = ["", *(f"{category}/" for category in self.categories)]
        names = ["accuracy", "exact_match"] if self.generates else ["accuracy"]
        metrics = [f"{shots}-shot/{group}{name}" for shots in self.shots for group in groups for name in names]
        others = len(self.rows) - 1
        warnings = [f"{n}-shot prompts get the file's {others} other rows only." for n in self.shots if n > others]
        content: list[Any] = [row | {"place": ""} for row in self.rows]
        if self.generates:
            content.append(self.generation["max_new_tokens"])
        files = [self.settings.dataset_uri]
        return Prepared(metrics, digest_of(content), warnings, self.score, files, lambda: self.rows)

    def score(self, model: Any, kernels: str) -> Scored:
        scored = Scored()
        for shots in self.shots:
            scored.include(f"{shots}-shot", self._score_shots(model, kernels, shots))
        return scored

    def contexts(self, shots: int) -> list[list[list[int]]]:
        """For each scored row, the tokens of its prompt (of each option's, in a schema), not yet trimmed."""
        contexts = []
        picks = fewshot_picks(len(self.rows), shots, self.settings.fewshot_random_seed)
        for row, examples in zip(self.scored_rows, picks, strict=False):
            before = preamble(self.settings, [self.rows[index] for index in examples])
            start = self.tokenizer(before, verbose=False)["input_ids"]
            if len(start) > 1 and start[-1] == self.tokenizer.eos_token_id:
                start = start[:-1]
            # With nothing before it, a first token could not be predicted.
            encoded = self._encode(questions(self.settings, row, before))
            contexts.append([start + question or [self.tokenizer.eos_token_id] for question in encoded])
        return contexts

    def _encode(self, texts: list[str]) -> list[list[int]]:
        return self.tokenizer(texts, add_special_tokens=False, verbose=False)["input_ids"]

    def _continuations(self) -> list[list[list[int]]]:
        space = " " if len(self._encode([" a"])[0]) == 1 else ""
        encoded = []
        for row in self.scored_rows:
            texts = row.get("choices") or [row["continuation"]]
            encoded.append(self._encode([text if text.startswith(" ") else space + text for text in texts]))
            for tokens in encoded[-1]:
                if not 0 < len(tokens) < self.max_len:
                    raise InputError(
                        f"{row['place']}: an answer has {len(tokens)} tokens, and must have 1 to {self.max_len - 1} "
                        "to fit max_seq_len and the model. Fix or remove the row."
                    )
        return encoded

    def _length_limit(self) -> int:
        """llm-foundry's: it counts each alias after the row's chain of thought, and special tokens."""
        texts = [
            worked_answer(self.settings, row | {"answer": answer})
            for row in self.rows
            for answer in (row["answer"], *(row.get("aliases", ())))
        ]
        longest = max(map(len, self.tokenizer(texts, verbose=False)["input_ids"]))
        return longest + _EXTRA_THOUGHT_TOKENS * bool(self.settings.cot_delimiter)

    def _generation_settings(self, key: str) -> dict[str, Any]:
        given = self.settings.generation_kwargs
        if unknown := sorted(given.keys() - vars(GenerationConfig()).keys()):
            raise InputError(f"generation_kwargs.{unknown[0]} is not a setting of GenerationConfig. Remove it.", key)
        settings = {"max_new_tokens": self._length_limit()} | given
        try:
            if settings.get("num_return_sequences", 1) != 1:
                raise ValueError("one output a row is scored, so num_return_sequences must be 1")
            if GenerationConfig(**settings).max_new_tokens >= self.max_len:
                raise ValueError(f"max_new_tokens is {settings['max_new_tokens']}, and must be under {self.max_len}")
        except (ValueError, TypeError) as error:
            raise InputError(f"{str(error).rstrip('.')}. Change it in generation_kwargs.", key) from None
        return settings

    def _score_shots(self, model: Any, kernels: str, shots: int) -> Scored:
        contexts = self.contexts(shots)
        results, trimmed = (
            self._generated(model, contexts) if self.generates else self._compared(model, kernels, contexts)
        )
        scored = Scored()
        for number, (row, result) in enumerate(zip(self.scored_rows, results, strict=True)):
            # In a schema the options are the contexts, and the continuation is all that they share.
            question = row.get("query", row.get("context", f"... {row.get('continuation')}"))
            category = {"category": row["category"]} if self.categories else {}
            scored.rows.append({"id": str(number), "input": question, **result, **category})
        for category_name in [None, *self.categories]:
            rows = [row for row in scored.rows if category_name in (None, row.get("category"))]
            group = "" if category_name is None else f"{category_name}/"
            scored.add_mean(f"{group}accuracy", [row["correct"] for row in rows])
            if self.generates:
                scored.add_mean(f"{group}exact_match", [row["exact_match"] for row in rows])
        if trimmed:
            scored.notes.append(f"{trimmed} of {len(contexts)} prompts lost their start to fit {self.max_len} tokens.")
        return scored

    def _compared(self, model: Any, kernels: str, contexts: list[list[list[int]]]) -> tuple[list[Row], int]:
        requests, trimmed = [], 0
        for options, continuations in zip(contexts, self.continuations, strict=True):
            pairs = [(context, tuple(rest)) for context in map(tuple, options) for rest in continuations]
            trimmed += any(len(context) + len(rest) > self.max_len for context, rest in pairs)
            requests.append([Request(context[len(rest) - self.max_len :], rest) for context, rest in pairs])
        found = likelihoods(model, kernels, requests, self.settings.batch_size)
        return [self._verdict(*each) for each in zip(self.scored_rows, requests, found, strict=True)], trimmed

    def _verdict(self, row: Row, requests: list[Request], found: list[Likelihood]) -> Row:
        losses = [-each.log_prob / len(request.continuation) for request, each in zip(requests, found, strict=True)]
        finite = all(map(math.isfinite, losses))
        if self.settings.icl_task_type == "language_modeling":
            prediction, answer = self.tokenizer.decode(found[0].greedy), row["continuation"]
            correct = found[0].greedy == requests[0].continuation
        else:
            options, best = row.get("choices") or row["context_options"], losses.index(min(losses))
            prediction, answer, correct = options[best], options[row["gold"]], best == row["gold"]
        stored = losses if finite else None
        return {"prediction": prediction, "answer": answer, "correct": correct and finite, "losses": stored}

    def _generated(self, model: Any, contexts: list[list[list[int]]]) -> tuple[list[Row], int]:
        task, room = self.settings, self.max_len - self.generation["max_new_tokens"]
        prompts = [context[-room:] for (context,) in contexts]
        torch.manual_seed(task.fewshot_random_seed)  # generation_kwargs may ask for sampling
        stops = task.early_stopping_criteria
        outputs = generate(model, self.tokenizer, prompts, self.generation, task.batch_size, stops)
        results = [judge_output(task, row, output.text) for row, output in zip(self.scored_rows, outputs, strict=True)]
        return results, sum(len(context) > room for (context,) in contexts)


def judge_output(task: IclTask, row: Row, output: str) -> Row:
    final = output.rpartition(task.cot_delimiter)[2] if task.cot_delimiter else output
    clean = _normalized if task.do_normalization else str.strip
    said, answers = clean(final), tuple(map(clean, [row["answer"], *row.get("aliases", [])]))
    verdicts = {"correct": said.startswith(answers), "exact_match": said in answers}
    return {"prediction": final.strip(), "answer": row["answer"], **verdicts, "output": output}


def _normalized(text: str) -> str:
    return " ".join(re.sub(r"\b(a|an|the)\b", " ", text.lower().translate(_PUNCTUATION)).split())
