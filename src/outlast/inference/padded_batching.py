"""Generating with transformers' `generate`, in left-padded batches. This works for any model on any device."""

import math
from collections.abc import Mapping

import torch
from torch import Tensor
from transformers import GenerationConfig, LogitsProcessorList, PreTrainedModel

from outlast.devices.hardware import hardware_of
from outlast.inference.pending import PendingCompletion
from outlast.inference.sampling import ChosenToken, Sampling, choose_tokens, with_log_probs


def generate_padded(
    model: PreTrainedModel,
    completions: list[PendingCompletion],
    batch_size: int | None,
    generation_options: Mapping[str, object],
) -> None:
    """Generate tokens until all the completions have finished, batching prompts of similar length together.

    The completions must have the same limit, sampling and stop tokens. `generation_options` are further settings of
    transformers' `GenerationConfig`.
    """
    config = _generation_config(completions[0], generation_options)
    waiting = sorted(completions, key=lambda completion: -len(completion.request.prompt))
    while waiting:
        longest_length = len(waiting[0].request.prompt) + config.max_new_tokens
        count = batch_size or _default_batch_size(model.device, longest_length)
        if (config.num_beams or 1) > 1:
            _search_beams(model, waiting[:count], config)
        else:
            _generate_batch(model, waiting[:count], config)
        waiting = waiting[count:]


def _generation_config(completion: PendingCompletion, options: Mapping[str, object]) -> GenerationConfig:
    """Return a greedy config with a completion's limit and stop tokens, as changed by `options`."""
    stop_tokens = list(completion.stop_tokens)
    defaults = {
        "do_sample": False,
        "use_cache": True,
        "max_new_tokens": completion.request.max_new_tokens,
        "eos_token_id": stop_tokens or None,
        "pad_token_id": stop_tokens[0] if stop_tokens else 0,
    }
    return GenerationConfig(**{**defaults, **options})


def _default_batch_size(device: torch.device, sequence_length: int) -> int:
    """Return how many sequences of this length a batch on this device should have."""
    hardware = hardware_of(device)
    return max(1, min(hardware.generation_batch_rows, hardware.generation_batch_tokens // sequence_length))


def _left_padded(batch: list[PendingCompletion], pad_token: int, device: torch.device) -> tuple[Tensor, Tensor]:
    """Return the prompts of a batch, padded on the left to one width, and their attention mask."""
    prompts = [completion.request.prompt for completion in batch]
    width = max(map(len, prompts))
    input_ids = [[pad_token] * (width - len(prompt)) + prompt for prompt in prompts]
    attention_mask = [[0] * (width - len(prompt)) + [1] * len(prompt) for prompt in prompts]
    return torch.tensor(input_ids, device=device), torch.tensor(attention_mask, device=device)


def _generate_batch(model: PreTrainedModel, batch: list[PendingCompletion], config: GenerationConfig) -> None:
    """Run one batch through transformers, with hooks that fill in the completions token by token."""
    input_ids, attention_mask = _left_padded(batch, config.pad_token_id, model.device)
    hooks = _StepHooks(batch, batch[0].request.sampling)
    model.generate(
        input_ids,
        attention_mask=attention_mask,
        generation_config=config,
        logits_processor=LogitsProcessorList([hooks.process_logits]),
        stopping_criteria=[hooks.record_tokens],
    )


class _StepHooks:
    """The two functions that transformers calls at each step of a batch: before it chooses tokens, and after."""

    def __init__(self, batch: list[PendingCompletion], sampling: Sampling) -> None:
        self._batch = batch
        self._sampling = sampling
        self._logits = torch.empty(0)
        self._sampled: list[ChosenToken] = []

    def process_logits(self, input_ids: Tensor, logits: Tensor) -> Tensor:
        """Keep the step's logits. When sampling, choose each token here and leave transformers no other choice."""
        self._logits = logits
        if not self._sampling.temperature:
            return logits
        random_numbers = [completion.next_random_number() for completion in self._batch]
        self._sampled = choose_tokens(logits, self._sampling, random_numbers)
        tokens = torch.tensor([chosen.token for chosen in self._sampled], device=logits.device)
        return torch.full_like(logits, -torch.inf).scatter_(1, tokens[:, None], 0)

    def record_tokens(self, input_ids: Tensor, scores: Tensor | None = None, **_: object) -> Tensor:
        """Append each row's new token to its completion, and tell transformers which rows have finished."""
        chosen_tokens = self._sampled or with_log_probs(input_ids[:, -1].tolist(), self._logits)
        for completion, chosen in zip(self._batch, chosen_tokens, strict=True):
            if not completion.is_finished:
                completion.append(chosen)
        return torch.tensor([completion.is_finished for completion in self._batch], device=input_ids.device)


def _search_beams(model: PreTrainedModel, batch: list[PendingCompletion], config: GenerationConfig) -> None:
    """Fill in each completion with its best beam, which is known only at the end. Log-probabilities are NaN."""
    input_ids, attention_mask = _left_padded(batch, config.pad_token_id, model.device)
    sequences = model.generate(input_ids, attention_mask=attention_mask, generation_config=config)
    new_tokens = sequences[:, input_ids.shape[1] :].tolist()
    for completion, tokens in zip(batch, new_tokens, strict=True):
        for token in tokens:
            if not completion.is_finished:
                completion.append(ChosenToken(token, math.nan, 0.0))
