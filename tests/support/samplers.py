"""A `Sampler` that needs no model, and models and prompts to sample with."""

import random
from itertools import cycle

from transformers import AutoModelForCausalLM

from outlast.inference.sampler import Completion, StopReason
from support.models import tiny_model


class ScriptedSampler:
    """Answers its requests with the given texts in turn, each followed by EOS, and keeps the requests."""

    def __init__(self, tokenizer, texts, context_limit=2**31):
        self.context_limit = context_limit
        self.max_batch_size = None
        self.requests = []
        self._tokenizer = tokenizer
        self._texts = cycle(texts)

    def complete(self, requests, on_token=None):
        self.requests += requests
        completions = []
        for index, request in enumerate(requests):
            whole = [*self._tokenizer.encode(next(self._texts), add_special_tokens=False), self._tokenizer.eos_token_id]
            tokens = whole[: request.max_new_tokens]
            if on_token:
                for token in tokens:
                    on_token(index, token)
            stop_reason = StopReason.STOP_TOKEN if tokens == whole else StopReason.LENGTH
            completions.append(Completion(tokens, [0.0] * len(tokens), stop_reason))
        return completions


def lively(folder, model_type, **config):
    model = AutoModelForCausalLM.from_pretrained(tiny_model(folder, model_type, initializer_range=0.3, **config))
    model.get_output_embeddings().weight.data[256] *= 3  # so that answers end at many lengths
    return model


def prompts(count, seed=0):
    """With a common beginning; some are equal, and one is the beginning of another."""
    rng = random.Random(seed)
    found = [[*b"You help. ", *rng.choices(range(256), k=rng.randint(1, 40))] for _ in range(count)]
    return [*found, found[0], found[1][:11], [7]]
