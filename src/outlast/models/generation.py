"""Batched generation with a KV cache."""

from collections.abc import Sequence
from typing import Any, NamedTuple

import torch
from transformers import GenerationConfig

from outlast.models.replies import stop_token_ids

_BATCH_ROWS = 16
_BATCH_TOKENS = 16384


class Output(NamedTuple):
    text: str
    finished: bool
    """Ended by a stop token or string, not by the limit on its length."""
    marked: str
    """With its special tokens, from which `Replies.split` tells the reasoning."""


def context_limit(config: Any) -> int:
    """The most tokens that the model takes."""
    return getattr(config.get_text_config(), "max_position_embeddings", None) or 2**31


def generate(
    model: Any,
    tokenizer: Any,
    prompts: Sequence[list[int]],
    settings: dict[str, Any],
    batch_size: int | None = None,
    stop_strings: Sequence[str] = (),
    streamer: Any = None,
) -> list[Output]:
    """Continue each prompt; greedily, unless `settings` (of a GenerationConfig, with max_new_tokens) says otherwise."""
    stops = stop_token_ids(tokenizer)
    defaults = {"do_sample": False, "use_cache": True, "eos_token_id": stops, "pad_token_id": stops[0]}
    config = GenerationConfig(**defaults | settings)
    stops = config.eos_token_id if isinstance(config.eos_token_id, list) else [config.eos_token_id]
    todo = sorted(range(len(prompts)), key=lambda index: -len(prompts[index]))
    outputs = {}
    # What a config leaves unset is taken from the model's own, which may hold a repetition penalty.
    own, model.generation_config = model.generation_config, GenerationConfig()
    try:
        while todo:
            width = len(prompts[todo[0]])
            count = batch_size or max(1, min(_BATCH_ROWS, _BATCH_TOKENS // (width + config.max_new_tokens)))
            batch, todo = todo[:count], todo[count:]
            gaps = [width - len(prompts[index]) for index in batch]
            tokens = [[config.pad_token_id] * gap + prompts[index] for gap, index in zip(gaps, batch, strict=True)]
            continued = model.generate(
                torch.tensor(tokens, device=model.device),
                attention_mask=torch.tensor([[0] * gap + [1] * (width - gap) for gap in gaps], device=model.device),
                generation_config=config,
                stopping_criteria=[_stop_at(stop_strings, tokenizer, width)] if stop_strings else None,
                streamer=streamer,
            )
            for index, new in zip(batch, continued[:, width:].tolist(), strict=True):
                outputs[index] = _output(new, tokenizer, stops, stop_strings)
    finally:
        model.generation_config = own
    return [outputs[index] for index in range(len(prompts))]


def _stop_at(strings: Sequence[str], tokenizer: Any, start: int) -> Any:
    # transformers' own `stop_strings` also matches a string that begins in the prompt.
    def done(tokens: torch.Tensor, scores: Any, **_: Any) -> torch.Tensor:
        texts = tokenizer.batch_decode(tokens[:, start:], skip_special_tokens=True)
        return torch.tensor([any(string in text for string in strings) for text in texts], device=tokens.device)

    return done


def _output(tokens: list[int], tokenizer: Any, stops: list[int], stop_strings: Sequence[str]) -> Output:
    length = next((index for index, token in enumerate(tokens) if token in stops), len(tokens))
    text = tokenizer.decode(tokens[:length], skip_special_tokens=True)
    end = min((text.index(string) for string in stop_strings if string in text), default=len(text))
    return Output(text[:end], length < len(tokens) or end < len(text), tokenizer.decode(tokens[:length]))
