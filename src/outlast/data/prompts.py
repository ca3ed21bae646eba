"""Rows as prompts to answer, for generation."""

from collections.abc import Iterator
from dataclasses import dataclass, field, replace
from itertools import islice
from typing import Any

from transformers import PreTrainedTokenizerBase

from outlast.data.formats.interpret import Conversation, LeftOut, Meaning
from outlast.data.formats.stream import Source
from outlast.data.readers.rows import BadRow, Piece
from outlast.data.tokenize.conversations import Template
from outlast.data.tokenize.examples import Conversations
from outlast.data.tokenize.marked_spans import Dropped
from outlast.data.training_data import TrainingData, load_data, other_source, training_sources
from outlast.errors import InputError
from outlast.job.resolved import DataSpec
from outlast.models.chat.template import ChatTemplate
from outlast.models.chat.tokenizer import opening_tokens


@dataclass(frozen=True)
class Prompt:
    tokens: list[int]
    """Ready for generation: through the chat template, up to where the assistant begins or its prefill ends."""
    text: str
    """The last user turn."""
    answer: str | None
    """The row's last reply, without its reasoning and its prefill."""
    place: str
    row: dict[str, Any] = field(default_factory=dict)
    """As the file has it."""
    reasoning: str = ""
    """What the row's last reply thinks before its answer."""
    is_text: bool = False
    """Whether it is running text to continue, and no question."""
    conversation: Conversation | None = None
    """None for running text."""


def prompt_tokens(messages: list[dict[str, Any]], tokenizer: PreTrainedTokenizerBase) -> list[int]:
    try:
        return Template(ChatTemplate(tokenizer)).prompt(Conversation(messages))
    except (BadRow, Dropped) as error:
        raise InputError(f"{error}.", "data.chat_template") from None


def load_prompts(paths: list[str] | None, spec: DataSpec, tokenizer: PreTrainedTokenizerBase, key: str) -> list[Prompt]:
    """Each row up to its last reply. Without `paths`, the validation rows."""
    template = Template(ChatTemplate(tokenizer))
    if paths is None:
        return list(held_out_prompts(spec, template, key))
    prompts = [prompt for path in paths for prompt in prompts_in(other_source(path, spec, key), template)]
    if not prompts:
        raise InputError(f"{key}: {', '.join(paths)} has no rows.", key)
    return prompts


def held_out_prompts(spec: DataSpec, template: Template, key: str) -> Iterator[Prompt]:
    data = load_data(spec, template.tokenizer) if spec.train else None
    if not data or not data.validation:
        raise InputError(f"{key}: the job has no validation rows. Give this eval data of its own.", key)
    for loaded, part in zip(data.validation_sources, data.validation.parts, strict=True):
        source = loaded.prepared.source
        if isinstance(loaded.whole, Conversations):
            yield from prompts_in(source, template, part.rows())
            continue
        # Running text: the second half of a window answers the first.
        for index in (int(part.locate(number)) for number in range(len(part))):
            tokens = loaded.whole.example(index)[0].tokens.tolist()
            asked, rest = tokens[: len(tokens) // 2], tokens[len(tokens) // 2 :]
            answer = template.markers.shown(template.markers.decode(rest))
            place = f"{source.path}: window {index}"
            yield Prompt(asked, template.tokenizer.decode(asked), answer, place, is_text=True)


class TrainingPrompts:
    """Each training example's row, by its index. The rows are held in memory."""

    def __init__(self, data: TrainingData, tokenizer: Any) -> None:
        self._data, self._template = data, Template(ChatTemplate(tokenizer))
        sources = (loaded.prepared.source for loaded in data.sources)
        self._entries = [
            {(it.place.file, it.place.number): it for it in source.entries(False, True)} for source in sources
        ]

    def __getitem__(self, index: int) -> Prompt:
        number, inner = self._data.train.locate(index)
        loaded, (row,) = self._data.sources[number], self._data.train[index]
        assert isinstance(loaded.whole, Conversations)
        record = loaded.whole.records_at(inner)
        entry = self._entries[number][int(record["file"]), int(record["number"])]
        assert entry.row is not None and not isinstance(entry.meaning, BadRow)
        prompt = prompt_of(entry.meaning, self._template, loaded.prepared.source.place(*entry.place))
        # The cached tokens are the run's own: a template may write today's date.
        return replace(prompt, tokens=row.tokens[: int(row.loss_mask.argmax())].tolist(), row=entry.row)


def training_answers(spec: DataSpec, most_rows: int) -> Iterator[str]:
    """The last reply of each source's first rows."""
    for source in training_sources(spec):
        for entry in islice(source.entries(need_answer=not spec.prompts), most_rows):
            if isinstance(entry.meaning, tuple) and entry.meaning[0].learned:
                yield entry.meaning[0].messages[-1]["content"].removeprefix(entry.meaning[0].prefill)


def prompts_in(source: Source, template: Template, only: set[tuple[int, int]] | None = None) -> Iterator[Prompt]:
    for place, _, meaning, _, row in source.entries(need_answer=False, whole=True):
        # A reply that must not be learned is no answer to score against.
        if not isinstance(meaning, LeftOut) and (only is None or (place.file, place.number) in only):
            try:
                if isinstance(meaning, BadRow):
                    raise meaning
                prompt = prompt_of(meaning, template, source.place(*place))
            except Dropped as error:
                fix = "Set data.chat_template to a Jinja file that renders them."
                raise InputError(f"{source.place(*place)}: {error}. {fix}", source.key) from None
            except BadRow as error:
                if not source.skip_bad_rows:
                    raise InputError(f"{source.place(*place)}: {error}. Fix the row.", source.key) from None
            else:
                yield replace(prompt, row=row or {"text": prompt.text})


def prompt_of(meaning: Meaning, template: Template, place: str) -> Prompt:
    """One row as a prompt. Raises BadRow or Dropped where the chat template cannot show it."""
    if isinstance(meaning, Piece):
        tokens = opening_tokens(template.tokenizer) + template.tokenizer.encode(meaning.text, add_special_tokens=False)
        return Prompt(tokens, meaning.text, None, place, is_text=True)
    conversation = meaning[0]
    is_answered = bool(conversation.learned) and len(conversation.asked) < len(conversation.messages)
    answer = template.answer(conversation) if is_answered else None
    reasoning = template.reasoning(conversation) if is_answered else ""
    prompt = Prompt(template.prompt(conversation), _question(conversation.asked), answer, place)
    return replace(prompt, reasoning=reasoning, conversation=conversation)


def _question(messages: list[dict[str, Any]]) -> str:
    return str(next((turn["content"] for turn in reversed(messages) if turn["role"] == "user"), ""))
