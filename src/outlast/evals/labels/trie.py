"""The labels as the tokens that a model writes for them, arranged as a trie."""

from bisect import bisect_left
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field, replace
from os.path import commonprefix
from typing import Any, TypedDict

from outlast.data.formats.conversation import Conversation
from outlast.data.tokenize.renderer import ConversationRenderer
from outlast.evals.likelihood import Tokens
from outlast.models.chat.response_parser import PROMPT_TAIL_TOKENS
from outlast.models.chat.template import SENTINEL

_PROMPT_END_CHARS = 64
_MAX_LABEL_TOKENS = 64


class LabelTokens(TypedDict):
    """How a model writes each label, as JSON."""

    opening: list[int]
    """What every reply has before its label, such as an empty block of reasoning."""
    spellings: list[tuple[str, list[int]]]
    """For each spelling of a label in the rows, the label's name, and the tokens from there through the stop token."""


@dataclass(eq=False)
class Node:
    """The first tokens of one or more labels. A node without children is a whole label."""

    tokens: Tokens = ()
    labels: list[str] = field(default_factory=list)
    """The labels that begin with these tokens."""
    children: dict[int, "Node"] = field(default_factory=dict)
    """The nodes that have one more token, by that token."""
    height: int = 0
    """How many more tokens the longest of the labels has."""


def build_trie(label_tokens: LabelTokens, context_limit: int) -> Node:
    """Return the root of the labels' trie. A very long label is known by its first tokens."""
    root = Node()
    for label, all_tokens in label_tokens["spellings"]:
        tokens = all_tokens[: min(_MAX_LABEL_TOKENS, context_limit // 2)]
        path = [root]
        for token in tokens:
            parent = path[-1]
            path.append(parent.children.setdefault(token, Node((*parent.tokens, token))))
        for node in path:
            node.height = max(node.height, len(tokens) - len(node.tokens))
            if label not in node.labels:
                node.labels.append(label)
    return root


def tokenize_labels(names: Mapping[str, str], example: Conversation, renderer: ConversationRenderer) -> LabelTokens:
    """Return the tokens that each label would have in training, as the reply of a conversation like `example`.

    `names` maps each spelling to the name of its label.
    """
    conversation = with_label(example, SENTINEL, renderer)
    (sequence,), _ = renderer.sequences(conversation)
    start, end = sequence.spans[-1]
    markers = renderer.markers
    prompt_end = sequence.text[max(start - _PROMPT_END_CHARS, 0) : start]
    replies = []
    for spelling in names:
        reply = sequence.text[start:end].replace(SENTINEL, markers.flag_quoted(spelling))
        replies.append(_tokens_after(prompt_end, reply, renderer))
    shared = shared_length(replies)
    opening = min(shared, answer_start(renderer.prompt(conversation), replies[0], renderer))
    spellings = [(name, reply[opening:]) for name, reply in zip(names.values(), replies, strict=True)]
    return {"opening": replies[0][:opening], "spellings": spellings}


def with_label(example: Conversation, label: str, renderer: ConversationRenderer) -> Conversation:
    """Return a conversation with `label` in place of its last reply's answer, after the same prefill and spaces."""
    answer = renderer.answer(example)
    spaces = answer.removesuffix(answer.lstrip())
    reply = {"role": "assistant", "content": example.prefill + spaces + label}
    return replace(example.with_turns(example.prompt_turns, reply), prefill=example.prefill)


def answer_start(prompt: Sequence[int], reply: Sequence[int], renderer: ConversationRenderer) -> int:
    """Return how many of a reply's tokens come before its answer. The last token never counts among them."""
    prompt_text = renderer.tokenizer.decode(prompt[-PROMPT_TAIL_TOKENS:])

    def is_in_answer(index: int) -> bool:
        _, answer = renderer.response_parser.split(prompt_text, renderer.markers.decode(reply[: index + 1]), False)
        return bool(answer.strip())

    return bisect_left(range(len(reply) - 1), True, key=is_in_answer)


def shared_length(sequences: Sequence[Any]) -> int:
    """Return the number of items with which all the sequences begin alike."""
    return len(commonprefix(sequences))  # noqa: RUF071 (these are not paths)


def _tokens_after(prompt_end: str, reply: str, renderer: ConversationRenderer) -> list[int]:
    """Tokenize a reply as training does: together with its prompt, unless a token would then reach across the two."""
    encode = renderer.markers.encode
    prompt = encode(prompt_end).ids
    together = encode(prompt_end + reply).ids
    if together[: len(prompt)] == prompt:
        return together[len(prompt) :]
    # After a special token, a tokenizer does not add the space with which it may begin a text.
    return encode(renderer.tokenizer.eos_token + reply).ids[1:]
