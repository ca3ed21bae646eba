"""The sampler for a model in this process: our CPU decoder where it covers the model, and else transformers'."""

from collections import defaultdict
from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager
from functools import partial

import torch
from transformers import GenerationConfig, PreTrainedModel, PreTrainedTokenizerBase

from outlast.inference.continuous_batching import generate_continuously
from outlast.inference.padded_batching import generate_padded
from outlast.inference.pending import PendingCompletion
from outlast.inference.sampler import Completion, CompletionRequest, OnToken, Sampler, context_limit
from outlast.kernels.backends import decoder_for
from outlast.models.chat.response_parser import response_parser_of
from outlast.models.chat.template import ChatTemplate


def make_sampler(
    model: PreTrainedModel,
    tokenizer: PreTrainedTokenizerBase,
    *,
    backend: str = "auto",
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
    return LocalSampler(model, tokenizer, backend, dtype or model.dtype, batch_size, generation_options or {})


class LocalSampler:
    """The `Sampler` that `make_sampler` returns. Requests with the same settings are generated together."""

    def __init__(
        self,
        model: PreTrainedModel,
        tokenizer: PreTrainedTokenizerBase,
        backend: str,
        dtype: torch.dtype,
        batch_size: int | None,
        generation_options: Mapping[str, object],
    ) -> None:
        self.context_limit = context_limit(model.config)
        self._model = model
        self._backend = backend
        self._dtype = dtype
        self._batch_size = batch_size
        self._generation_options = generation_options
        parser = response_parser_of(ChatTemplate(tokenizer))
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
                self._generate(group)
        return [completion.result() for completion in completions]

    def _generate(self, completions: list[PendingCompletion]) -> None:
        """Run completions that have the same limit, sampling and stop tokens to their end."""
        model = self._model
        # A decoder holds copies of some weights, so it is made anew in case the model has been trained meanwhile.
        decoder = None if self._generation_options else decoder_for(model, self._dtype, self._backend)
        if decoder:
            generate_continuously(decoder, completions, completions[0].request.sampling, self._batch_size)
            return
        needs_autocast = self._dtype not in (torch.float32, model.dtype)
        with torch.autocast(model.device.type, self._dtype, enabled=needs_autocast):
            generate_padded(model, completions, self._batch_size, self._generation_options)

    def _visible_text(self, tokens: Sequence[int]) -> str:
        """Decode tokens as a person would read them, without the chat template's turn markers."""
        return self._markers.plain_text(self._markers.decode(tokens))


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
