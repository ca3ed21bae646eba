"""The sampler for a model in this process: our CPU decoder where it covers the model, and else transformers'."""

from collections import defaultdict
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from functools import partial

import torch
from transformers import GenerationConfig, PreTrainedModel, PreTrainedTokenizerBase

from outlast.inference.continuous_batching import generate_continuously
from outlast.inference.padded_batching import generate_padded
from outlast.inference.pending import PendingCompletion
from outlast.inference.sampler import Completion, CompletionRequest, OnToken, Sampler, context_limit
from outlast.kernels.backends import why_not_fused, why_not_packed
from outlast.kernels.cpu.decoder import Decoder
from outlast.models.chat.response_parser import response_parser_of
from outlast.models.chat.template import ChatTemplate
from outlast.models.configs import is_quantized
from outlast.models.families import family_of

DecodingLoop = Callable[[list[PendingCompletion]], None]
"""A function that runs pending completions to their end. They all have the same limit, sampling and stop tokens."""


def make_sampler(
    model: PreTrainedModel,
    tokenizer: PreTrainedTokenizerBase,
    *,
    backend: str | None = None,
    dtype: torch.dtype | None = None,
    batch_size: int | None = None,
    generation_options: Mapping[str, object] | None = None,
) -> Sampler:
    """Return the fastest sampler that covers a loaded model, which may have peft adapters.

    The sampler reads the weights at each call, so it stays right while the model trains. The `plain` backend rules out
    our CPU decoder. `dtype` is the precision of the matmuls, if it differs from the weights'. `generation_options` are
    settings of transformers' `GenerationConfig`, such as a repetition penalty, so only transformers can honour them.
    Log-probabilities then include any penalty, and are NaN under beam search.
    """
    if hasattr(model, "peft_config"):
        model = model.get_base_model()
    dtype = dtype or model.dtype

    def with_cpu_decoder(completions: list[PendingCompletion]) -> None:
        generate_continuously(Decoder(model, dtype), completions, completions[0].request.sampling, batch_size)

    def with_transformers(completions: list[PendingCompletion]) -> None:
        needs_autocast = dtype not in (torch.float32, model.dtype)
        with torch.autocast(model.device.type, dtype, enabled=needs_autocast):
            generate_padded(model, completions, batch_size, generation_options or {})

    if backend != "plain" and not generation_options and _has_decoder(model, dtype):
        return LocalSampler(model, tokenizer, with_cpu_decoder)
    return LocalSampler(model, tokenizer, with_transformers)


class LocalSampler:
    """A `Sampler` that groups its requests by their settings, and gives each group to a decoding loop."""

    def __init__(self, model: PreTrainedModel, tokenizer: PreTrainedTokenizerBase, decoding_loop: DecodingLoop) -> None:
        parser = response_parser_of(ChatTemplate(tokenizer))
        self.context_limit = context_limit(model.config)
        self._model = model
        self._decoding_loop = decoding_loop
        self._markers = parser.markers
        self._template_stop_tokens = tuple(tokenizer.convert_tokens_to_ids(list(parser.stops)))

    def complete(self, requests: Sequence[CompletionRequest], on_token: OnToken | None = None) -> list[Completion]:
        """Return one completion for each request, in order. The model is left in the mode that it was in."""
        completions = []
        groups = defaultdict(list)
        for index, request in enumerate(requests):
            stop_tokens = self._template_stop_tokens if request.stop_tokens is None else request.stop_tokens
            listener = partial(on_token, index) if on_token else None
            completion = PendingCompletion(request, stop_tokens, self._visible_text, listener)
            completions.append(completion)
            groups[request.max_new_tokens, request.sampling, stop_tokens].append(completion)
        with torch.no_grad(), _generation_mode(self._model):
            for group in groups.values():
                self._decoding_loop(group)
        return [completion.result() for completion in completions]

    def _visible_text(self, tokens: Sequence[int]) -> str:
        return self._markers.shown(self._markers.decode(tokens))


@contextmanager
def _generation_mode(model: PreTrainedModel) -> Iterator[None]:
    """Turn off dropout, and set aside the model's own generation config, which may hold a repetition penalty."""
    was_training = {module: module.training for module in model.modules()}
    generation_config = model.generation_config
    model.eval()
    model.generation_config = GenerationConfig()
    try:
        yield
    finally:
        model.generation_config = generation_config
        for module, training in was_training.items():
            module.training = training


def _has_decoder(model: PreTrainedModel, dtype: torch.dtype) -> bool:
    config = model.config
    rope = getattr(config, "rope_parameters", None) or {}
    # These take their frequencies from the longest sequence of a pass.
    has_fixed_positions = rope.get("rope_type") not in ("longrope", "dynamic")
    rounds_activations = is_quantized(config) and not getattr(model, "is_loaded_in_4bit", False)
    return (
        all(weight.is_cpu for weight in model.parameters())
        and not family_of(config).has_experts
        and has_fixed_positions
        and not (rounds_activations or why_not_packed(config) or why_not_fused(config, dtype))
    )
