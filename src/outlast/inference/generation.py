"""Generating, for evals, `predict`, `chat` and rollouts: with our decoder where it fits, or with transformers'."""

from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from typing import Any, NamedTuple

import numpy as np
import torch
from transformers import GenerationConfig, LogitsProcessorList

from outlast.inference import batching
from outlast.inference.sampling import Sampling, draws_of
from outlast.kernels.backends import why_not_fused, why_not_packed
from outlast.kernels.cpu.decoder import Decoder
from outlast.models.chat.response_parser import response_parser_of
from outlast.models.chat.template import ChatTemplate
from outlast.models.chat.turn_markers import TurnMarkers
from outlast.models.configs import is_quantized
from outlast.models.families import family_of

_BATCH_ROWS = {"cpu": 32, "cuda": 128}
_BATCH_TOKENS = {"cpu": 16384, "cuda": 65536}
GREEDY = Sampling()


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


def context_limit(config: Any) -> int:
    """The most tokens that the model takes."""
    return getattr(config.get_text_config(), "max_position_embeddings", None) or 2**31


@torch.no_grad()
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
    """Continue each prompt. `settings` are a GenerationConfig's, with max_new_tokens; any other key is transformers'.

    To sample, give each prompt a seed. `dtype` is that of the matmuls, where it is not the weights'.
    """
    replies = response_parser_of(ChatTemplate(tokenizer))
    markers = replies.markers
    most = settings["max_new_tokens"]
    stops = settings.get("eos_token_id") or tokenizer.convert_tokens_to_ids(list(replies.stops))
    stops, dtype = stops if isinstance(stops, list) else [stops], dtype or model.dtype
    draws = [draws_of(seed, most) for seed in seeds] if sampling.temperature else [np.zeros(most)] * len(prompts)
    todo = [batching.Sequence(list(prompt), numbers) for prompt, numbers in zip(prompts, draws, strict=True)]

    def add(sequence: batching.Sequence, token: int, entropy: float) -> None:
        sequence.new.append(token)
        sequence.entropy += entropy
        text = markers.shown(markers.decode(sequence.new)) if stop_strings else ""
        sequence.is_over = token in stops or len(sequence.new) == most or any(each in text for each in stop_strings)
        if streamer:
            streamer.put(torch.tensor([token]))

    if streamer:
        streamer.put(torch.tensor(prompts[0]))
    base = model.get_base_model() if hasattr(model, "peft_config") else model
    with _evaluating(base):
        if todo and kernels != "plain" and len(settings) == 1 and _has_decoder(base, dtype):
            batching.run(Decoder(base, dtype), todo, sampling, add, batch_size or batching.MOST_SEQUENCES)
        else:
            with torch.autocast(base.device.type, dtype, enabled=dtype not in (torch.float32, base.dtype)):
                _with_transformers(base, todo, {"eos_token_id": stops} | settings, sampling, add, batch_size)
    if streamer:
        streamer.end()
    return [_output(each, markers, stops, stop_strings) for each in todo]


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


def _has_decoder(model: Any, dtype: torch.dtype) -> bool:
    config, rope = model.config, getattr(model.config, "rope_parameters", None) or {}
    # These take their frequencies from the longest sequence of a pass.
    has_fixed_positions = rope.get("rope_type") not in ("longrope", "dynamic")
    rounds_activations = is_quantized(config) and not getattr(model, "is_loaded_in_4bit", False)
    is_here = all(weight.is_cpu for weight in model.parameters())
    return (
        is_here
        and not family_of(config).has_experts
        and has_fixed_positions
        and not (rounds_activations or why_not_packed(config) or why_not_fused(config, dtype))
    )


@contextmanager
def _evaluating(model: Any) -> Iterator[None]:
    """With no dropout, and without the model's own settings, which may hold a repetition penalty."""
    modes, own = {module: module.training for module in model.modules()}, model.generation_config
    model.eval().generation_config = GenerationConfig()
    try:
        yield
    finally:
        model.generation_config = own
        for module, mode in modes.items():
            module.training = mode


def _with_transformers(
    model: Any,
    todo: list[batching.Sequence],
    settings: dict[str, Any],
    sampling: Sampling,
    add: batching.Add,
    batch_size: int | None,
) -> None:
    """In padded batches of like length."""
    stops, kind = settings["eos_token_id"], "cpu" if model.device.type == "cpu" else "cuda"
    config = GenerationConfig(
        **{"do_sample": False, "use_cache": True, "pad_token_id": int(np.ravel(stops)[0])} | settings
    )
    todo = sorted(todo, key=lambda each: -len(each.prompt))
    while todo:
        width = len(todo[0].prompt)
        count = batch_size or max(1, min(_BATCH_ROWS[kind], _BATCH_TOKENS[kind] // (width + config.max_new_tokens)))
        _one_batch(model, todo[:count], config, sampling, add)
        todo = todo[count:]


def _one_batch(model: Any, batch: list[batching.Sequence], config: Any, sampling: Sampling, add: batching.Add) -> None:
    width, entropies = len(batch[0].prompt), [0.0] * len(batch)
    has_beams = (config.num_beams or 1) > 1

    def choose(tokens: torch.Tensor, scores: torch.Tensor) -> torch.Tensor:
        chosen, entropies[:] = sampling.choose(scores, [each.draws[tokens.shape[1] - width] for each in batch])
        return torch.full_like(scores, -torch.inf).scatter_(1, torch.tensor(chosen, device=scores.device)[:, None], 0)

    def take(tokens: torch.Tensor, scores: Any = None, **_: Any) -> torch.Tensor:
        for each, token, entropy in zip(batch, tokens[:, -1].tolist(), entropies, strict=True):
            if not each.is_over:
                add(each, token, entropy)
        return torch.tensor([each.is_over for each in batch], device=tokens.device)

    gaps = [width - len(each.prompt) for each in batch]
    tokens = [[config.pad_token_id] * gap + each.prompt for gap, each in zip(gaps, batch, strict=True)]
    continued = model.generate(
        torch.tensor(tokens, device=model.device),
        attention_mask=torch.tensor([[0] * gap + [1] * (width - gap) for gap in gaps], device=model.device),
        generation_config=config,
        logits_processor=LogitsProcessorList([choose] if sampling.temperature else []),
        stopping_criteria=None if has_beams else [take],
    )
    # The best beam is known only at the end.
    for end in range(width + 1, continued.shape[1] + 1) if has_beams else ():
        take(continued[:, :end])


def _output(sequence: batching.Sequence, markers: TurnMarkers, stops: list[int], stop_strings: Sequence[str]) -> Output:
    has_stopped = sequence.new[-1] in stops
    said = sequence.new[:-1] if has_stopped else sequence.new
    marked = markers.decode(said)
    text = markers.shown(marked)
    end = min((text.index(string) for string in stop_strings if string in text), default=len(text))
    return Output(text[:end], has_stopped or end < len(text), marked, sequence.new, sequence.entropy)
