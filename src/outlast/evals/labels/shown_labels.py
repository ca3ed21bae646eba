"""The fair baseline of the starting model: it is shown the labels with an example of each, and chooses among them."""

from collections import Counter
from collections.abc import Sequence
from dataclasses import replace

import numpy as np
from transformers import PreTrainedModel

from outlast.data.formats.conversation import Conversation
from outlast.data.tokenize.renderer import ConversationRenderer
from outlast.evals.labels.baselines import LabelledText
from outlast.evals.labels.next_tokens import cpu_decoder
from outlast.evals.labels.search import Walk, towards_all_labels, walk_trie
from outlast.evals.labels.trie import LabelTokens, build_trie, with_label
from outlast.evals.likelihood import max_tree_depth
from outlast.inference.sampler import context_limit
from outlast.models.chat.template import Message

EXAMPLE_CHARS = 400
_MAX_SHOWN_TOKENS = 4096
_MAX_UNSHARED_TOKENS = 512
"""The limit on the examples for a model that must compute them again for each token of the trie."""


def choices_when_shown_labels(
    model: PreTrainedModel,
    backend: str,
    renderer: ConversationRenderer,
    label_tokens: LabelTokens,
    conversations: list[Conversation],
    answers: Sequence[str],
    training_rows: list[LabelledText],
) -> list[str] | None:
    """Return the model's label for each conversation, or None if its context has no room for the list of labels.

    A model that was not trained on the task prefers some labels whatever it reads. So the choice is made both with and
    without dividing out that preference, and the way that gets more of the `answers` right counts.
    """
    root = build_trie(label_tokens, context_limit(model.config))
    opening = label_tokens["opening"]
    instruction = f"Answer with one of these labels, and nothing else: {', '.join(root.labels)}."

    def prompt(conversation: Conversation, examples: list[Message]) -> list[int]:
        return renderer.prompt(_with_instruction(conversation, instruction, examples)) + opening

    longest = max(conversations, key=lambda conversation: len(renderer.prompt(conversation)))
    own_tokens = len(renderer.prompt(longest))
    limit = min(context_limit(model.config) - root.height, own_tokens + _MAX_SHOWN_TOKENS)
    if len(prompt(longest, [])) > limit:
        return None
    if not cpu_decoder(model, backend):
        limit = int(min(limit, max(max_tree_depth(model.config) - root.height, _MAX_UNSHARED_TOKENS)))
    exchanges = _one_exchange_per_label(training_rows, longest, renderer)
    examples: list[Message] = []
    for exchange in exchanges:
        if len(prompt(longest, examples + exchange)) > limit:
            break
        examples += exchange

    contexts = [tuple(prompt(conversation, examples)) for conversation in conversations]
    columns = {label: column for column, label in enumerate(root.labels)}
    walks = walk_trie(model, backend, contexts, root, towards_all_labels)
    probabilities = np.array([_probabilities(walk, columns) for walk in walks])
    counts = Counter(row.answer for row in training_rows)
    frequencies = np.array([counts[label] + 1 for label in root.labels])
    unbiased = probabilities / (probabilities.mean(0) + np.finfo(float).tiny) * frequencies
    ways = [[root.labels[column] for column in scores.argmax(1)] for scores in (probabilities, unbiased)]
    return max(ways, key=lambda labels: sum(label == answer for label, answer in zip(labels, answers, strict=True)))


def _one_exchange_per_label(
    rows: list[LabelledText], pattern: Conversation, renderer: ConversationRenderer
) -> list[list[Message]]:
    """Return a question and its reply for each label that the rows have, with replies in the form of `pattern`'s."""
    questions: dict[str, str] = {}
    for row in rows:
        questions.setdefault(row.answer, row.question)
    return [
        [{"role": "user", "content": question}, with_label(pattern, label, renderer).last_reply]
        for label, question in questions.items()
    ]


def _with_instruction(conversation: Conversation, instruction: str, examples: list[Message]) -> Conversation:
    """Put the examples before a conversation's first question, and the instruction into what is then the first.

    A system turn would replace the job's own system prompt, and some templates refuse one.
    """
    messages = conversation.messages
    first = next((index for index, turn in enumerate(messages) if turn["role"] == "user"), 0)
    messages = [*messages[:first], *examples, *messages[first:]]
    messages[first] = messages[first] | {"content": f"{instruction}\n\n{messages[first]['content']}"}
    learned_turns = [index + len(examples) for index in conversation.learned_turns]
    return replace(conversation, messages=messages, learned_turns=learned_turns)


def _probabilities(walk: Walk, columns: dict[str, int]) -> np.ndarray:
    """Return the probability of each label, given that the answer is one. An unopened branch's labels share alike."""
    probabilities = np.zeros(len(columns))
    highest = max(branch.log_prob for branch in walk.branches)
    for log_prob, node in walk.branches:
        probabilities[[columns[label] for label in node.labels]] += np.exp(log_prob - highest) / len(node.labels)
    return probabilities / probabilities.sum()
