"""The interface that `Sampler` replaces. It goes when its last caller has moved."""

from collections.abc import Sequence
from typing import Any, NamedTuple

import torch

from outlast.inference.local import make_sampler
from outlast.inference.responses import TextSampler
from outlast.inference.sampler import CompletionRequest, StopReason
from outlast.inference.sampler import context_limit as context_limit
from outlast.inference.sampling import GREEDY, Sampling


class Output(NamedTuple):
    text: str
    """Without the template's turn markers. Other special tokens stay, as an answer may be one."""
    finished: bool
    """Ended by a stop token or string, not by the limit on its length."""
    marked: str
    """With its turn markers, from which `ResponseParser.split` tells the reasoning."""
    tokens: list[int]
    """With the stop token."""
    entropy: float
    """Summed over them. 0 unless they were sampled."""


def generate(
    model: Any,
    tokenizer: Any,
    prompts: Sequence[list[int]],
    settings: dict[str, Any],
    batch_size: int | None = None,
    stop_strings: Sequence[str] = (),
    streamer: Any = None,
    *,
    sampling: Sampling = GREEDY,
    seeds: Sequence[Sequence[int]] = (),
    kernels: str = "auto",
    dtype: torch.dtype | None = None,
) -> list[Output]:
    options = dict(settings)
    limit = options.pop("max_new_tokens")
    eos = options.get("eos_token_id")
    stops = None if not eos else tuple(eos if isinstance(eos, list) else [eos])
    sampler = make_sampler(
        model, tokenizer, backend=kernels, dtype=dtype, batch_size=batch_size, generation_options=options
    )
    requests = [
        CompletionRequest(list(prompt), limit, sampling, tuple(seeds[n]) if seeds else None, stops, tuple(stop_strings))
        for n, prompt in enumerate(prompts)
    ]
    if streamer:
        streamer.put(torch.tensor(prompts[0]))
    completions = sampler.complete(requests, (lambda _, t: streamer.put(torch.tensor([t]))) if streamer else None)
    if streamer:
        streamer.end()
    text = TextSampler(sampler, tokenizer)
    outputs = []
    for request, it in zip(requests, completions, strict=True):
        response = text._response(request, it)
        marked = text._parser.markers.decode(it.tokens[:-1] if it.stop_reason == StopReason.STOP_TOKEN else it.tokens)
        outputs.append(Output(response.text, response.finished, marked, it.tokens, it.entropy))
    return outputs


def generate_within(
    model: Any,
    tokenizer: Any,
    prompts: Sequence[list[int]],
    limits: Sequence[int],
    seeds: Sequence[Sequence[int]] = (),
    **options: Any,
) -> list[Output]:
    """`generate`, where each prompt has its own limit on new tokens."""
    outputs: dict[int, Output] = {}
    for limit in dict.fromkeys(limits):
        numbers = [number for number, own in enumerate(limits) if own == limit]
        own_prompts = [prompts[number] for number in numbers]
        own_seeds = [seeds[number] for number in numbers] if seeds else []
        answered = generate(model, tokenizer, own_prompts, {"max_new_tokens": limit}, seeds=own_seeds, **options)
        outputs |= dict(zip(numbers, answered, strict=True))
    return [outputs[number] for number in range(len(prompts))]
