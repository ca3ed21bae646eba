"""Rows as prompts to generate from, each with the answer that its row gives."""

from collections.abc import Iterator
from dataclasses import dataclass, field, replace
from itertools import islice

from transformers import PreTrainedTokenizerBase

from outlast.data.formats.conversation import Conversation, ParsedRow
from outlast.data.formats.origin import RowOrigin
from outlast.data.formats.row_errors import DroppedByTemplate, MarkedAsBad
from outlast.data.formats.source import Entry, Source
from outlast.data.readers.rows import BadRow, Row, TextPiece
from outlast.data.sampling.training_data import TrainingData, file_sources, load_data, source_at, training_sources
from outlast.data.tokenize.examples import ConversationExamples, SourceSubset
from outlast.data.tokenize.loaded_source import LoadedSource
from outlast.data.tokenize.renderer import ConversationRenderer
from outlast.errors import InputError
from outlast.job.resolved import DataSpec
from outlast.job.settings.training import SplitName
from outlast.models.chat.template import ChatTemplate, Message
from outlast.models.chat.tokenizer import opening_tokens


@dataclass(frozen=True)
class Prompt:
    """What a model is given to generate from, and what its row says that the model should answer."""

    tokens: list[int]
    """The turns in the chat template, up to where the assistant begins or its prefill ends; or running text."""
    text: str
    """The last user turn, or the running text."""
    answer: str | None
    """The row's last reply, without its reasoning and its prefill. None if the row has no reply."""
    place: str
    """The row's file and line, for messages."""
    row: Row = field(default_factory=dict)
    """The row as its file has it."""
    reasoning: str = ""
    """The reasoning with which the row's last reply begins."""
    is_text: bool = False
    """Whether the prompt is running text to continue, and no question."""
    conversation: Conversation | None = None
    """None for running text."""
    origin: RowOrigin = field(default_factory=RowOrigin)


def prompt_of(parsed: ParsedRow, renderer: ConversationRenderer, place: str) -> Prompt:
    """Make the prompt of one row. Raises `BadRow` or `DroppedByTemplate` if the chat template cannot show the row."""
    if isinstance(parsed, TextPiece):
        tokenizer = renderer.tokenizer
        tokens = opening_tokens(tokenizer) + tokenizer.encode(parsed.text, add_special_tokens=False)
        return Prompt(tokens, parsed.text, None, place, is_text=True)
    conversation = parsed[0]
    answer = renderer.answer(conversation) if conversation.is_answered else None
    reasoning = renderer.reasoning(conversation) if conversation.is_answered else ""
    tokens = renderer.prompt(conversation)
    question = _last_question(conversation.prompt_turns)
    return Prompt(tokens, question, answer, place, reasoning=reasoning, conversation=conversation)


def prompt_tokens(messages: list[Message], tokenizer: PreTrainedTokenizerBase) -> list[int]:
    """Return the generation prompt for some turns. Raises `InputError` if the chat template cannot show them."""
    try:
        return ConversationRenderer(ChatTemplate(tokenizer)).prompt(Conversation(messages))
    except (BadRow, DroppedByTemplate) as error:
        raise InputError(f"{error}.", "data.chat_template") from None


def load_prompts(
    paths: list[str] | None,
    spec: DataSpec,
    tokenizer: PreTrainedTokenizerBase,
    key: str,
    split: SplitName = "validation",
) -> list[Prompt]:
    """Return the prompt of each row at `paths`, or without `paths` of each row of `split`. `key` is for errors."""
    renderer = ConversationRenderer(ChatTemplate(tokenizer))
    if paths is None:
        return list(held_out_prompts(spec, renderer, key, split))
    prompts = [prompt for path in paths for prompt in prompts_in(source_at(path, spec, key), renderer)]
    if not prompts:
        raise InputError(f"{key}: {', '.join(paths)} has no rows.", key)
    return prompts


def held_out_prompts(
    spec: DataSpec, renderer: ConversationRenderer, key: str, split: SplitName = "validation"
) -> Iterator[Prompt]:
    """Yield a prompt for each of the job's validation or test rows, or windows. Raises `InputError` if it has none."""
    if not spec.train and spec.files_of(split):
        for source in file_sources(spec, split):
            yield from prompts_in(source, renderer)
        return
    held_out = load_data(spec, renderer.tokenizer).held_out(split) if spec.train else None
    if not held_out:
        raise InputError(f"{key}: the job has no {split} rows. Give this eval data of its own.", key)
    for loaded, part in zip(held_out.sources, held_out.parts, strict=True):
        if isinstance(loaded.all_examples, ConversationExamples):
            yield from prompts_in(loaded.prepared.source, renderer, part.rows())
        else:
            yield from _window_prompts(loaded, part, renderer)


