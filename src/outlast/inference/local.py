"""The sampler for a model in this process, which gives each call's requests to an engine and waits for them all."""

import logging
from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager
from dataclasses import replace
from functools import partial

import torch
from transformers import PreTrainedModel, PreTrainedTokenizerBase

from outlast.devices.failures import is_out_of_memory
from outlast.inference.engine import Engine, EngineSettings
from outlast.inference.engines import default_batch_bytes, make_engine
from outlast.inference.padded_batching import PaddedEngine
from outlast.inference.pending import PendingCompletion
from outlast.inference.responses import ResponseReader
from outlast.inference.sampler import Completion, CompletionRequest, OnToken, Sampler, context_limit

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
    keeps_cache: bool = False,
) -> Sampler:
    """Return the fastest sampler that covers a loaded model, which may have peft adapters.

    The sampler reads the weights at each call, so it stays right while the model trains. With `keeps_cache` the weights
    must not change, and a call reuses what earlier calls computed, as a conversation's next turn can.

    The `plain` backend rules out our decoders. `dtype` is the precision of the matmuls, if it differs from the
    weights'. `generation_options` are settings of transformers' `GenerationConfig`, such as a repetition penalty.
    Log-probabilities then include any penalty, and beam search gives none.

    A batch has `batch_size` sequences, or else as many as fit in `batch_bytes`, which by default is a share of the
    device's memory. If memory runs out all the same, the batch is halved.
    """
    if hasattr(model, "peft_config"):
        model = model.get_base_model()
    batch_bytes = batch_bytes or default_batch_bytes(model)
    settings = EngineSettings(
        backend, dtype or model.dtype, batch_bytes, batch_size, generation_options=generation_options or {}
    )
    return LocalSampler(model, tokenizer, settings, keeps_cache)


class LocalSampler:
    """The `Sampler` that `make_sampler` returns."""

    def __init__(
        self, model: PreTrainedModel, tokenizer: PreTrainedTokenizerBase, settings: EngineSettings, keeps_cache: bool
    ) -> None:
        self.context_limit = context_limit(model.config)
        self.max_batch_size: int | None = None
        self._model = model
        self._reader = ResponseReader(tokenizer)
        self._settings = settings
        self._keeps_cache = keeps_cache
        self._kept_engine: Engine | None = None

    def complete(self, requests: Sequence[CompletionRequest], on_token: OnToken | None = None) -> list[Completion]:
        """Return one completion for each request, in order. The model is left in the mode that it was in."""
        completions = [
            self._reader.pending(request, partial(on_token, index) if on_token else None)
            for index, request in enumerate(requests)
        ]
        unfinished = completions
        with _eval_mode(self._model):
            while unfinished:
                unfinished = self._generate(unfinished)
        return [completion.result() for completion in completions]

    def _generate(self, completions: list[PendingCompletion]) -> list[PendingCompletion]:
        """Run completions to their end. If memory runs out, halve the batch, and return those to be tried again."""
        engine = self._engine_for([len(each.request.prompt) + each.request.max_new_tokens for each in completions])
        if isinstance(engine, PaddedEngine):
            # With the longest prompts first, a batch has little padding, and a lack of memory shows at once.
            completions = sorted(completions, key=lambda completion: -len(completion.request.prompt))
        else:
            # Prompts that begin alike become neighbours, and share that beginning even in a small cache.
            completions = sorted(completions, key=lambda completion: completion.request.prompt)
        for completion in completions:
            engine.add(completion)
        try:
            while not engine.is_idle:
                engine.step()
        except Exception as error:
            size = len(engine.reset())
            unfinished = [completion for completion in completions if not completion.is_finished]
            if not is_out_of_memory(error) or size <= 1 or any(each.has_streamed for each in unfinished):
                raise
            self.max_batch_size = size // 2
            log.warning("Generating %d sequences at once ran out of memory. Going on with %d.", size, size // 2)
            for completion in unfinished:
                completion.restart()
            return unfinished
        self._kept_engine = engine if self._keeps_cache else None
        return []

    def _engine_for(self, lengths: list[int]) -> Engine:
        """Return the engine that was kept if it suits requests of these lengths, or else a new one.

        A decoder holds copies of some weights, so a model that may have been trained meanwhile needs a new engine.
        """
        engine = self._kept_engine
        self._kept_engine = None
        if engine and engine.context_limit >= max(lengths) and engine.batch_size >= len(lengths):
            return engine
        if self._keeps_cache:
            lengths = [max(length, min(4 * length, self.context_limit)) for length in lengths]  # for the turns to come
        engine = make_engine(self._model, replace(self._settings, max_batch_size=self.max_batch_size), lengths)
        engine.add_model("", self._model)
        return engine


@contextmanager
def _eval_mode(model: PreTrainedModel) -> Iterator[None]:
    was_training = {module: module.training for module in model.modules()}
    model.eval()
    try:
        yield
    finally:
        for module, training in was_training.items():
            module.training = training
