"""A `Sampler` that needs no model."""

from itertools import cycle

from outlast.inference.sampler import Completion, StopReason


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
