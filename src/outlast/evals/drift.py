"""The `drift` eval: how far a model has moved from its start, on questions that have nothing to do with its task.

The starting model answers some general questions, and its likeliest tokens at each place of those answers are cached.
The scored model then only reads the same answers. So the two models are never in memory together.
"""

from importlib.metadata import version
from typing import TypedDict

import numpy as np
import torch
from torch import Tensor
from transformers import PreTrainedModel

from outlast import __version__
from outlast.data.prompting.prompts import prompt_tokens
from outlast.devices.base import Device
from outlast.errors import InputError
from outlast.evals.base import EvalInputs, PreparedEval, digest_of
from outlast.evals.drift_prompts import QUESTIONS
from outlast.evals.likelihood import precision_of
from outlast.grading.results import EvalResult
from outlast.inference.local import make_sampler
from outlast.inference.responses import Response, TextSampler
from outlast.inference.sampler import CompletionRequest, context_limit
from outlast.job.settings.evals import DriftEval
from outlast.kernels.backends import backend_for_scoring
from outlast.kernels.forward import Forward
from outlast.models.chat.tokenizer import load_tokenizer
from outlast.models.hub.files import model_digest
from outlast.models.loading.loader import load_model
from outlast.models.sample import Sample
from outlast.stats.intervals import ratio, share_of_parts
from outlast.storage import cache
from outlast.storage.records import Json

_ANSWER_TOKENS = 32
_KEPT_TOKENS = 20
"""How many of the starting model's likeliest tokens are kept at each place. All the others count as one token."""
_SHOWN_ANSWERS = 4
_CACHE_FOLDER = "drift"


class _StartingAnswer(TypedDict):
    """The starting model's answer to one question, as JSON."""

    text: str
    tokens: list[int]
    likeliest: list[list[int]]
    """For each token of the answer, the tokens that were likeliest in its place, the very likeliest first."""
    log_probs: list[list[float]]
    """The log-probabilities of the tokens in `likeliest`, each list followed by that of all the other tokens."""


