"""Generating with transformers' `generate`, in left-padded batches. This works for any model on any device."""

from collections.abc import Mapping

import torch
from torch import Tensor
from transformers import GenerationConfig, LogitsProcessorList, PreTrainedModel

from outlast.devices.transfers import to_device
from outlast.inference.pending import PendingCompletion
from outlast.inference.sampling import BatchTokens, ChosenToken, read_greedy_tokens, sample_tokens


def generate_padded(
    model: PreTrainedModel, batch: list[PendingCompletion], generation_options: Mapping[str, object]
) -> None:
    """Generate tokens for one batch of completions until all have finished.

    Their requests may differ only in prompt, seed and stop strings. `generation_options` are further settings of
    transformers' `GenerationConfig`.
    """
    config = _generation_config(batch[0], generation_options)
    if (config.num_beams or 1) > 1:
        _search_beams(model, batch, config)
    else:
        _generate_batch(model, batch, config)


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
    hooks = _StepHooks(batch)
    model.generate(
        input_ids,
        attention_mask=attention_mask,
        generation_config=config,
        logits_processor=LogitsProcessorList([hooks.process_logits]),
        stopping_criteria=[hooks.record_tokens],
    )


class _StepHooks:
    """The two functions that transformers calls at each step of a batch: before it chooses tokens, and after."""

    def __init__(self, batch: list[PendingCompletion]) -> None:
        self._batch = batch
        self._request = batch[0].request
        self._sampled: BatchTokens | None = None
        self._greedy_logits: Tensor | None = None

    def process_logits(self, input_ids: Tensor, logits: Tensor) -> Tensor:
        """When sampling, choose each token here, on the device, and leave transformers no other choice."""
        if not self._request.sampling.temperature:
            self._greedy_logits = logits if self._request.with_log_probs else None
            return logits
        random_numbers = [completion.next_random_number() for completion in self._batch]
        self._sampled = sample_tokens(logits, self._request.sampling, random_numbers)
        return torch.full_like(logits, -torch.inf).scatter_(1, self._sampled.tokens[:, None], 0)

    def record_tokens(self, input_ids: Tensor, scores: Tensor | None = None, **_: object) -> Tensor:
        """Append each row's new token to its completion, and tell transformers which rows have finished."""
        if self._sampled:
            chosen_tokens = self._sampled.read()
        else:
            chosen_tokens = read_greedy_tokens(input_ids[:, -1], self._greedy_logits)
        for completion, chosen in zip(self._batch, chosen_tokens, strict=True):
            if not completion.is_finished:
                completion.append(chosen)
        return to_device(torch.tensor([completion.is_finished for completion in self._batch]), input_ids.device)


def _search_beams(model: PreTrainedModel, batch: list[PendingCompletion], config: GenerationConfig) -> None:
    """Fill in each completion with its best beam, which is known only at the end."""
    input_ids, attention_mask = _left_padded(batch, config.pad_token_id, model.device)
    sequences = model.generate(input_ids, attention_mask=attention_mask, generation_config=config)
    new_tokens = sequences[:, input_ids.shape[1] :].tolist()
    for completion, tokens in zip(batch, new_tokens, strict=True):
        for token in tokens:
            if not completion.is_finished:
                completion.append(ChosenToken(token))