def _window_prompts(source: LoadedSource, held_out: SourceSubset, renderer: ConversationRenderer) -> Iterator[Prompt]:
    """Yield the first half of each held-out window of running text as a prompt, with the second half as its answer."""
    for number in range(len(held_out)):
        index = int(held_out.locate(number))
        (window,) = source.all_examples.example(index)
        tokens = window.tokens.tolist()
        first_half = tokens[: len(tokens) // 2]
        answer = renderer.markers.plain_text(renderer.markers.decode(tokens[len(first_half) :]))
        place = f"{source.name}: window {index}"
        origin = RowOrigin.of_text(source.name, renderer.tokenizer.decode(tokens))
        yield Prompt(first_half, renderer.tokenizer.decode(first_half), answer, place, is_text=True, origin=origin)


def prompts_in(
    source: Source, renderer: ConversationRenderer, only: set[tuple[int, int]] | None = None
) -> Iterator[Prompt]:
    """Yield the prompt of each row of a source, or `only` of the rows with these file indices and numbers.

    A row whose answer is marked as bad is left out, since such an answer is none to score against.
    """
    for entry in source.entries(need_answer=False, whole_documents=True):
        is_selected = only is None or (entry.place.file, entry.place.number) in only
        if not is_selected or isinstance(entry.parsed, MarkedAsBad):
            continue
        place = source.place(*entry.place)
        try:
            if isinstance(entry.parsed, BadRow):
                raise entry.parsed
            prompt = prompt_of(entry.parsed, renderer, place)
        except DroppedByTemplate as error:
            fix = "Set data.chat_template to a Jinja file that renders them."
            raise InputError(f"{place}: {error}. {fix}", source.key) from None
        except BadRow as error:
            if not source.skip_bad_rows:
                raise InputError(f"{place}: {error}. Fix the row.", source.key) from None
        else:
            origin = RowOrigin.of_entry(source, entry)
            yield replace(prompt, row=entry.row or {"text": prompt.text}, origin=origin)


class TrainingPrompts:
    """Gives the prompt of each training example by its index, for rollouts. All the rows are held in memory."""

    def __init__(self, data: TrainingData, tokenizer: PreTrainedTokenizerBase) -> None:
        self._data = data
        self._renderer = ConversationRenderer(ChatTemplate(tokenizer))
        self._entries_by_source = [_entries_by_row(loaded.prepared.source) for loaded in data.sources]

    def __getitem__(self, index: int) -> Prompt:
        source_index, index_in_source = self._data.train.locate(index)
        loaded = self._data.sources[source_index]
        assert isinstance(loaded.all_examples, ConversationExamples)
        record = loaded.all_examples.record_of(index_in_source)
        entry = self._entries_by_source[source_index][int(record["file"]), int(record["number"])]
        assert entry.row is not None and not isinstance(entry.parsed, BadRow)
        prompt = prompt_of(entry.parsed, self._renderer, loaded.prepared.source.place(*entry.place))
        # The tokens come from the cache and not from a new rendering, since a template may write today's date.
        (sample,) = self._data.train[index]
        reply_start = int(sample.loss_mask.argmax())
        return replace(prompt, tokens=sample.tokens[:reply_start].tolist(), row=entry.row)


def _entries_by_row(source: Source) -> dict[tuple[int, int], Entry]:
    """Read all of a source's rows, keyed by the index of their file and their number there."""
    entries = source.entries(need_answer=False, whole_documents=True)
    return {(entry.place.file, entry.place.number): entry for entry in entries}


def training_answers(spec: DataSpec, most_rows: int) -> Iterator[str]:
    """Yield the text of the last turn, without any prefill, of the first `most_rows` rows of each training source."""
    for source in training_sources(spec):
        for entry in islice(source.entries(need_answer=not spec.prompts), most_rows):
            if isinstance(entry.parsed, tuple) and entry.parsed[0].learned_turns:
                conversation = entry.parsed[0]
                yield conversation.messages[-1]["content"].removeprefix(conversation.prefill)


def _last_question(messages: list[Message]) -> str:
    return str(next((turn["content"] for turn in reversed(messages) if turn["role"] == "user"), ""))
