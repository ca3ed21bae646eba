"""The answered rows of a job's files, and the prompts among them that have different answers."""

import json
import unicodedata
from collections import defaultdict
from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np

from outlast.api.models.eval_rows import all_sources
from outlast.data.formats.conversation import Conversation
from outlast.data.formats.prompt_keys import PROMPT_KEYS, prompt_keys_of
from outlast.data.prompting.prompts import Prompt, prompts_in
from outlast.data.sampling.prompt_groups import are_among, groups_of
from outlast.data.tokenize.renderer import ConversationRenderer
from outlast.errors import InputError
from outlast.job.resolved import DataSpec
from outlast.storage.records import Json


@dataclass(frozen=True)
class AnsweredRow:
    """A row that gives an answer to its prompt."""

    prompt: Prompt
    conversation: Conversation
    answer: str
    is_held_out: bool

    @property
    def place(self) -> Json:
        """The row's `file` and `line`."""
        return {"file": self.prompt.origin.file, "line": self.prompt.origin.line}

    @property
    def question(self) -> str:
        """All that is said before the answer, but for the system prompt, which rows tend to share."""
        turns = self.conversation.prompt_turns
        return "\n".join(str(turn["content"]) for turn in turns if turn["role"] != "system")


def read_answered_rows(data: DataSpec, renderer: ConversationRenderer, trained: np.ndarray) -> list[AnsweredRow]:
    """Return the answered rows of the training, validation and test files. `trained` is the run's `trained_keys`."""
    found: dict[object, tuple[Prompt, Conversation, str]] = {}
    hashes = []
    for source in all_sources(data):
        for prompt in prompts_in(source, renderer):
            # A file may be named twice, as for training and for validation.
            if prompt.conversation and prompt.answer is not None and prompt.place not in found:
                found[prompt.place] = prompt, prompt.conversation, prompt.answer
                hashes.append(prompt_keys_of((prompt.conversation,), prompt.row, source.columns).item())
    if len(found) < 2:
        raise InputError("An audit needs rows with prompts and answers, and this run's files have fewer than two.")
    keys = np.array(hashes, PROMPT_KEYS)
    is_trained = are_among(keys, groups_of(keys), trained)
    return [AnsweredRow(*parts, is_held_out=not seen) for parts, seen in zip(found.values(), is_trained, strict=True)]


def find_conflicts(rows: Sequence[AnsweredRow]) -> list[Json]:
    """Return each prompt that the rows give different answers to, with those rows. Case and spacing do not count."""
    by_prompt = defaultdict(list)
    for row in rows:
        conversation = row.conversation
        context = [conversation.prompt_turns, conversation.prefill, conversation.tools, conversation.kwargs]
        by_prompt[json.dumps(_folded(context), sort_keys=True, default=str)].append(row)
    return [
        {"input": alike[0].prompt.text, "rows": [row.place | {"answer": row.answer} for row in alike]}
        for alike in by_prompt.values()
        if len({fold(row.answer) for row in alike}) > 1
    ]


def fold(text: str) -> str:
    """Return a text without its differences of case and spacing."""
    return " ".join(unicodedata.normalize("NFC", text).casefold().split())


def _folded(value: object) -> object:
    """Return a JSON value with every text in it folded."""
    if isinstance(value, dict):
        return {key: _folded(item) for key, item in value.items()}
    if isinstance(value, list):
        return [_folded(item) for item in value]
    return fold(value) if isinstance(value, str) else value