class PreparedDrift(PreparedEval):
    """A `drift` eval with its questions tokenized."""

    metrics = ["kl", "same_token"]
    modes = {"kl": "min", "same_token": "max"}
    files = []

    def __init__(self, spec: DriftEval, inputs: EvalInputs, key: str, snapshot: None) -> None:
        if not inputs.model.pretrained:
            raise InputError(f"{key} compares a model with its pretrained start, and there is none. Remove it.", key)
        self._batch_size = spec.batch_size
        self._start = inputs.model
        # The job's system prompt and template belong to its task, and would hide what the model can do apart from it.
        self._tokenizer = load_tokenizer(inputs.model.changed(system=None, chat_template=None))
        if self._tokenizer.get_vocab() != inputs.tokenizer.get_vocab():
            raise InputError(f"{key}: the model has another tokenizer than {self._start.pretrained}. Remove it.", key)
        self._questions = list(spec.prompts or QUESTIONS)[: spec.limit]
        context = context_limit(inputs.config)
        self._answer_tokens = min(_ANSWER_TOKENS, context // 2)
        # Only a toy's context is too short for these prompts, and both models read the same rest of one.
        self._prompts = [self._prompt(question)[self._answer_tokens - context :] for question in self._questions]
        self.digest = digest_of([self._questions, self._answer_tokens, _KEPT_TOKENS])
        self._starting_answers: list[_StartingAnswer] = []

    def before_loading(self, precision: str, device: Device) -> None:
        """Read the starting model's answers from the cache, or else load that model and have it answer."""
        start = self._start
        settings = start.model_dump(mode="json", include={"quantize", "add_tokens", "text_only", "kernels", "seed"})
        model = [model_digest(str(start.pretrained), start.revision), settings]
        machine = [precision, torch.device(device).type, torch.__version__, version("transformers"), __version__]
        name = cache.hash_values(model, machine, self._prompts, self.digest)
        self._starting_answers = cache.load_json(_CACHE_FOLDER, name)
        if not self._starting_answers:
            self._starting_answers = self._answers_of(load_model(start, self._tokenizer, None, precision, device))
            cache.save_json(_CACHE_FOLDER, name, self._starting_answers)

    @torch.no_grad()
    def score(self, model: PreTrainedModel, backend: str) -> EvalResult:
        result = EvalResult()
        forward = Forward(model, precision_of(model), backend)
        divergences = []
        same_counts = []
        for index, (prompt, answer) in enumerate(zip(self._prompts, self._starting_answers, strict=True)):
            log_probs = _log_probs_along(forward, prompt, answer["tokens"])
            likeliest = torch.tensor(answer["likeliest"], device=log_probs.device)
            divergences.append(_summed_kl(torch.tensor(answer["log_probs"]), _merge_the_rest(log_probs, likeliest)))
            same_counts.append(int((log_probs.argmax(-1) == likeliest[:, 0]).sum()))
            result.rows.append(self._row(index, divergences[-1], same_counts[-1]))
        for row, response in zip(result.rows, self._respond(model, backend, _SHOWN_ANSWERS), strict=False):
            row["prediction"] = response.text
        lengths = [row["weight"] for row in result.rows]
        result.add("kl", ratio(divergences, lengths), lower_is_better=True)
        result.add("same_token", share_of_parts(same_counts, lengths))
        return result

    def _prompt(self, question: str) -> list[int]:
        """Return a question as a chat, or as plain text for a model that came without a chat template."""
        if self._tokenizer.own_chat_template:
            return list(map(int, prompt_tokens([{"role": "user", "content": question}], self._tokenizer)))
        return list(self._tokenizer.encode(f"Question: {question}\nAnswer:", verbose=False))

    def _respond(self, model: PreTrainedModel, backend: str, count: int) -> list[Response]:
        """Return the start of a model's greedy answer to each of the first `count` questions."""
        sampler = make_sampler(model, self._tokenizer, backend=backend, batch_size=self._batch_size)
        requests = [CompletionRequest(prompt, self._answer_tokens) for prompt in self._prompts[:count]]
        return TextSampler(sampler, self._tokenizer).respond(requests)

    @torch.no_grad()
    def _answers_of(self, start: PreTrainedModel) -> list[_StartingAnswer]:
        backend = backend_for_scoring(start, self._start)
        responses = self._respond(start, backend, len(self._prompts))
        forward = Forward(start, precision_of(start), backend)
        answers = []
        for prompt, response in zip(self._prompts, responses, strict=True):
            tokens = response.completion.tokens
            log_probs = _log_probs_along(forward, prompt, tokens)
            # The sort is stable, so that of tokens which tie, the first is the one that `argmax` gives.
            likeliest = log_probs.argsort(dim=-1, descending=True, stable=True)[:, :_KEPT_TOKENS]
            kept = _merge_the_rest(log_probs, likeliest).tolist()
            answers.append(
                _StartingAnswer(text=response.text, tokens=tokens, likeliest=likeliest.tolist(), log_probs=kept)
            )
        return answers

    def _row(self, index: int, divergence: float, same_count: int) -> Json:
        answer = self._starting_answers[index]
        length = len(answer["tokens"])
        return {
            "id": str(index),
            "input": self._questions[index],
            "before": answer["text"],
            "weight": length,
            "kl": divergence / length,
            "same_token": same_count / length,
        }


def _log_probs_along(forward: Forward, prompt: list[int], answer: list[int]) -> Tensor:
    """Return a model's log-probability of every token of its vocabulary, in the place of each token of `answer`."""
    tokens = np.array(prompt + answer)
    sample = Sample(tokens, np.arange(len(tokens)) >= len(prompt))
    return forward.logits(forward.hidden_states([sample])).log_softmax(-1)


def _merge_the_rest(log_probs: Tensor, kept_tokens: Tensor) -> Tensor:
    """Return each row's log-probabilities of its `kept_tokens`, followed by that of all its other tokens together."""
    rest = log_probs.scatter(-1, kept_tokens, -torch.inf).logsumexp(-1, keepdim=True)
    return torch.cat([log_probs.gather(-1, kept_tokens), rest], dim=-1).cpu()


def _summed_kl(start: Tensor, now: Tensor) -> float:
    """Return the sum over rows of KL(start || now), from log-probabilities. Rounding cannot make it negative."""
    return float((start.exp() * (start - now)).sum().clamp(min=0))
