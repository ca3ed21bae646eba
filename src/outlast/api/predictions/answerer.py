"""Generating a greedy answer for each row, within the model's context."""

from collections import Counter
from collections.abc import Iterator, Sequence

from outlast.api.models.loaded_model import LoadedModel
from outlast.api.predictions.answered_rows import AnsweredRows
from outlast.api.predictions.labeller import Labeller
from outlast.data.prompting.prompts import Prompt
from outlast.data.prompting.rows_to_answer import RowToAnswer
from outlast.errors import InputError
from outlast.evals.generate import DEFAULT_MAX_NEW_TOKENS, JSON_TOKENS_WITHOUT_REPLIES
from outlast.evals.schemas import AnswerSchema
from outlast.inference.sampler import CompletionRequest
from outlast.job.resolved import ModelJob
from outlast.text import counted
from outlast.wording import worded

_NOTE_OF_COUNT = {
    "cut": "{} had the answer cut, at --max-new-tokens or at the end of the model's context.",
    "cut_json": "{} ran out of tokens, at --max-new-tokens or at the end of the model's context, so the answer may not "
    "fit the schema. The last column is false there.",
    "no_label": "{} had an answer that is no label, and got the likeliest label in its place.",
    "unsure": "{} had a confidence below --min-confidence, and got no label.",
    "trimmed": "{} had more running text than the model's context holds, so only the end was read.",
    "long": "{} left no room for an answer in the model's context, and got none.",
    "bad": "{} could not be read, and got no answer.",
}


class Answerer:
    """Answers rows with one model. Creating it loads the model's weights.

    A question is never cut, because the model would then answer another question. Running text that is too long is
    continued from its end. With a `labeller`, each answer is a label, and has a confidence beside it. With
    a `schema`, each answer is JSON that fits, and has beside it whether it was finished.
    """

    def __init__(
        self,
        model: LoadedModel,
        max_new_tokens: int | None,
        labeller: Labeller | None,
        schema: AnswerSchema | None = None,
    ) -> None:
        self._answer_schema = schema
        self._labeller = labeller
        self._sampler = model.sampler
        self._context_limit = self._sampler.context_limit
        self._max_answer_tokens = max_new_tokens or (labeller.max_new_tokens if labeller else longest_reply(model.job))
        if schema and not max_new_tokens:  # The schema may ask for more than the job's own replies hold.
            self._max_answer_tokens = max(self._max_answer_tokens, JSON_TOKENS_WITHOUT_REPLIES)
        wanted_continuation = max_new_tokens or min(DEFAULT_MAX_NEW_TOKENS, self._context_limit // 2)
        self._max_continuation_tokens = min(wanted_continuation, self._context_limit - 1)

    def require_room(self, prompt: Prompt) -> None:
        """Raise `InputError` if the prompt fills the model's context, and so leaves no room for an answer."""
        length = len(prompt.tokens)
        if length >= self._context_limit:
            cause = f"the prompt has {length:,} tokens, and the model has {self._context_limit:,} positions"
            raise InputError(
                f"{prompt.place}: {cause}, which leaves none for an answer. Shorten the row, or pass --skip-bad-rows."
            )

    def answer(self, rows: list[RowToAnswer], counts: Counter[str]) -> AnsweredRows:
        """Return each row with its answer, and add the rows that need a note to `counts`, for `notes_on_counts`."""
        requests = {}
        for index, row in enumerate(rows):
            request = self._request_for(row.prompt) if row.prompt else None
            if row.prompt and request:
                requests[index] = request
                counts["trimmed"] += len(request.prompt) < len(row.prompt.tokens)
            else:
                counts["long" if row.prompt else "bad"] += 1
        responses = self._sampler.respond(list(requests.values()))
        new_cells: Sequence[Sequence[str | float | None]]
        if self._labeller:
            new_cells = self._labeller.label([request.prompt for request in requests.values()], responses, counts)
            blank = [None, None]
        elif self._answer_schema:
            counts["cut_json"] += sum(not response.finished for response in responses)
            new_cells = [[response.answer, response.finished] for response in responses]
            blank = [None, None]
        else:
            counts["cut"] += sum(not response.finished for response in responses)
            new_cells = [[response.answer] for response in responses]
            blank = [None]
        cells_by_index = dict(zip(requests, new_cells, strict=True))
        return [(row, cells_by_index.get(index, blank)) for index, row in enumerate(rows)]

    def _request_for(self, prompt: Prompt) -> CompletionRequest | None:
        """Return the request that answers a prompt, or None if the model's context has no room for an answer."""
        if prompt.is_text:
            room = self._max_continuation_tokens
            tokens = prompt.tokens[-(self._context_limit - room) :]
        else:
            room = min(self._max_answer_tokens, self._context_limit - len(prompt.tokens))
            tokens = prompt.tokens
        if room <= 0:
            return None
        grammar = self._answer_schema.grammar_after(tokens) if self._answer_schema else None
        return CompletionRequest(tokens, room, with_log_probs=bool(self._labeller), grammar=grammar)


def notes_on_counts(counts: Counter[str]) -> Iterator[str]:
    """Yield a sentence for each kind of row that `Answerer.answer` counted, such as those that were cut."""
    for kind, sentence in _NOTE_OF_COUNT.items():
        if counts[kind]:
            yield worded(sentence.format(counted(counts[kind], "row")))


def longest_reply(job: ModelJob) -> int:
    """Return a number of tokens that no reply exceeds which the job learns, samples or scores."""
    limits = [DEFAULT_MAX_NEW_TOKENS, job.data.seq_len or 0]
    if job.train.rewards:
        limits.append(job.train.max_new_tokens)
    limits += [settings.max_new_tokens or 0 for settings in job.evals.values() if settings.type == "generate"]
    return max(limits)
