"""The sampler for a model in this process: our CPU decoder where it covers the model, and else transformers'."""

import logging
from collections import defaultdict
from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager
from functools import partial

import torch
from transformers import GenerationConfig, PreTrainedModel, PreTrainedTokenizerBase

from outlast.devices.failures import is_out_of_memory
from outlast.devices.hardware import hardware_of
from outlast.inference.batch_memory import GenerationCosts, generation_budget
from outlast.inference.continuous_batching import DEFAULT_BATCH_SIZE, generate_continuously
from outlast.inference.padded_batching import generate_padded
from outlast.inference.pending import PendingCompletion
from outlast.inference.sampler import Completion, CompletionRequest, OnToken, Sampler, context_limit
from outlast.kernels.backends import decoder_for
from outlast.kernels.cpu.decoder import Decoder
from outlast.models.chat.response_parser import response_parser_of
from outlast.models.chat.template import ChatTemplate

log = logging.getLogger("outlast")


def make_sampler(
    model: PreTrainedModel,
    tokenizer: PreTrainedTokenizerBase,
    *,
    backend: str = "auto",
    dtype: torch.dtype | None = None,
    batch_size: int | None = None,
    batch_bytes: int | None = None,
    generation_options: Mapping[str, object] | None = None,
) -> Sampler:
    """Return the fastest sampler that covers a loaded model, which may have peft adapters.

    The sampler reads the weights at each call, so it stays right while the model trains. The `plain` backend rules out
    our CPU decoder. `dtype` is the precision of the matmuls, if it differs from the weights'. `generation_options` are
    settings of transformers' `GenerationConfig`, such as a repetition penalty, so only transformers can honour them.
    Log-probabilities then include any penalty, and beam search gives none.

    A batch has `batch_size` sequences, or else as many as fit in `batch_bytes`, which by default is a share of the
    device's memory. If memory runs out all the same, the batch is halved.
    """
    if hasattr(model, "peft_config"):
        model = model.get_base_model()
    batch_bytes = batch_bytes or _default_batch_bytes(model)
    dtype = dtype or model.dtype
    return LocalSampler(model, tokenizer, backend, dtype, batch_size, batch_bytes, generation_options or {})


def _default_batch_bytes(model: PreTrainedModel) -> int:
    hardware = hardware_of(model.device)
    weight_bytes = sum(weight.nbytes for weight in model.parameters() if weight.device == model.device)
    return generation_budget(hardware, hardware.total_memory(), weight_bytes)


class LocalSampler:
    """The `Sampler` that `make_sampler` returns. Requests with the same settings are generated together."""

    def __init__(
        self,
        model: PreTrainedModel,
        tokenizer: PreTrainedTokenizerBase,
        backend: str,
        dtype: torch.dtype,
        batch_size: int | None,
        batch_bytes: int,
        generation_options: Mapping[str, object],
    ) -> None:
        self.context_limit = context_limit(model.config)
        self.max_batch_size: int | None = None
        self._model = model
        self._backend = backend
        self._dtype = dtype
        self._batch_size = batch_size
        self._batch_bytes = batch_bytes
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
            groups[request.max_new_tokens, request.sampling, stop_tokens, request.with_log_probs].append(completion)
        with torch.no_grad(), _generation_mode(self._model):
            for group in groups.values():
                self._generate(group)
        return [completion.result() for completion in completions]

    def _generate(self, completions: list[PendingCompletion]) -> None:
        """Run completions whose requests have the same settings to their end, halving the batch if memory runs out."""
        # A decoder holds copies of some weights, so it is made anew in case the model has been trained meanwhile.
        decoder = None if self._generation_options else decoder_for(self._model, self._dtype, self._backend)
        # With the longest prompts first, a batch has little padding, and a lack of memory shows at once.
        waiting = sorted(completions, key=lambda completion: -len(completion.request.prompt))
        while waiting:
            size = self._batch_size or (DEFAULT_BATCH_SIZE if decoder else self._padded_size(waiting[0].request))
            size = min(size, self.max_batch_size or size, len(waiting))
            # Our decoder takes all the completions, and itself keeps to `size` of them at a time.
            batch = waiting if decoder else waiting[:size]
            try:
                self._run(decoder, batch, size)
                waiting = waiting[len(batch) :]
            except Exception as error:
                waiting = [completion for completion in waiting if not completion.is_finished]
                if not is_out_of_memory(error) or size == 1 or any(each.has_streamed for each in waiting):
                    raise
                self.max_batch_size = size // 2
                log.warning("Generating %d sequences at once ran out of memory. Going on with %d.", size, size // 2)
                for completion in waiting:
                    completion.restart()

    def _padded_size(self, longest: CompletionRequest) -> int:
        """Return how many sequences a batch should have if they are all padded to the length of this request."""
        model = self._model
        costs = GenerationCosts.of(model.config, model.dtype.itemsize)
        beams = self._generation_options.get("num_beams") or 1
        assert isinstance(beams, int)
        fitting = self._batch_bytes // (beams * costs.sequence_bytes(len(longest.prompt), longest.max_new_tokens))
        return max(1, min(fitting, hardware_of(model.device).generation_batch_rows))

    def _run(self, decoder: Decoder | None, batch: list[PendingCompletion], size: int) -> None:
        """Generate the batch with our decoder, `size` sequences at a time, or without one with transformers."""
        model = self._model
        if decoder:
            generate_continuously(decoder, batch, size, self._batch_bytes)
            return
        needs_autocast = self._dtype not in (torch.float32, model.dtype)
        with torch.autocast(model.device.type, self._dtype, enabled=needs_autocast):
            generate_padded(model, batch, self._generation_options)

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
