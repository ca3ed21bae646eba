"""What a run's model says of its rows: the loss of each answer, a vector of each prompt, and its own answers."""

from collections.abc import Iterator, Sequence

import numpy as np
import torch
from transformers import PreTrainedModel

from outlast.api.audit.rows import AnsweredRow
from outlast.data.tokenize.renderer import ConversationRenderer
from outlast.evals.likelihood import LikelihoodRequest, likelihoods
from outlast.inference.local import make_sampler
from outlast.inference.responses import TextSampler
from outlast.inference.sampler import CompletionRequest, context_limit
from outlast.system.progress import Progress
from outlast.text import counted

_CHUNK_ROWS = 32
_VECTOR_TOKENS = 256
_VECTOR_BATCH_ROWS = 16
_SPARE_ANSWER_TOKENS = 16


class Witness:
    """A loaded model, which is asked about rows in the form that it was trained on."""

    def __init__(self, model: PreTrainedModel, backend: str, renderer: ConversationRenderer) -> None:
        self._model = model
        self._backend = backend
        self._renderer = renderer
        self._context = context_limit(model.config)

    def answer_tokens(self, row: AnsweredRow) -> list[int]:
        """Return a row's last reply as it is learned, with its stop token, or its start if it is very long."""
        conversation = row.conversation
        sequences, _ = self._renderer.sequences(conversation.ending_at(conversation.learned_turns[-1]))
        start, end = sequences[-1].spans[-1]
        return list(self._renderer.markers.encode(sequences[-1].text[start:end]).ids[: self._context // 2])

    def losses(self, prompts: Sequence[AnsweredRow], answers: Sequence[list[int]], what: str) -> np.ndarray:
        """Return the summed cross-entropy of each answer, after the prompt of the row at the same place."""
        losses = []
        for chunk in _chunks(range(len(prompts)), _CHUNK_ROWS, what):
            requests = [LikelihoodRequest(tuple(prompts[row].prompt.tokens), tuple(answers[row])) for row in chunk]
            rows = [[request.trimmed_to(self._context)] for request in requests]
            losses += [-scored.log_prob for (scored,) in likelihoods(self._model, self._backend, rows, None)]
        return np.array(losses)

    @torch.no_grad()
    def vectors(self, texts: Sequence[str]) -> np.ndarray:
        """Return the mean hidden state of each text, halfway through the model's layers.

        The texts go in bare, without the chat template. There and so, the states say what a text is about, and not
        which answer the model has learned for it.
        """
        tokenizer = self._renderer.tokenizer
        limit = min(_VECTOR_TOKENS, self._context - 1)
        encoded = [tokenizer.encode(text or ".", add_special_tokens=False, verbose=False)[:limit] for text in texts]
        # A first token's states are huge whatever the token, so that place goes to a stop token and is left out.
        encoded = [[tokenizer.eos_token_id or 0, *tokens] for tokens in encoded]
        stock = self._model.get_base_model() if hasattr(self._model, "peft_config") else self._model
        by_length = sorted(range(len(texts)), key=lambda row: len(encoded[row]))
        vectors: dict[int, np.ndarray] = {}
        for batch in _chunks(by_length, _VECTOR_BATCH_ROWS, "Reading the prompts"):
            # Padding comes after a text, where a causal model never looks.
            tokens = torch.nn.utils.rnn.pad_sequence([torch.tensor(encoded[row]) for row in batch], batch_first=True)
            output = stock.base_model(tokens.to(stock.device), output_hidden_states=True, use_cache=False)
            states = output.hidden_states[len(output.hidden_states) // 2].float().cpu()
            for row, of_row in zip(batch, states, strict=True):
                vectors[row] = of_row[1 : len(encoded[row])].mean(0).numpy()
        return np.nan_to_num(np.stack([vectors[row] for row in range(len(texts))]), posinf=0, neginf=0)

    def answers(self, rows: Sequence[AnsweredRow], lengths: Sequence[int]) -> list[str]:
        """Return the model's greedy answers, each given room for about twice as many tokens as its `lengths` says."""
        tokenizer = self._renderer.tokenizer
        requests = []
        for row, length in zip(rows, lengths, strict=True):
            limit = min(2 * length + _SPARE_ANSWER_TOKENS, self._context // 2)
            requests.append(CompletionRequest(row.prompt.tokens[limit - self._context :], limit))
        sampler = TextSampler(make_sampler(self._model, tokenizer, backend=self._backend), tokenizer)
        return [response.answer.strip() for response in sampler.respond(requests)]


def _chunks(rows: Sequence[int], size: int, what: str) -> Iterator[Sequence[int]]:
    """Yield the rows so many at a time, and report the progress as `what`."""
    progress = Progress(what, len(rows))
    for start in range(0, len(rows), size):
        yield rows[start : start + size]
        progress.update(start + size, counted(min(start + size, len(rows)), "row"))
    progress.finish(counted(len(rows), "row"))
