"""The engine for any model on any device: transformers' `generate`, in left-padded batches."""

from collections.abc import Mapping

import numpy as np
import torch
from torch import Tensor
from transformers import GenerationConfig, LogitsProcessorList, PreTrainedModel

from outlast.devices.hardware import hardware_of
from outlast.devices.transfers import indices_to_device, to_device
from outlast.inference.batch_memory import GenerationCosts
from outlast.inference.engine import EngineSettings
from outlast.inference.next_tokens import NextTokens
from outlast.inference.pending import PendingCompletion
from outlast.inference.sampler import context_limit
from outlast.inference.sampling import ChosenToken, score_tokens
from outlast.kernels.decoding import generation_autocast
from outlast.kernels.patches import Patch, patched


class PaddedEngine:
    """An `Engine` whose step is one whole batch, so a request joins only between batches. No cache is reused."""

    def __init__(self, model: PreTrainedModel, settings: EngineSettings) -> None:
        self.context_limit = context_limit(model.config)
        self.batch_size = settings.sequences_at_once(hardware_of(model.device).generation_batch_rows)
        self._settings = settings
        self._costs = GenerationCosts.of(model.config, model.dtype.itemsize)
        self._models: dict[str, PreTrainedModel] = {}
        self._waiting: list[PendingCompletion] = []
        self._running: list[PendingCompletion] = []

    @property
    def is_idle(self) -> bool:
        return not self._waiting

    def add_model(self, adapter: str, model: PreTrainedModel) -> None:
        self._models[adapter] = model

    def remove_model(self, adapter: str) -> None:
        del self._models[adapter]

    def add(self, completion: PendingCompletion) -> None:
        if completion.request.adapter not in self._models:
            raise ValueError(f"The engine has no adapter {completion.request.adapter!r}.")
        self._waiting.append(completion)

    @torch.no_grad()
    def step(self) -> None:
        self._waiting = [completion for completion in self._waiting if not completion.is_finished]
        self._running = self._next_batch()
        if not self._running:
            return
        self._waiting = [completion for completion in self._waiting if completion not in self._running]
        model = self._models[self._running[0].request.adapter]
        # The model's own generation config may hold a repetition penalty.
        blank_config = Patch(model, "generation_config", GenerationConfig())
        with generation_autocast(model, self._settings.dtype), patched([blank_config]):
            for completion in self._running:
                if completion.awaits_prompt_scores:
                    _score_prompt(model, completion)
            _generate(model, self._running, self._settings.generation_options)
        self._running = []

    def reset(self) -> list[PendingCompletion]:
        dropped = self._running
        self._running = []
        return dropped

    def _next_batch(self) -> list[PendingCompletion]:
        """Return the first waiting request, and as many as fit of those that one call of `generate` can take too."""
        beams = self._settings.generation_options.get("num_beams") or 1
        assert isinstance(beams, int)
        batch: list[PendingCompletion] = []
        width = 0
        for completion in self._waiting:
            if _shared_settings(completion) != _shared_settings(self._waiting[0]):
                continue
            width = max(width, len(completion.request.prompt))
            needed = (len(batch) + 1) * beams * self._costs.sequence_bytes(width, completion.request.max_new_tokens)
            is_too_large = needed > self._settings.batch_bytes and not self._settings.batch_size
            if batch and (is_too_large or len(batch) == self.batch_size):
                break
            batch.append(completion)
        return batch


def _shared_settings(completion: PendingCompletion) -> object:
    return completion.request.adapter, completion.request.max_new_tokens, completion.stop_tokens


def _score_prompt(model: PreTrainedModel, completion: PendingCompletion) -> None:
    prompt = indices_to_device(np.array(completion.request.prompt), model.device)
    logits = model(input_ids=prompt[None], use_cache=False).logits[0, :-1]
    completion.prompt_scores = score_tokens(logits, prompt[1:], completion.request.alternatives or 0)


def _generate(model: PreTrainedModel, batch: list[PendingCompletion], generation_options: Mapping[str, object]) -> None:
    """Generate tokens for one batch of completions until all have finished."""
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
        self._next_tokens: NextTokens | None = None

    def process_logits(self, input_ids: Tensor, logits: Tensor) -> Tensor:
        """Choose each token here, on the device, and leave transformers no other choice."""
        self._next_tokens = NextTokens(logits, self._batch)
        return torch.full_like(logits, -torch.inf).scatter_(1, self._next_tokens.tokens[:, None], 0)

    def record_tokens(self, input_ids: Tensor, scores: Tensor | None = None, **_: object) -> Tensor:
        """Append each row's new token to its completion, and tell transformers which rows have finished."""
        assert self._next_tokens
        self._next_tokens.append()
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
